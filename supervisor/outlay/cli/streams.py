"""The command's input and its stderr, either of which may be a pipe."""

import contextlib
import io
import os
import select
import stat
import sys
from collections.abc import Callable
from typing import Any, TextIO, cast

from outlay.spec.commands import LONGEST_TEXT
from outlay_protocol.errors import UsageError

_QUIET_WAIT = 0.5


def task_with_input(task: str) -> str:
    """`-` is the piped text itself."""
    if not (_is_piped() or task == "-"):
        return task
    if not select.select([0], [], [], _QUIET_WAIT)[0]:
        how = "end it with Ctrl-D" if os.isatty(0) else "if there is none, run this with </dev/null"
        print(f"Waiting for text on stdin: {how}.", file=sys.stderr, flush=True)
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as piped:
        text = piped.read(LONGEST_TEXT + 1)
    if "\0" in text:
        raise UsageError("What was piped in is not UTF-8 text.")
    if len(text) > LONGEST_TEXT:
        raise UsageError(
            f"What was piped in is over {LONGEST_TEXT:,} characters: name a file instead."
        )
    _listen_to_the_terminal()
    if task == "-" or not task.strip():
        return text
    if not text.strip():
        print("Nothing was piped in.", file=sys.stderr)
    return f"{task}\n\n{text}" if text.strip() else task


def stderr_that_may_close() -> contextlib.AbstractContextManager[Any]:
    """Progress that nobody reads is no reason to stop paid work."""
    return contextlib.redirect_stderr(cast(TextIO, _Forgiving(sys.stderr or io.StringIO())))


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except BlockingIOError:
            pass
        except OSError:
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _is_piped() -> bool:
    return bool(sys.__stdin__) and not stat.S_ISCHR(os.fstat(0).st_mode)


def _listen_to_the_terminal() -> None:
    """Approvals are still asked there."""
    with contextlib.suppress(OSError), open("/dev/tty", "r+b", buffering=0) as terminal:  # noqa: PTH123
        if sys.stderr.isatty():
            os.dup2(terminal.fileno(), 0)
