"""Reads the files that a person or a tool wants a model to see."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from outlay_protocol.attachments import Attachment, Picture
from outlay_protocol.errors import UsageError
from outlay_protocol.text import printable, shorten, well_formed
from outlay_workers.contract import Attachable
from outlay_workers.media import limits
from outlay_workers.media.kinds import is_pillow_image, kind_of
from outlay_workers.media.limits import MB, Unreadable

_TOO_LARGE = f"is over {limits.LARGEST_SOURCE // MB} MB: split it, or make it smaller."


def read_all(sources: Iterable[Attachable]) -> list[Attachment]:
    """It may block. Raises `UsageError`."""
    if isinstance(sources, str | bytes | os.PathLike | Attachment) or is_pillow_image(sources):
        raise UsageError("Attachments come in a list, even if there is only one.")
    listed = list(itertools.islice(sources, limits.MOST_FILES + 1))
    if len(listed) > limits.MOST_FILES:
        raise UsageError(f"There are over {limits.MOST_FILES:,} attachments: give fewer.")
    # Many pictures are each made smaller, so that together they fit.
    room = max(limits.LEAST_ROOM, limits.MOST_PICTURE_BYTES // (len(listed) or 1))
    attachments, tally = [], _Tally()
    for number, source in enumerate(listed, 1):
        name = _name(source) or f"attachment {number}"
        with _naming(name):
            parts = _parts(source, room, limits.MOST_PICTURES - tally.pictures)
            tally.add(parts)
        attachments.append(Attachment(name, parts))
    return attachments


def read_pages(
    name: str, content: bytes, first: int, most: int, seconds: float
) -> tuple[Attachment, int]:
    """Some pages of a PDF of any length, and how many it has. Otherwise as `read_all`."""
    from outlay_workers.media import pdfs

    name = _name((name, content))
    with _naming(name):
        _check_size(len(content))
        order = pdfs.Order(limits.MOST_PICTURE_BYTES, first, most, whole=False, seconds=seconds)
        pages = pdfs.convert(content, order)
    return Attachment(name, pages.parts), pages.total


class _Tally:
    def __init__(self) -> None:
        self.pictures = self._picture_bytes = self._text_bytes = 0

    def add(self, parts: list[str | Picture]) -> None:
        for part in parts:
            if isinstance(part, str):
                self._text_bytes += len(part.encode())
            else:
                self.pictures += 1
                self._picture_bytes += len(part.data)
        if self.pictures > limits.MOST_PICTURES:
            raise _past(f"{limits.MOST_PICTURES} pictures and pages")
        if self._picture_bytes > limits.MOST_PICTURE_BYTES:
            raise _past(f"{limits.MOST_PICTURE_BYTES // MB} MB of pictures")
        if self._text_bytes > limits.MOST_TEXT_BYTES:
            raise _past(f"{limits.MOST_TEXT_BYTES // MB} MB of text")


def _past(limit: str) -> Unreadable:
    return Unreadable(f"takes the attachments past {limit} in all: attach less.")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise UsageError(f"{name} {error}") from error


def _name(source: object) -> str:
    match source:
        case Attachment(name=name) | (str(name), _):
            pass
        case str() | os.PathLike():
            name = os.fsdecode(source)
        case _:
            return ""
    # An upload from Windows may bring its whole path.
    base = name.replace("\\", "/").rstrip("/").rpartition("/")[2]
    return shorten(" ".join(printable(base).split()), limits.LONGEST_NAME)


def _parts(source: object, room: int, most_pages: int) -> list[str | Picture]:
    match source:
        case Attachment(parts=parts):
            tidy = (well_formed(part) if isinstance(part, str) else part for part in parts)
            return [part for part in tidy if not isinstance(part, str) or part.strip()]
        case str() | os.PathLike():
            content = _content(os.fsdecode(source))
        case (bytes(given) | bytearray(given)) | (str(), bytes(given) | bytearray(given)):
            content = bytes(given)
        case _ if is_pillow_image(source):
            from outlay_workers.media import pictures

            return [pictures.from_image(source, min(room, limits.LARGEST_PICTURE))]
        case _:
            wanted = "give a path, bytes, or a (name, bytes) pair"
            raise Unreadable(f"is of the type {type(source).__name__}: {wanted}.")
    _check_size(len(content))
    if (kind := kind_of(content)) is None:
        return [_text(content)]
    if kind == "PDF":
        return _whole_pdf(content, room, most_pages)
    from outlay_workers.media import pictures

    return [pictures.from_bytes(content, kind, min(room, limits.LARGEST_PICTURE))]


def _content(path: str) -> bytes:
    try:
        place = Path(path).expanduser()
        # Before opening, which a FIFO would block and a device might act on.
        status = place.stat()
        if stat.S_ISDIR(status.st_mode):
            raise Unreadable("is a folder: name the files in it.")
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("is not a regular file: save its content to one.")
        _check_size(status.st_size)
        with place.open("rb") as file:
            return file.read(status.st_size)
    except OSError as error:
        raise Unreadable(f"can't be read ({error.strerror}): check its path.") from error
    except (ValueError, RuntimeError) as error:
        raise Unreadable("is not a usable path: check it.") from error


def _check_size(size: int) -> None:
    if size > limits.LARGEST_SOURCE:
        raise Unreadable(_TOO_LARGE)


def _text(content: bytes) -> str:
    other = Unreadable("is not a picture, a PDF or UTF-8 text: convert it to one of those.")
    if b"\0" in content:
        raise other
    if len(content) > limits.MOST_TEXT_BYTES:
        raise _past(f"{limits.MOST_TEXT_BYTES // MB} MB of text")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise other from None
    if not text.strip():
        raise Unreadable("is empty: leave it out.")
    return text


def _whole_pdf(content: bytes, room: int, most_pages: int) -> list[str | Picture]:
    from outlay_workers.media import pdfs

    pages = pdfs.convert(content, pdfs.Order(room, most=min(most_pages, limits.MOST_PAGES)))
    if pages.total > limits.MOST_PAGES:
        raise Unreadable(
            f"has {pages.total:,} pages, over the {limits.MOST_PAGES} allowed: split it."
        )
    if pages.total > most_pages:
        raise _past(f"{limits.MOST_PICTURES} pictures and pages")
    return pages.parts
