"""Has a PDF converted in a process of its own, since pdfium isn't thread-safe and may crash."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from outlay_protocol.attachments import Picture
from outlay_workers.media.limits import MOST_PAGES, PDF_SECONDS, Unreadable

INSTALL_HINT = "to read those, install Outlay with its `pdf` extra"
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME")


class Order(msgspec.Struct, frozen=True):
    room: int
    """The bytes that the pages' pictures should share."""
    first: int = 1
    most: int = MOST_PAGES
    whole: bool = True
    """Whether a PDF with more pages than `most` gives none."""
    seconds: float = PDF_SECONDS


class Pages(msgspec.Struct, frozen=True):
    total: int
    parts: list[str | Picture]


def convert(content: bytes, order: Order) -> Pages:
    if find_spec("pypdfium2") is None:
        raise Unreadable(f"is a PDF: {INSTALL_HINT}.")
    too_slow = Unreadable(f"took over {order.seconds:g} seconds to draw: split or simplify it.")
    program = [sys.executable, "-P", "-m", "outlay_workers.media.pdf_process"]
    try:
        ended = subprocess.run(
            [*program, msgspec.json.encode(order).decode()],
            input=content,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=_environment(),
            timeout=order.seconds,
        )
    except subprocess.TimeoutExpired:
        raise too_slow from None
    except OSError as error:
        raise Unreadable(f"could not be converted ({error.strerror}): try again.") from error
    if ended.returncode == -signal.SIGALRM:
        raise too_slow
    if ended.returncode:
        raise Unreadable("is damaged, or needs too much memory to draw: export it again.")
    answer: Pages | str = msgspec.msgpack.decode(ended.stdout, type=Pages | str)
    if isinstance(answer, str):
        raise Unreadable(answer)
    return answer


def _environment() -> dict[str, str]:
    """No credentials, and our own import path less the current folder, which a model may write."""
    here = os.path.realpath(os.curdir)
    folders = [str(f) for f in map(Path, sys.path) if f.is_absolute() and str(f.resolve()) != here]
    kept = {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
    return kept | {"PYTHONPATH": os.pathsep.join(folders)}
