"""Forgets old runs. Even deleting takes room, so some is kept spare for a full disk."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

from outlay.errors import JournalError
from outlay.store.database import Database
from outlay.store.owners import Owners

_SPARE_BYTES = 2 * 2**20
_OLD = "owner IS NULL AND status NOT IN ('waiting', 'parked') AND updated <= ?"


def keep_room(journal: Path) -> None:
    with contextlib.suppress(OSError):
        if not _spare(journal).exists():
            size = min(_SPARE_BYTES, shutil.disk_usage(journal.parent).free // 4)
            _spare(journal).touch(0o600)
            # Zeros would take no room on a disk that compresses.
            _spare(journal).write_bytes(os.urandom(size))


async def prune(database: Database, owners: Owners, before: float) -> int:
    def delete(connection: sqlite3.Connection) -> int:
        owners.bury_dead(connection)
        return connection.execute(f"DELETE FROM runs WHERE {_OLD}", (before,)).rowcount

    # Or some builds would write every freed page out again, as zeros. VACUUM does that job.
    await _pragma(database, "secure_delete = FAST")
    try:
        count = await database.write(delete)
    except JournalError:
        if database.path:
            _spare(database.path).unlink(missing_ok=True)
        count = await _one_by_one(database, owners, before)
    # With no room to rewrite the file it keeps its size, and later runs use the freed pages.
    with contextlib.suppress(JournalError):
        if count:
            await database.read(lambda connection: connection.execute("VACUUM").close())
    return count


async def _one_by_one(database: Database, owners: Owners, before: float) -> int:
    def delete_one(connection: sqlite3.Connection) -> int:
        owners.bury_dead(connection)
        query = f"DELETE FROM runs WHERE id = (SELECT id FROM runs WHERE {_OLD} LIMIT 1)"
        return connection.execute(query, (before,)).rowcount

    count = 0
    while await database.write(delete_one):
        count += 1
        await _pragma(database, "wal_checkpoint")  # So that the next reuses the same room.
    return count


async def _pragma(database: Database, pragma: str) -> None:
    with contextlib.suppress(JournalError):
        await database.read(lambda connection: connection.execute(f"PRAGMA {pragma}").fetchall())


def _spare(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}-spare")
