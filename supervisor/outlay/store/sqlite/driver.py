"""Runs the journal's operations on SQLite."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

from outlay.errors import JournalError
from outlay.store.sql import Operation, T
from outlay.store.sqlite.connecting import connect, is_busy
from outlay_protocol.errors import UsageError


class SqliteDriver:
    is_remote = False

    def __init__(self, path: Path | None, *, brief: bool) -> None:
        """With no path it lives in memory."""
        self._path, self._brief, self.blocks = path, brief, path is not None
        self._durable = True

    def open(self, on_lost: Callable[[str], None]) -> None:
        self._connection = connect(self._path, brief=self._brief)

    def drop_if_silent(self) -> None:
        pass

    def give_up(self) -> None:
        pass

    def close(self) -> None:
        if hasattr(self, "_connection"):
            self._connection.close()

    def read(self, operation: Operation[T]) -> T:
        return operation(self._connection)

    def write(self, operation: Operation[None], *, durable: bool) -> None:
        connection = self._connection
        if durable != self._durable:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            operation(connection)

    def is_blameless(self, error: Exception) -> bool:
        return is_busy(error)

    def explained(self, error: Exception) -> Exception:
        if isinstance(error, sqlite3.ProgrammingError | sqlite3.DataError | OverflowError):
            return UsageError(f"The journal can't take that value ({error}).")
        if isinstance(error, sqlite3.Error | OSError):
            return JournalError(
                f"The journal at {self._path or ':memory:'} can't be used ({error}):"
                " make room or mend it, or point OUTLAY_HOME elsewhere."
            )
        return error
