"""A model sees text with plain newlines and no BOM. The file keeps what it had."""

import codecs
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO

from outlay_workers.builtins.storage import LARGEST_FILE, Unsupported

LINE_END = rb"(?:\r\n|(?<!\r)\n)"
SNIFFED_BYTES = 8192

_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


def require_text(name: str, start: bytes) -> None:
    if b"\0" in start[:SNIFFED_BYTES] or start.startswith(b"%PDF-"):
        raise Unsupported(f"{name} is a binary file, not UTF-8 text.")


def is_utf8(content: bytes, *, whole: bool = True) -> bool:
    try:
        codecs.utf_8_decode(content, "strict", whole)
    except UnicodeDecodeError:
        return False
    return True


def shown_text(content: bytes) -> str:
    return plain(content.removeprefix(BOM_UTF8)).decode(errors="replace")


def shown_lines(file: BinaryIO) -> Iterator[str]:
    line = file.readline(LARGEST_FILE + 1).removeprefix(BOM_UTF8)
    while line:
        if len(line) > LARGEST_FILE and not line.endswith(b"\n"):
            while (rest := file.readline(LARGEST_FILE)) and not rest.endswith(b"\n"):
                pass
            line += b"[the rest of this line is left out]\n"
        yield plain(line).decode(errors="replace")
        line = file.readline(LARGEST_FILE + 1)


def plain(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n")


def line_end_at(text: bytes, position: int) -> bytes:
    """That of the line at `position`, or else of the one before it."""
    end = text.find(b"\n", position)
    end = text.rfind(b"\n") if end < 0 else end
    return b"\r\n" if end > 0 and text[end - 1 : end] == b"\r" else b"\n"


def with_line_ends_of(old: bytes, new: bytes, usual: bytes) -> bytes:
    """`new`, in which each line ends as the line of `old` that it keeps or replaces."""
    if old.count(b"\r\n") in (0, old.count(b"\n")):
        return plain(new).replace(b"\n", usual)
    from difflib import SequenceMatcher

    had, wanted = _LINE.findall(old), _LINE.findall(plain(new))
    lines = []
    matcher = SequenceMatcher(None, list(map(plain, had)), wanted)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        for index, line in enumerate(wanted[new_start:new_end], old_start):
            if index < old_end and had[index].endswith(b"\n"):
                usual = line_end_at(had[index], 0)
            lines.append(line.replace(b"\n", usual))
    return b"".join(lines)
