"""Opens a journal's file: privately, in WAL mode, and brought up to today's format."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outlay.store import charges, schema
from outlay.store.schema import MIGRATIONS, SAME_TABLES_SINCE, WITHOUT_CHARGES
from outlay.store.sql import Values
from outlay.store.sqlite import earlier_charges, functions
from outlay_protocol.errors import OutlayError

_BUSY_SECONDS = 30


class SqliteConnection(sqlite3.Connection):
    streams = True

    def require(self, condition: str, values: Values, refusal: OutlayError) -> None:
        if not self.execute(f"SELECT {condition}", values).fetchone()[0]:
            raise refusal

    def later(self, query: str, values: Values, look: Callable[[Any], None]) -> None:
        look(self.execute(query, values).fetchone())

    def signal(self, topic: str) -> None:
        pass


def connect(path: Path | None, *, brief: bool = False) -> SqliteConnection:
    """A `brief` connection opens even on a full disk, where it keeps all others out."""
    if path:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Made first, so that it and SQLite's side files are never readable by others. Only if it
        # is new: closing a descriptor would drop the locks of this process's other connections.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        return _open(path, alone=False)
    except sqlite3.OperationalError as error:
        if not brief or is_busy(error):
            raise
        return _open(path, alone=True)


def is_a_journal(path: Path) -> bool:
    with contextlib.closing(sqlite3.connect(path)) as file, contextlib.suppress(sqlite3.Error):
        return bool(file.execute("SELECT idempotency_key FROM runs LIMIT 0"))
    return False


def is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY


def _open(path: Path | None, *, alone: bool) -> SqliteConnection:
    connection = SqliteConnection(path or ":memory:", _BUSY_SECONDS, isolation_level=None)
    try:
        functions.add_to(connection)
        if alone:  # Sharing takes a side file, for which there is no room.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        _use_wal(connection)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        # Before the lock: this reads every event, and after a damaged page no write would succeed.
        earlier = earlier_charges.recover(connection) if version in WITHOUT_CHARGES else []
        if alone and SAME_TABLES_SINCE <= version < len(MIGRATIONS):
            _migrate_in_memory(connection, version, earlier)
        elif version != len(MIGRATIONS):
            _migrate(connection, path, earlier)
    except BaseException:
        connection.close()
        raise
    return connection


def _migrate(
    connection: SqliteConnection, path: Path | None, earlier: list[charges.Charge]
) -> None:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        for number, statements in schema.steps_from(version, path):
            for statement in statements:
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {number}")
        if version in WITHOUT_CHARGES:  # Or another process has migrated it meanwhile.
            charges.add(connection, *earlier)


def _migrate_in_memory(
    connection: SqliteConnection, version: int, earlier: list[charges.Charge]
) -> None:
    connection.execute("PRAGMA temp_store = MEMORY")
    for script in MIGRATIONS[version:]:
        connection.executescript(script.replace("CREATE TABLE", "CREATE TEMP TABLE"))
    charges.add(connection, *earlier)


def _use_wal(connection: SqliteConnection) -> None:
    # SQLite doesn't wait for this one lock, which processes that start together contend for.
    give_up = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
