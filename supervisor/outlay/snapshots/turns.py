"""Runs take turns at changing a workspace, or none could tell its changes from another's.

A run's own workers don't wait for each other. Nor do users' tools, which mostly change no file.
Nor does a run wait for the one whose program started it, which is waiting for it in turn.
"""

import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio

from outlay.snapshots.archive import Archive

_INSIDE = "OUTLAY_INSIDE"
_FIRST_WAIT, _LONGEST_WAIT = 0.005, 0.1


@contextlib.asynccontextmanager
async def turn(
    archive: Archive, waiting: Callable[[], None], *, alone: bool
) -> AsyncIterator[None]:
    """`waiting` is called if that takes more than a moment."""
    (folder := archive.folder / "turns").mkdir(exist_ok=True)
    mark, wait = folder / f"{archive.run}.{'alone' if alone else 'shared'}", _FIRST_WAIT
    with contextlib.ExitStack() as holding:
        while not _take(mark, holding):
            await anyio.sleep(wait)
            if wait < _LONGEST_WAIT <= (wait := min(2 * wait, _LONGEST_WAIT)):
                waiting()
        yield


def variables_inside(run_id: str) -> dict[str, str]:
    """For the environment of that run's program."""
    return {_INSIDE: f"{os.environ.get(_INSIDE, '')} {run_id}".strip()}


def _take(mark: Path, holding: contextlib.ExitStack) -> bool:
    """A mark counts while it is locked, so that of a process that died lapses by itself."""
    ours = mark.stem, *os.environ.get(_INSIDE, "").split()
    with (mark.parent / ".door").open("a") as door:
        if not _lock(door.fileno()):
            return False
        for other in mark.parent.glob("[!.]*"):
            with other.open() as file:
                if _lock(file.fileno()):
                    other.unlink()
                elif other.stem not in ours and ".alone" in (other.suffix, mark.suffix):
                    return False
        fcntl.flock(holding.enter_context(mark.open("a")), fcntl.LOCK_SH)
    return True


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
