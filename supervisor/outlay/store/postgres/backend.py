"""Puts the parts of a journal in Postgres together."""

import functools
import hashlib
from pathlib import Path

from outlay.concurrency import into_this_loop
from outlay.model.redaction import Redactor
from outlay.snapshots.archive import Snapshots
from outlay.store.absence import never
from outlay.store.database import Database
from outlay.store.postgres.address import Address
from outlay.store.postgres.driver import PostgresDriver
from outlay.store.postgres.leases import Leases
from outlay.store.postgres.listener import Listener
from outlay.store.schema import MIGRATIONS, too_new
from outlay.store.signals import Signals
from outlay.store.sql import Connection

_FORGOTTEN_AT_ONCE = 100
"""Every replica waits to write meanwhile."""


class Postgres:
    is_shared = True

    def __init__(self, url: str, signals: Signals, redactor: Redactor) -> None:
        address = Address.parse(url)
        redactor.learn_login(url.strip(), address.passwords)
        self.name, self.lease, self._signals = address.name, address.lease, signals
        self.path: Path | None = None
        self._driver, self._listener = PostgresDriver(address), Listener(address)
        self.database = Database(self._driver, self.name)
        self.owners = Leases(self.database, self._driver)
        self.snapshots = Snapshots(None)

    async def open(self) -> None:
        await self.database.open()
        self.snapshots.share(f"journal-{self._driver.journal_id}")
        hear = functools.partial(into_this_loop(), self._signals.deliver)
        self._listener.start(self._driver.schema, hear)

    async def aclose(self) -> None:
        self._listener.stop()
        try:
            await self.owners.resign()
        finally:
            await self.database.aclose()

    async def check(self) -> None:
        self.database.absence.refuse()
        (version,) = await self.database.read(
            lambda connection: connection.execute("SELECT format FROM journal").fetchone(),
            patient=never,
        )
        if version > len(MIGRATIONS):
            raise too_new(self.name, version)

    def note_workspace(self, connection: Connection, workspace: str) -> None:
        connection.execute(
            "INSERT INTO workspaces VALUES (?, ?) ON CONFLICT DO NOTHING",
            (hashlib.sha256(workspace.encode()).hexdigest(), workspace),
        )

    async def snapshot_folders(self) -> list[Path]:
        query = "SELECT path FROM workspaces"
        rows = await self.database.read(lambda connection: connection.execute(query).fetchall())
        return self.snapshots.folders(path for (path,) in rows)

    async def forget(self, condition: str, before: float) -> int:
        def delete_some(connection: Connection) -> int:
            self.owners.bury_dead(connection)
            some = f"SELECT id FROM runs WHERE owner IS NULL AND {condition} LIMIT ?"
            query = f"DELETE FROM runs WHERE id IN ({some})"
            return connection.execute(query, (before, _FORGOTTEN_AT_ONCE)).rowcount

        total = 0
        while count := await self.database.write(delete_some):
            total += count
        return total
