"""Puts the parts of a journal in SQLite together."""

from pathlib import Path

from outlay.snapshots.archive import Snapshots
from outlay.store.database import Database
from outlay.store.sql import Connection
from outlay.store.sqlite import pruning
from outlay.store.sqlite.driver import SqliteDriver
from outlay.store.sqlite.locks import Locks


class Sqlite:
    is_shared, lease = False, 0.0

    def __init__(self, path: Path | None, *, brief: bool) -> None:
        self.path, self.name, self._brief = path, str(path or ":memory:"), brief
        self.database = Database(SqliteDriver(path, brief=brief), self.name)
        self.owners = Locks(self.database, path)
        self.snapshots = Snapshots(path and path.with_name(f"{path.name}-snapshots"))

    async def open(self) -> None:
        await self.database.open()
        if self.path and not self._brief:
            pruning.keep_room(self.path)

    async def aclose(self) -> None:
        await self.database.aclose()

    async def check(self) -> None:
        await self.database.read(lambda c: c.execute("PRAGMA user_version").fetchone())

    def note_workspace(self, connection: Connection, workspace: str) -> None:
        pass

    async def snapshot_folders(self) -> list[Path]:
        return self.snapshots.folders()

    async def forget(self, condition: str, before: float) -> int:
        return await pruning.prune(self.database, self.path, self.owners, condition, before)
