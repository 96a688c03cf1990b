"""Forgets old runs. Even deleting takes room, so some is kept spare for a full disk."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

from outlay.errors import JournalError
from outlay.store.database import Database
from outlay.store.owners import Owners
from outlay.store.sql import Connection

_SPARE_BYTES = 2 * 2**20
_EVENTS_AT_A_TIME = 20


def keep_room(journal: Path) -> None:
    with contextlib.suppress(OSError):
        (spare := _spare(journal)).touch(0o600)
        kept = spare.stat().st_size
        wanted = min(_SPARE_BYTES, (kept + shutil.disk_usage(journal.parent).free) // 3)
        with spare.open("ab") as file:
            # Zeros would take no room on a disk that compresses.
            file.write(os.urandom(max(wanted - kept, 0)))


async def prune(
    database: Database, journal: Path | None, owners: Owners, is_old: str, before: float
) -> int:
    def delete(connection: Connection) -> int:
        owners.bury_dead(connection)
        query = f"DELETE FROM runs WHERE owner IS NULL AND {is_old}"
        return connection.execute(query, (before,)).rowcount

    # Or some builds would write every freed page out again, as zeros. VACUUM does that job.
    await _if_possible(database, "PRAGMA secure_delete = FAST")
    try:
        count = await database.write(delete)
    except JournalError:
        count = await _bit_by_bit(database, journal, owners, is_old, before)
    if count:
        # With no room to rewrite the file it keeps its size, and later runs use the freed pages.
        await _if_possible(database, "VACUUM")
        await _if_possible(database, "PRAGMA wal_checkpoint(TRUNCATE)")
    if count and journal:
        keep_room(journal)
    return count


async def _bit_by_bit(
    database: Database, journal: Path | None, owners: Owners, is_old: str, before: float
) -> int:
    """In transactions that fit into the spare room."""

    def shorten(run: str, connection: Connection) -> int:
        owners.bury_dead(connection)
        query = f"SELECT 1 FROM runs WHERE id = ? AND owner IS NULL AND {is_old}"
        if not connection.execute(query, (run, before)).fetchone():
            return 0
        deleted = connection.execute(
            "DELETE FROM events WHERE run = :run"
            " AND seq > (SELECT max(seq) FROM events WHERE run = :run) - :most",
            {"run": run, "most": _EVENTS_AT_A_TIME},
        ).rowcount
        return deleted or connection.execute("DELETE FROM runs WHERE id = ?", (run,)).rowcount

    query = f"SELECT id, owner FROM runs WHERE {is_old}"
    old = await database.read(lambda connection: connection.execute(query, (before,)).fetchall())
    runs = [run for run, owner in old if not (owner and owners.seems_alive(owner))]
    if runs and journal:
        _spare(journal).unlink(missing_ok=True)
    for run in runs:
        while await database.write(functools.partial(shorten, run), durable=False):
            await _if_possible(database, "PRAGMA wal_checkpoint")  # The next reuses the room.
    return len(runs)


async def _if_possible(database: Database, statement: str) -> None:
    with contextlib.suppress(JournalError):
        await database.read(lambda connection: connection.execute(statement).fetchall())


def _spare(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}-spare")
