"""Opens a journal's file for copying. All is done on a duplicate, so the file stays as it is."""

import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio.to_thread

from outlay.errors import Conflict, JournalError
from outlay.store.sqlite import connecting, locks
from outlay.store.sqlite.backend import Sqlite
from outlay_protocol.errors import UsageError


@asynccontextmanager
async def duplicate_of(path: Path) -> AsyncIterator[Sqlite]:
    if not path.is_file():
        raise UsageError(f"There is no journal at {path}.")
    with tempfile.TemporaryDirectory(prefix="outlay-") as folder:
        source = Sqlite(duplicate := Path(folder, path.name), brief=True)
        source.snapshots = Sqlite(path, brief=True).snapshots
        await anyio.to_thread.run_sync(_duplicate, path, duplicate)
        await source.open()
        try:
            yield source
        finally:
            await source.aclose()


def _duplicate(path: Path, duplicate: Path) -> None:
    try:
        if locks.has_a_live_owner(path):
            raise Conflict(f"The journal at {path} is in use: stop its processes first.")
        for end in ("", "-wal"):
            if Path(f"{path}{end}").exists():
                shutil.copyfile(f"{path}{end}", f"{duplicate}{end}")
    except OSError as error:
        raise JournalError(f"The journal at {path} can't be copied ({error}).") from error
    if not connecting.is_a_journal(duplicate):
        raise UsageError(f"{path} is not one of Outlay's journals.")
