"""Lends this process's terminal and open files to a command."""

import contextlib
import os
import signal
import termios
from collections.abc import Iterator
from pathlib import Path

_TERMINAL = Path("/dev/tty")


def has_terminal() -> bool:
    """Whether this process is in a terminal's foreground."""
    with contextlib.suppress(OSError), _TERMINAL.open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def inherited_files() -> list[int]:
    """Past the standard three, such as a shell's `<(...)`."""

    def is_inherited(descriptor: int) -> bool:
        with contextlib.suppress(OSError):
            return descriptor > 2 and os.get_inheritable(descriptor)
        return False

    return [*filter(is_inherited, map(int, os.listdir("/dev/fd")))]  # noqa: PTH208


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """A command that is killed may leave it raw, or in the hands of a job that is gone."""
    if not has_terminal():
        yield
        return
    with _TERMINAL.open("rb", buffering=0) as terminal:
        modes = termios.tcgetattr(terminal)
        try:
            yield
        finally:
            with contextlib.suppress(OSError, termios.error):
                if _is_ours_or_nobodys(terminal.fileno()):
                    usual = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
                    os.tcsetpgrp(terminal.fileno(), os.getpgrp())
                    signal.signal(signal.SIGTTOU, usual)
                    termios.tcsetattr(terminal, termios.TCSADRAIN, modes)


def _is_ours_or_nobodys(terminal: int) -> bool:
    """If not, this job has been put in the background."""
    try:
        os.killpg(group := os.tcgetpgrp(terminal), 0)
    except ProcessLookupError:
        return True
    return group == os.getpgrp()
