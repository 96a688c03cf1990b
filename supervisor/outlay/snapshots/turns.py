"""Runs take turns at changing a workspace, or none could tell its changes from another's.

A run's own workers don't wait for each other. Nor do users' tools, which mostly change no file.
Nor does a run wait for the one whose program started it, which is waiting for it in turn.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio

from outlay.snapshots.archive import Archive

_INSIDE = "OUTLAY_INSIDE"
_FIRST_WAIT, _LONGEST_WAIT = 0.005, 0.1


@contextlib.asynccontextmanager
async def turn(
    archive: Archive, waiting: Callable[[], None], *, alone: bool
) -> AsyncIterator[Path]:
    """`waiting` is called if that takes more than a moment. The turn lasts while its mark does."""
    (folder := archive.folder / "turns").mkdir(exist_ok=True)
    mark = folder / f"{archive.run}.{secrets.token_hex(4)}.{'alone' if alone else 'shared'}"
    wait = _FIRST_WAIT
    with contextlib.ExitStack() as holding:
        while not _take(mark, holding):
            await anyio.sleep(wait)
            if wait < _LONGEST_WAIT <= (wait := min(2 * wait, _LONGEST_WAIT)):
                waiting()
        yield mark


def variables_inside(run_id: str) -> dict[str, str]:
    """For the environment of that run's program."""
    return {_INSIDE: f"{os.environ.get(_INSIDE, '')} {run_id}".strip()}


def forfeit(archive: Archive) -> None:
    """For a run's new owner. The last one may only be frozen, and still have its locks."""
    for mark in (archive.folder / "turns").glob(f"{archive.run}.*"):
        with contextlib.suppress(OSError):
            if _stands(mark):
                mark.unlink()
                os.utime(archive.busy)  # Its call went on until now, with or without a heartbeat.


def _take(mark: Path, holding: contextlib.ExitStack) -> bool:
    """Each puts down its mark before it looks for others', so no two can miss each other."""
    draft = mark.with_name(f".{mark.name}")
    with contextlib.ExitStack() as trying:
        fcntl.flock(trying.enter_context(draft.open("a")), fcntl.LOCK_EX)
        trying.callback(draft.replace(mark).unlink, missing_ok=True)
        ours = _run_of(mark), *os.environ.get(_INSIDE, "").split()
        for other in mark.parent.glob("[!.]*"):
            in_the_way = _run_of(other) not in ours and ".alone" in (other.suffix, mark.suffix)
            if in_the_way and _stands(other):
                return False
        holding.push(trying.pop_all())
    return True


def _run_of(mark: Path) -> str:
    return mark.name.partition(".")[0]


def _stands(mark: Path) -> bool:
    """A mark counts while it is locked, so that of a process that died lapses by itself."""
    try:
        with mark.open("r+") as file:  # Over NFS, this lock is only for a writer.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mark.unlink()
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
