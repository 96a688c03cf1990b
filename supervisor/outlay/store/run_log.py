"""Appends one run's events, and keeps the tables that are derived from them in step."""

import sqlite3

import msgspec

from outlay import events
from outlay.errors import JournalError
from outlay.money.caps import Grant
from outlay.store import holds, tenant_limits
from outlay.store.database import Database, Operation, T
from outlay.store.owners import Owners, disown
from outlay.store.pages import PAGE_BYTES
from outlay_protocol.budget import nano_dollars
from outlay_protocol.errors import OutlayError

Encoded = tuple[events.AnyEvent, bytes]


class RunLog:
    def __init__(
        self, database: Database, owners: Owners, run_id: str, tenant: str, stored: int = 0
    ) -> None:
        self._database, self._owners, self._run, self._tenant = database, owners, run_id, tenant
        self._unwritten: list[Encoded] = []
        self._unwanted: list[str] = []
        self._latest: list[Encoded] = []
        self.appended = self.submitted = self.stored = stored
        """The `seq` of the last event to be queued, to be sent for writing, and to be written."""
        self.queued = self._said_queued = False
        """It waits for a place. That ends with its owner, so it is a status and not an event."""
        self.failure: JournalError | None = None
        # As of the last write:
        self.tenant_is_capped = True
        self.tenant_warning: str | None = None

    def append(self, event: events.AnyEvent, body: bytes) -> None:
        self._unwritten.append((event, body))
        self.appended = event.seq

    async def commit(self, *, durable: bool = True) -> None:
        """Return once every event so far is stored."""
        if self.stored < self.appended or self.failure:
            await self._write(lambda _: None, durable=durable)

    async def store_status(self) -> None:
        if self.queued != self._said_queued:
            await self._write(lambda _: None, durable=False)

    def just_stored(self, after: int) -> list[events.AnyEvent]:
        """For a reader that keeps up, the events above `after`. For any other, none."""
        if not self._latest or self._latest[0][0].seq > after + 1:
            return []
        return [events.decode(body) for event, body in self._latest if event.seq > after]

    async def reserve(self, name: str, least: int, most: int) -> Grant:
        """Set nano-dollars of the tenant's cap aside, for a `ModelCalled` to take up by name."""
        terms = self._owners, self._tenant, self._run, name, least, most
        return await self._write(lambda c: tenant_limits.reserve(c, *terms), durable=False)

    def release(self, name: str) -> None:
        """Give back, with the next write, what was set aside and not taken up."""
        self._unwanted.append(name)

    async def _write(self, then: Operation[T], *, durable: bool) -> T:
        """Write the waiting events and do one more thing, in one transaction."""
        batch, self._unwritten, last = self._unwritten, [], self.appended
        unwanted, self._unwanted, self.submitted = self._unwanted, [], last
        status = "queued" if self.queued else "running"
        has_new_status, self._said_queued = self.queued != self._said_queued, self.queued

        def operation(connection: sqlite3.Connection) -> T:
            newest = connection.execute("SELECT max(seq) FROM events WHERE run = ?", (self._run,))
            if newest.fetchone() != (last - len(batch),):  # Going on would leave a hole.
                raise self.failure or JournalError("The journal has lost some of the run's events.")
            for name in unwanted:
                holds.release(connection, self._run, name)
            insert_events(connection, self._run, self._tenant, batch)
            if has_new_status:
                connection.execute(
                    "UPDATE runs SET status = ? WHERE id = ? AND status IN ('running', 'queued')",
                    (status, self._run),
                )
            self.tenant_is_capped, warning = tenant_limits.standing(connection, self._tenant)
            self.tenant_warning = warning or self.tenant_warning
            return then(connection)

        try:
            value = await self._database.write(operation, durable=durable)
        except OutlayError as error:
            self.failure = self.failure or JournalError(str(error))
            raise self.failure from None
        if last > self.stored:
            fits_a_page = sum(len(body) for _, body in batch) <= PAGE_BYTES
            self.stored, self._latest = last, batch if fits_a_page else []
        return value


def insert_events(
    connection: sqlite3.Connection, run: str, tenant: str, batch: list[Encoded]
) -> None:
    rows = [(run, event.seq, body) for event, body in batch]
    connection.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
    for event, _ in batch:
        _derive(connection, run, tenant, event)


def _derive(connection: sqlite3.Connection, run: str, tenant: str, event: events.AnyEvent) -> None:
    match event:
        case events.ModelCalled(reserved=str(reserved)) | events.FeeHeld(reserved=str(reserved)):
            holds.take_up(connection, run, reserved, str(event.seq), event.held.nano_usd)
        case events.ModelCalled() | events.FeeHeld():
            holds.place(connection, tenant, run, str(event.seq), event.held.nano_usd, sent=True)
        case events.ModelReplied() | events.FeePaid():
            holds.settle(connection, run, event)
        case events.ApprovalRequested(request=request):
            connection.execute(
                "INSERT INTO approvals (id, run, expires, request) VALUES (?, ?, ?, ?)",
                (request.id, run, request.expires, msgspec.json.encode(request)),
            )
        case events.ApprovalDecided():
            connection.execute("DELETE FROM approvals WHERE id = ?", (event.approval,))
        case events.RunStarted() | events.RunResumed():
            connection.execute(
                "UPDATE runs SET status = 'running', stop_reason = NULL, result = NULL,"
                " updated = ?, limit_nano_usd = ? WHERE id = ?",
                (event.at, nano_dollars(event.budget.usd), run),
            )
        case events.RunEnded(result=result):
            status = "parked" if event.parked else result.status
            connection.execute(
                "UPDATE runs SET status = ?, stop_reason = ?, result = ?, updated = ? WHERE id = ?",
                (status, result.stop_reason, msgspec.json.encode(result), event.at, run),
            )
            # A cancel that came too late must not end a later resume.
            if status not in ("parked", "waiting"):
                late = "DELETE FROM inbox WHERE run = ? AND CAST(command AS TEXT) LIKE ?"
                connection.execute(late, (run, '{"type":"cancel"%'))
            disown(connection, run)
