"""Runs a command, and sees that nothing it starts outlives it or whoever asked for it.

A process that holds the GIL can't notice that its supervisor died, so this small parent does.
On Linux it adopts every orphan below it. Elsewhere it finds orphans by a mark in their environment.
It runs as a script, without site-packages, to start fast and stay small.
"""

import contextlib
import os
import select
import signal
import sys
import time

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from anyio.abc import Process

_MARK = "OUTLAY_KEEPER"
_PR_SET_CHILD_SUBREAPER = 36
_PARENT_CHECK_SECONDS = 0.2
_MOMENT = 0.002
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def kept(*command: str, shares_terminal: bool = False) -> list[str]:
    """A command line that runs `command` under a keeper. SIGTERM to the keeper kills it all.

    The keeper exits with the command's status, or 128 plus the signal that ended it. If it
    `shares_terminal`, Ctrl-C reaches the command too, and is left to that.
    """
    from importlib.util import find_spec

    psutil = find_spec("psutil")
    assert psutil and psutil.origin
    packages = os.path.dirname(os.path.dirname(psutil.origin))  # noqa: PTH120
    terms = str(os.getpid()), packages, "terminal" if shares_terminal else "alone"
    return [sys.executable, "-I", "-S", __file__, *terms, *command]


def dismiss(keeper: "Process") -> None:
    """Have a keeper kill everything below it, and exit."""
    # Not terminate(), which may reap the process behind asyncio's back.
    if keeper.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(keeper.pid, signal.SIGTERM)


def _keep(parent: int, packages: str, shares_terminal: bool, command: list[str]) -> int:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    harmless = {signal.SIGCHLD, *(signal.SIGINT, signal.SIGQUIT) * shares_terminal}
    under_nohup = shares_terminal and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in {*harmless, signal.SIGTERM, signal.SIGINT, *[signal.SIGHUP] * (not under_nohup)}:
        signal.signal(number, lambda *_: None)
    mark = os.urandom(8).hex()
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ | {_MARK: mark}, setsigdef=_IGNORED_BY_PYTHON
        )
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        return _wait(child, parent, signals, harmless)
    finally:
        if _may_have_descendants():  # Loading psutil would double the time that a keeper takes.
            sys.path.append(packages)
            _kill_everything(mark)


def _wait(child: int, parent: int, signals: int, harmless: set[signal.Signals]) -> int:
    while os.getppid() == parent:
        if not select.select([signals], [], [], _PARENT_CHECK_SECONDS)[0]:
            continue
        if not set(os.read(signals, 256)) <= harmless:
            break
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
    return 128 + signal.SIGKILL


def _may_have_descendants() -> bool:
    """On Linux orphans become its children, so with no child there is nothing below it."""
    if sys.platform == "linux":
        try:
            _reap()
            time.sleep(_MOMENT)  # A sandbox's first process ends just after the command does.
            _reap()
        except ChildProcessError:
            return False
    return True


def _reap() -> None:
    """Raises `ChildProcessError` once there is no child left."""
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass


def _kill_everything(mark: str) -> None:
    import psutil

    def kill(processes: list[psutil.Process]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()

    # Again until none is left, since one may fork between the listing and the kill.
    while descendants := psutil.Process().children(recursive=True):
        kill(descendants)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)
            _reap()
    if sys.platform != "linux":
        everyone = psutil.process_iter(["environ"])
        kill([p for p in everyone if (p.info["environ"] or {}).get(_MARK) == mark])


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "terminal", sys.argv[4:]))
