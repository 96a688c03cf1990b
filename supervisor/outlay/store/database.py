"""SQLite, off the event loop. Writes that arrive together share one commit."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from outlay.errors import JournalError
from outlay.store.schema import MIGRATIONS
from outlay_protocol.errors import OutlayError

_BUSY_SECONDS = 30

T = TypeVar("T")
Operation = Callable[[sqlite3.Connection], T]


@dataclass(slots=True)
class _Write:
    operation: Operation[Any]
    durable: bool
    done: bool = False
    value: Any = None
    error: Exception | None = None


class Database:
    def __init__(self, path: Path | None) -> None:
        """With no path, it lives in memory."""
        self.path = path
        self._queue: list[_Write] = []
        self._turn = anyio.Lock(fast_acquire=True)
        # Its own limiter, so that an application's busy threads can't hold up the journal.
        self._thread = anyio.CapacityLimiter(1)
        self._durable = True

    async def open(self) -> None:
        self._connection = await self._off_loop(self._connect)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._turn:
                await self._off_loop(self._connection.close)

    async def read(self, operation: Operation[T]) -> T:
        async with self._turn:
            return await self._off_loop(lambda: operation(self._connection))

    async def write(self, operation: Operation[T], *, durable: bool = True) -> T:
        """Apply all of it or none. A write that isn't durable becomes so with the next that is."""
        write = _Write(operation, durable)
        self._queue.append(write)
        with anyio.CancelScope(shield=True):
            async with self._turn:
                if not write.done:
                    await self._commit_queue()
        if write.error:
            raise write.error
        value: T = write.value
        return value

    async def _commit_queue(self) -> None:
        batch, self._queue = self._queue, []
        try:
            await self._off_loop(lambda: self._commit(batch))
        except Exception as error:
            for write in batch:
                write.error = error
        for write in batch:
            write.done = True

    def _commit(self, batch: list[_Write]) -> None:
        connection = self._connection
        if (durable := any(write.durable for write in batch)) != self._durable:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            for write in batch:
                try:
                    write.value = write.operation(connection)
                except OutlayError as refusal:  # An operation refuses before it changes anything.
                    write.error = refusal

    async def _off_loop(self, work: Callable[[], T]) -> T:
        try:
            if self.path is None:
                await anyio.lowlevel.checkpoint()
                return work()
            return await anyio.to_thread.run_sync(work, limiter=self._thread)
        except (sqlite3.Error, OSError) as error:
            raise JournalError(
                f"The journal at {self.path or ':memory:'} can't be used ({error}):"
                " make room or mend it, or point OUTLAY_HOME elsewhere."
            ) from error

    def _connect(self) -> sqlite3.Connection:
        if self.path:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Made first, so that it and SQLite's side files are never readable by others. Only if
            # new: closing a descriptor would drop the locks of this process's other connections.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(
            self.path or ":memory:", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            _use_wal(connection)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA foreign_keys = ON")
            self._migrate(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise JournalError(
                    f"The journal at {self.path} is of format {version}, which this Outlay is too"
                    " old to read: upgrade Outlay."
                )
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                for statement in script.split(";"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {number}")


def _use_wal(connection: sqlite3.Connection) -> None:
    # SQLite doesn't wait for this one lock, which processes that start together contend for.
    give_up = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
