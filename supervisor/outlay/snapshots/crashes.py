"""Works out what a call changed if a crash came before its snapshot could."""

import contextlib
import os

import anyio
import msgspec

from outlay.events import Change, Version
from outlay.snapshots.archive import Archive
from outlay.snapshots.care import Care
from outlay.snapshots.scanner import Scanner
from outlay.state.changed_files import is_folder
from outlay.state.run import RunState

_HEARTBEAT = 0.1
_DYING = 0.4
"""How long a command may outlive the last heartbeat."""

_Seen = tuple[int, dict[bytes, Version], dict[bytes, Care]]


def save(archive: Archive, scanner: Scanner, seq: int) -> None:
    """What the run changes after event `seq` is in its events, and needs no saving."""
    kept = {os.fsencode(path): version for path, version in scanner.kept.items()}
    left = {os.fsencode(path): care for path, care in scanner.left.items()}
    (draft := archive.seen.with_suffix(".draft")).write_bytes(
        msgspec.msgpack.encode((seq, kept, left))
    )
    draft.replace(archive.seen)


async def keep_beating(archive: Archive) -> None:
    while True:
        await anyio.sleep(_HEARTBEAT)
        with contextlib.suppress(OSError):
            os.utime(archive.busy)


def unrecorded(archive: Archive, scanner: Scanner, state: RunState) -> list[Change]:
    """The scanner must be new, and is of no use afterwards."""
    try:
        lease = float(state.settings.nats["lease"]) if state.settings.nats else 0
        died = archive.busy.stat().st_mtime + _DYING + lease
        seq, kept, left = msgspec.msgpack.decode(archive.seen.read_bytes(), type=_Seen)
    except (FileNotFoundError, msgspec.DecodeError):
        return []
    scanner.left = {os.fsdecode(path): care for path, care in left.items()}
    scanner.assume({os.fsdecode(path): version for path, version in kept.items()})
    scanner.assume(state.files.since(seq))

    def came_later(change: Change) -> bool:
        """A deletion leaves no time behind, but to put a file back loses nothing."""
        with contextlib.suppress(OSError):
            status = os.lstat(f"{state.settings.dir}/{change.path}")
            return status.st_ctime > died and not is_folder(change.after)
        return False

    return [change for change in scanner.scan(by_run=True) if not came_later(change)]
