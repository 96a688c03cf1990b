"""Tells a live owner of runs from a dead one.

Each holds a lock on a file of its own, which the kernel lets go of however the process ends.
Unlike a process id, that can't be reused, and works across containers that share the folder.
"""

import fcntl
import hashlib
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from outlay.errors import JournalError
from outlay.store.database import Database
from outlay.store.owners import Tenure, disown
from outlay.store.sql import Connection, Operation, T


class Locks:
    def __init__(self, database: Database, journal: Path | None) -> None:
        self._database = database
        self._folder = journal and _folder_of(journal)
        self._here: set[str] = set()

    @asynccontextmanager
    async def register(self) -> AsyncIterator[str]:
        owner = secrets.token_hex(8)
        lock = self._lock(owner)
        self._here.add(owner)
        try:
            yield owner
        finally:
            self._here.remove(owner)
            if self._folder and lock is not None:
                (self._folder / owner).unlink(missing_ok=True)
                os.close(lock)

    @asynccontextmanager
    async def claim_on(self, subject: str) -> AsyncIterator[Tenure | None]:
        # The file stays, since another could lock it just as it was removed.
        name = f"claim-{hashlib.sha256(subject.encode()).hexdigest()[:32]}"
        with ExitStack() as holding:
            free = name not in self._here
            try:
                if free and (lock := self._lock(name, fcntl.LOCK_NB)) is not None:
                    holding.callback(os.close, lock)
            except BlockingIOError:
                free = False
            if free:
                self._here.add(name)
                holding.callback(self._here.remove, name)
            yield Tenure() if free else None

    def tenure_of(self, connection: Connection, run: str) -> Tenure:
        return Tenure()

    def seems_alive(self, owner: str) -> bool:
        if owner in self._here or not self._folder:
            return owner in self._here
        if _is_locked(self._folder / owner):
            return True
        with suppress(OSError):
            (self._folder / owner).unlink()
        return False

    def bury_dead(self, connection: Connection) -> None:
        owners = connection.execute("SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL")
        for (owner,) in owners.fetchall():
            if not self.seems_alive(owner):
                runs = connection.execute("SELECT id FROM runs WHERE owner = ?", (owner,))
                for (run,) in runs.fetchall():
                    disown(connection, run)

    async def after_burying(self, select: Operation[T]) -> T:
        def bury_and_select(connection: Connection) -> T:
            self.bury_dead(connection)
            return select(connection)

        try:
            return await self._database.write(bury_and_select, durable=False)
        except JournalError:
            return await self._database.read(select)

    def _lock(self, owner: str, how: int = 0) -> int | None:
        if not self._folder:
            return None
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            lock = os.open(self._folder / owner, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | how)
        except BlockingIOError:
            os.close(lock)
            raise
        except OSError as error:
            raise JournalError(f"Can't take a lock in {self._folder} ({error}).") from error
        return lock


def has_a_live_owner(journal: Path) -> bool:
    return any(map(_is_locked, _folder_of(journal).glob("*")))


def _folder_of(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}-owners")


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
