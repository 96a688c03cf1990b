"""Appends one run's events, and keeps the tables that are derived from them in step."""

import contextlib
import functools

import msgspec

from outlay import events
from outlay.errors import JournalError, RunLost
from outlay.money.caps import Grant
from outlay.store import following, holds, tenant_limits
from outlay.store.database import Database
from outlay.store.owners import Owners, Tenure, disown
from outlay.store.pages import PAGE_BYTES
from outlay.store.signals import MAIL
from outlay.store.sql import Connection, Operation
from outlay_protocol.budget import nano_dollars
from outlay_protocol.errors import OutlayError
from outlay_protocol.pulse import Pulse

_A_CANCEL = b'{"type":"cancel"'


class Entry(msgspec.Struct, frozen=True):
    event: events.AnyEvent
    body: bytes
    settles: events.Held | None = None


class RunLog:
    def __init__(
        self,
        database: Database,
        owners: Owners,
        tenure: Tenure,
        run_id: str,
        tenant: str,
        stored: int,
    ) -> None:
        self._database, self._owners, self._run, self._tenant = database, owners, run_id, tenant
        self.tenure = tenure
        self._held: dict[int, events.Held] = {}
        self._unwritten: list[Entry] = []
        self._unwanted: list[str] = []
        self._latest: list[Entry] = []
        self._has_readers = False
        self.appended = self.submitted = self.stored = stored
        """The `seq` of the last event to be queued, to be sent for writing, and to be written."""
        self.queued = self._said_queued = False
        """It waits for a place. That ends with its owner, so it is a status and not an event."""
        self.committed = Pulse()
        self.failure: JournalError | None = None
        self._warning_due: str | None = None
        self._is_patient, self._is_followed, self._shares_text = True, False, False
        # As of the last write:
        self.tenant_is_capped = True
        self.tenant_warning: str | None = None

    @property
    def is_lost(self) -> bool:
        """Another process may be running it."""
        return self.tenure.is_lost or isinstance(self.failure, RunLost)

    def append(self, event: events.AnyEvent, body: bytes) -> None:
        if isinstance(event, events.Held):
            self._held[event.seq] = event
        settles = self._held.pop(event.hold, None) if isinstance(event, events.Settled) else None
        self._unwritten.append(Entry(event, body, settles))
        self.appended = event.seq

    async def commit(self, *, durable: bool = True) -> None:
        """Return once every event so far is stored."""
        if self.stored < self.appended or self.failure:
            await self._write(durable=durable)

    async def confirm(self) -> None:
        """Return at a moment when the run is sure to be this process's for a while yet."""
        while not self.tenure.is_sure:
            await self._write(durable=False)

    def stop_waiting(self) -> None:
        """While the database is away, writes fail from now on. They are made once it is back."""
        self._is_patient = False
        self._database.absence.changed.send()

    async def share_news(self) -> None:
        """Wake the processes that follow it, now and at each later write."""
        self._is_followed = True
        await self._write(durable=False)

    async def share_text(self, text: str, withdrawn: str | None = None) -> None:
        """Add to the answer so far, as other processes see it, or take it back for a reason."""
        self._shares_text = True
        await self._write(
            lambda connection: following.add_text(connection, self._run, text, withdrawn),
            durable=False,
        )

    async def store_status(self) -> None:
        if self.queued != self._said_queued:
            await self._write(durable=False)

    def just_stored(self, after: int) -> list[events.AnyEvent]:
        """For a reader that keeps up, the events above `after`. For any other, none."""
        self._has_readers = True
        if not self._latest or self._latest[0].event.seq > after + 1:
            return []
        return [events.decode(each.body) for each in self._latest if each.event.seq > after]

    async def reserve(self, name: str, least: int, most: int) -> Grant:
        """Set nano-dollars of the tenant's cap aside, for a `ModelCalled` to take up by name."""
        grants: list[Grant] = []

        def ask(connection: Connection) -> None:
            terms = self._tenant, self._run, name, least, most
            tenant_limits.reserve(connection, *terms, grants.append)

        await self._write(ask, durable=False)
        if grants[-1].may_free_up:  # The holds that are in the way may be a dead process's.
            await self._write(self._owners.bury_dead, durable=False)
        return grants[-1]

    def release(self, name: str) -> None:
        """Give back, with the next write, what was set aside and not taken up."""
        self._unwanted.append(name)

    async def _write(self, then: Operation[None] = lambda _: None, *, durable: bool) -> None:
        """Write the waiting events and do one more thing, in one transaction."""
        batch, self._unwritten, last = self._unwritten, [], self.appended
        unwanted, self._unwanted, self.submitted = self._unwanted, [], last
        status = "queued" if self.queued else "running"
        has_new_status, self._said_queued = self.queued != self._said_queued, self.queued

        def operation(connection: Connection) -> None:
            self.tenure.guard(connection)
            connection.require(  # Or going on would leave a hole.
                "(SELECT max(seq) FROM events WHERE run = ?) = ?",
                (self._run, last - len(batch)),
                self.failure or JournalError("The journal has lost some of the run's events."),
            )
            for name in unwanted:
                holds.release(connection, self._run, name)
            insert_events(connection, self._run, self._tenant, batch)
            if has_new_status:
                connection.execute(
                    "UPDATE runs SET status = ? WHERE id = ? AND status IN ('running', 'queued')",
                    (status, self._run),
                )
            if self._shares_text and batch and isinstance(batch[-1].event, events.RunEnded):
                following.clear_text(connection, self._run)
            tenant_limits.standing(connection, self._tenant, self._hear_of_tenant)
            if self._is_followed:
                connection.signal(following.news_of(self._run))
            then(connection)

        try:
            await self._database.write(operation, durable=durable, patient=lambda: self._is_patient)
        except OutlayError as error:
            failure = error if isinstance(error, JournalError) else JournalError(str(error))
            self.failure = self.failure or failure
            raise self.failure from None
        if last > self.stored:
            keeps = self._has_readers and sum(len(entry.body) for entry in batch) <= PAGE_BYTES
            self.stored, self._latest = last, batch if keeps else []
            self.committed.send()
        if self._warning_due:
            await self._warn_if_first()

    def _hear_of_tenant(self, is_capped: bool, warning: str | None) -> None:
        self.tenant_is_capped, self._warning_due = is_capped, warning

    async def _warn_if_first(self) -> None:
        warning, self._warning_due = self._warning_due, None
        with contextlib.suppress(JournalError):
            note = functools.partial(tenant_limits.note_warning, name=self._tenant)
            if await self._database.write(note, durable=False, patient=lambda: self._is_patient):
                self.tenant_warning = warning


def insert_events(connection: Connection, run: str, tenant: str, batch: list[Entry]) -> None:
    rows = [(run, entry.event.seq, entry.body) for entry in batch]
    connection.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
    for entry in batch:
        _derive(connection, run, tenant, entry)


def _derive(connection: Connection, run: str, tenant: str, entry: Entry) -> None:
    match event := entry.event:
        case events.ModelCalled(reserved=str(reserved)) | events.FeeHeld(reserved=str(reserved)):
            holds.take_up(connection, run, reserved, str(event.seq), event.held.nano_usd)
        case events.ModelCalled() | events.FeeHeld():
            holds.place(connection, tenant, run, str(event.seq), event.held.nano_usd)
        case events.ModelReplied() | events.FeePaid():
            holds.settle(connection, run, event, entry.settles)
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
                late = "DELETE FROM inbox WHERE run = ? AND CAST(command AS BLOB) BETWEEN ? AND ?"
                connection.execute(late, (run, _A_CANCEL, _A_CANCEL + b"\xff"))
            elif event.parked:
                connection.signal(MAIL)
            disown(connection, run)
