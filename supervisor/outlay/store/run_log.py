"""Appends one run's events, and keeps the tables that are derived from them in step."""

import sqlite3
from collections.abc import Callable
from typing import TypeVar

import msgspec

from outlay import events
from outlay.errors import JournalError
from outlay.spec.commands import Cancel
from outlay.store import holds, tenants
from outlay.store.database import Database
from outlay.store.owners import disown
from outlay_protocol.budget import nano_dollars

T = TypeVar("T")


class RunLog:
    def __init__(self, database: Database, run_id: str, tenant: str, stored: int = 0) -> None:
        self._database, self._run, self._tenant = database, run_id, tenant
        self._unwritten: list[events.AnyEvent] = []
        self.appended = self.stored = stored
        self.failure: JournalError | None = None
        # As of the last write:
        self.tenant_is_capped = True
        self.tenant_warning: str | None = None

    def append(self, event: events.AnyEvent) -> None:
        self._unwritten.append(event)
        self.appended = event.seq

    async def commit(self, *, durable: bool = True) -> None:
        """Return once every event so far is stored."""
        if self.stored < self.appended or self.failure:
            await self.write(lambda _: None, durable=durable)

    async def write(self, then: Callable[[sqlite3.Connection], T], *, durable: bool = True) -> T:
        """Write the waiting events and do one more thing, in one transaction."""
        batch, self._unwritten, last = self._unwritten, [], self.appended

        def operation(connection: sqlite3.Connection) -> T:
            newest = connection.execute("SELECT max(seq) FROM events WHERE run = ?", (self._run,))
            if newest.fetchone() != (last - len(batch),):  # Going on would leave a hole.
                raise self.failure or JournalError("The journal has lost some of the run's events.")
            self.insert(connection, batch)
            return then(connection)

        try:
            value = await self._database.write(operation, durable=durable)
        except JournalError as error:
            self.failure = self.failure or error
            raise self.failure from None
        self.stored = max(self.stored, last)
        return value

    def insert(self, connection: sqlite3.Connection, batch: list[events.AnyEvent]) -> None:
        rows = [(self._run, event.seq, events.encode(event)) for event in batch]
        connection.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
        for event in batch:
            self._derive(connection, event)
        self.tenant_is_capped, warning = tenants.standing(connection, self._tenant)
        self.tenant_warning = warning or self.tenant_warning

    def _derive(self, connection: sqlite3.Connection, event: events.AnyEvent) -> None:
        match event:
            case events.ModelCalled(worker=worker, held=held):
                holds.place(connection, self._tenant, self._run, worker, held.nano_usd, sent=True)
            case events.ModelReplied():
                holds.settle(connection, self._run, event.worker, event.cost.nano_usd)
            case events.ApprovalRequested(request=request):
                connection.execute(
                    "INSERT INTO approvals (id, run, expires, request) VALUES (?, ?, ?, ?)",
                    (request.id, self._run, request.expires, msgspec.json.encode(request)),
                )
            case events.ApprovalDecided():
                connection.execute("DELETE FROM approvals WHERE id = ?", (event.approval,))
            case events.RunStarted() | events.RunResumed():
                connection.execute(
                    "UPDATE runs SET status = 'running', stop_reason = NULL, result = NULL,"
                    " updated = ?, limit_nano_usd = ? WHERE id = ?",
                    (event.at, nano_dollars(event.budget.usd), self._run),
                )
            case events.RunEnded(result=result):
                status = "parked" if event.parked else result.status
                connection.execute(
                    "UPDATE runs SET status = ?, stop_reason = ?, result = ?, updated = ?"
                    " WHERE id = ?",
                    (status, result.stop_reason, msgspec.json.encode(result), event.at, self._run),
                )
                # A cancel that came too late must not end a later resume.
                if status not in ("parked", "waiting"):
                    late = (self._run, msgspec.json.encode(Cancel()))
                    connection.execute("DELETE FROM inbox WHERE run = ? AND command = ?", late)
                disown(connection, self._run)
