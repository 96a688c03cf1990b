"""The record of every run, which any process may read and one at a time may add to."""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
from typing_extensions import TypeForm

from outlay.errors import Conflict, JournalError, UnknownRun
from outlay.events import AnyEvent, RunStarted
from outlay.model.redaction import Redactor
from outlay.money.bill import Grouping, UsageRow, first_day, groupings
from outlay.snapshots import archive
from outlay.spec.outputs import saved_type
from outlay.state.run import RunState
from outlay.store import charges, pages, tenant_limits
from outlay.store.absence import never
from outlay.store.backend import backend_for
from outlay.store.following import Follower
from outlay.store.mail import Mail
from outlay.store.owners import Tenure, disown
from outlay.store.pages import PAGE_EVENTS, PageReader, damaged, intact
from outlay.store.records import RESUMABLE, UNDER_WAY, Records, RunRecord, as_of_now
from outlay.store.run_log import Entry, RunLog, insert_events
from outlay.store.signals import Signals
from outlay.store.sql import Connection, T
from outlay.store.tenants import Tenants
from outlay.store.tokens import Tokens
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Output, Result
from outlay_workers import typed

if TYPE_CHECKING:
    from outlay.store.copying.copy import Copied

_IS_OLD = "status NOT IN ('waiting', 'parked') AND updated <= ?"


class Journal:
    """Use as an async context manager. `path` is a file, or a `postgresql://` URL. The default is
    `OUTLAY_JOURNAL`, or else a file in `OUTLAY_HOME`.
    """

    def __init__(self, path: str | Path | None = None, *, brief: bool = False) -> None:
        """A `brief` one is for reading or pruning and then closing, which a full disk allows."""
        self.redactor, self.signals = Redactor(), Signals()
        self._backend = backend = backend_for(path, self.signals, self.redactor, brief=brief)
        self.name, self.path, self.is_shared = backend.name, backend.path, backend.is_shared
        self.lease = backend.lease
        self._database, self._owners = backend.database, backend.owners
        self._records = Records(self._owners)
        self.absence, self.snapshots = self._database.absence, backend.snapshots
        self.tenants = Tenants(self._database, self._owners)
        self.mail = Mail(self._database, self.redactor)
        self.tokens = Tokens(self._database)

    async def __aenter__(self) -> Self:
        await self._backend.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.snapshots.close()
        await self._backend.aclose()

    @property
    def in_memory(self) -> bool:
        return not (self.path or self.is_shared)

    async def check(self) -> None:
        """Raise `JournalError` if it can't be read."""
        await self._backend.check()

    async def runs(
        self,
        *,
        tenant: str | None = None,
        limit: int = 100,
        before: float | None = None,
        status: Iterable[str] | str | None = None,
        search: str | None = None,
        longest_task: int | None = None,
    ) -> list[RunRecord]:
        """Newest first. Each word of `search` must be in the task, in any case, or start the id."""
        return await self._records.newest(tenant, limit, before, status, search, longest_task)

    async def record(self, run_id: str, *, tenant: str | None = None) -> RunRecord:
        condition = "id = :run AND tenant = coalesce(:tenant, tenant)"
        if not (found := await self._records.where(condition, run=run_id, tenant=tenant)):
            raise _unknown(run_id)
        return found[0]

    async def named(self, name: str) -> RunRecord:
        """By its id, the start of its id, or `last`."""
        start = "" if name == "last" else name or "?"
        condition = "substr(id, 1, length(:start)) = :start ORDER BY rowid DESC LIMIT 5"
        if not (found := await self._records.where(condition, start=start)):
            raise _unknown(name) if start else UnknownRun("There are no runs yet.")
        if start and len(found) > 1:
            ids = ", ".join(record.run_id for record in found)
            raise UsageError(f"More than one run starts with {name}: {ids}.")
        return found[0]

    async def with_key(self, tenant: str, idempotency_key: str) -> RunRecord | None:
        condition = "tenant = :tenant AND idempotency_key = :key"
        key = self.redactor.text(idempotency_key)
        return next(iter(await self._records.where(condition, tenant=tenant, key=key)), None)

    async def with_keys_from(self, tenant: str, start: str) -> dict[str, RunRecord]:
        """By idempotency key, the runs whose key has this start."""
        return await self._records.with_keys_from(tenant, self.redactor.text(start))

    async def of_service(self, service: str, tenant: str, limit: int) -> list[RunRecord]:
        """Newest first, without their tasks."""
        condition = "service = :service AND tenant = :tenant ORDER BY rowid DESC LIMIT :most"
        return await self._records.where(condition, 0, service=service, tenant=tenant, most=limit)

    async def resumable(self, service: str) -> list[RunRecord]:
        """The service's runs that were cut short, or whose wait for a person is over."""
        condition = f"service = :service AND {RESUMABLE} ORDER BY created"
        return await self._records.where(condition, service=service)

    async def result(
        self, run_id: str, output: TypeForm[Output] | None = None
    ) -> Result[Output] | None:
        """None until the run has ended. Its `output` has the type that is given, or else the run's
        own if this process has that, or else is plain JSON.
        """
        result = await self._stored_result(run_id)
        if not result or result.output is None:
            return result
        if not (kind := output):
            [started] = await self.page(run_id, 0, 1)
            assert isinstance(started, RunStarted)
            kind = saved_type(started.settings.output_schema or {}, started.settings.output_name)
        try:
            value = typed.from_json(msgspec.json.encode(result.output).decode(), kind)
        except msgspec.DecodeError as error:
            raise UsageError(f"The answer of run {run_id} has another type: {error}") from error
        return msgspec.structs.replace(result, output=value)

    async def _stored_result(self, run_id: str) -> Result | None:
        row = await self._database.read(
            lambda c: c.execute("SELECT result FROM runs WHERE id = ?", (run_id,)).fetchone()
        )
        with intact(run_id, "The result"):
            return msgspec.json.decode(row[0], type=Result) if row and row[0] else None

    async def events(self, run_id: str, after: int = 0) -> AsyncIterator[AnyEvent]:
        """Those stored so far whose `seq` is above `after`."""
        while page := await self.page(run_id, after):
            for event in page:
                yield event
            after = page[-1].seq

    async def page(self, run_id: str, after: int, most: int = PAGE_EVENTS) -> list[AnyEvent]:
        """The next few events: fewer if they are large, but two at least if there are."""
        return await self.read_page(run_id, after, list[AnyEvent], most)

    async def read_page(
        self, run_id: str, after: int, read: PageReader[T], most: int = PAGE_EVENTS
    ) -> T:
        """What `read` makes of a page. Readers take turns, on the journal's thread, so however many
        there are, a large event is in memory once.
        """
        return await self._database.read(lambda c: pages.read(c, run_id, after, most, read))

    async def state(self, run_id: str) -> RunState:
        await self.record(run_id)
        first = await self.page(run_id, 0, 1)
        with intact(run_id, "Event 1"):
            state = RunState.replay(first)
        async for event in self.events(run_id, 1):
            with intact(run_id, f"Event {event.seq}"):
                state.apply(event)
        # A result is stored with the event that ends the run.
        unended = not state.ended and await self._stored_result(run_id)
        if unended and not await self.page(run_id, state.seq):
            raise damaged(run_id, f"Event {state.seq + 1}", "it is missing")
        return state

    async def usage(
        self,
        *,
        by: Grouping | Iterable[Grouping] = (),
        since: date | str | None = None,
        tenant: str | None = None,
    ) -> list[UsageRow]:
        """What has been spent, in the order of `by`: by tenant, model and UTC day unless stated."""
        asked = groupings(by), first_day(since), tenant

        def select(connection: Connection) -> list[UsageRow]:
            if tenant is not None:  # So that a slip of the pen isn't taken for an empty bill.
                tenant_limits.find(connection, tenant)
            return charges.bill(connection, *asked)

        return await self._owners.after_burying(select)

    async def prune(self, older_than: float) -> int:
        """Forget the runs that have been still for this many seconds. Tenants' spend stays."""
        if not (isinstance(older_than, int | float) and older_than >= 0):
            raise UsageError(f"older_than must be zero or more seconds, not {older_than!r}.")
        count = await self._backend.forget(_IS_OLD, time.time() - older_than)
        await archive.prune(await self._backend.snapshot_folders(), self._ids)
        return count

    async def copy_from(self, file: str | Path) -> "Copied":
        """Into Postgres. The file stays as it is, and a second copy adds only what is new."""
        from outlay.store.copying.copy import copy

        return await copy(Path(file).resolve(), self._backend)

    def follower(self, run_id: str, *, text: bool) -> Follower:
        """For a run that another process may be running."""
        return Follower(self._database, self.signals if self.is_shared else None, run_id, text)

    def new_owner(self) -> AbstractAsyncContextManager[str]:
        """A name under which to own runs. They are set free once the block or the process ends."""
        return self._owners.register()

    def claim_on(self, subject: str) -> AbstractAsyncContextManager[Tenure | None]:
        """None if anyone else, in any process, has one on this subject."""
        return self._owners.claim_on(subject)

    async def create(
        self, started: RunStarted, owner: str, service: str | None, idempotency_key: str | None
    ) -> tuple[RunStarted, RunLog]:
        """Returns the event as it was stored, and the log for those that follow."""
        started, body = self.redactor.scrubbed(started)
        key = idempotency_key and self.redactor.text(idempotency_key)
        run, tenant, now = started.run_id, started.tenant, started.at

        def insert(connection: Connection) -> RunLog:
            query = "SELECT id FROM runs WHERE tenant = ? AND idempotency_key = ?"
            for (first,) in () if key is None else connection.execute(query, (tenant, key)):
                raise Conflict(f"Run {first} was already started with this idempotency key.", first)
            found = tenant_limits.admit(
                connection,
                self._owners,
                tenant,
                new=True,
                sharing=bool(started.settings.nats),
                service=service,
                has_replicas=self.is_shared,
            )
            connection.execute(
                "INSERT INTO runs (id, tenant, task, created, updated, status, owner, service,"
                " idempotency_key) VALUES (?, ?, ?, ?, ?, 'running', ?, ?, ?)",
                (run, tenant, started.task, now, now, owner, service, key),
            )
            insert_events(connection, run, tenant, [Entry(started, body)])
            self._backend.note_workspace(connection, started.settings.dir)
            tenure = self._owners.tenure_of(connection, run)
            log = RunLog(self._database, self._owners, tenure, run, tenant, started.seq)
            log.tenant_is_capped = found.usd is not None
            return log

        return started, await self._database.write(insert)

    async def claim(
        self,
        run_id: str,
        owner: str,
        *,
        to_run: bool = True,
        sharing: bool = False,
        if_resumable: bool = False,
    ) -> Tenure:
        """Become the run's one owner, until it ends or is released."""

        def take(connection: Connection) -> Tenure:
            self._owners.bury_dead(connection)
            row = connection.execute(
                f"SELECT owner, tenant, {RESUMABLE} FROM runs WHERE id = :run",
                as_of_now() | {"run": run_id},
            ).fetchone()
            if not row:
                raise _unknown(run_id)
            if row[0]:
                raise _running(run_id)
            if if_resumable and not row[2]:
                raise Conflict(f"Another process has dealt with run {run_id}.", run_id)
            if to_run:
                tenant_limits.admit(connection, self._owners, row[1], new=False, sharing=sharing)
            connection.execute("UPDATE runs SET owner = ? WHERE id = ?", (owner, run_id))
            return self._owners.tenure_of(connection, run_id)

        return await self._database.write(take)

    async def release(self, run_id: str, owner: str, tenure: Tenure) -> None:
        """It doesn't wait for a database that is away."""

        def let_go(connection: Connection) -> None:
            query = "SELECT 1 FROM runs WHERE id = ? AND owner = ?"
            if connection.execute(query, (run_id, owner)).fetchone() and tenure.holds(connection):
                disown(connection, run_id)

        await self._database.write(let_go, patient=never)

    @asynccontextmanager
    async def kept_still(self, run_id: str) -> AsyncIterator[Tenure]:
        """Keep anyone from resuming the run. Raises `Conflict` if it is running."""
        async with AsyncExitStack() as stack:
            try:
                owner = await stack.enter_async_context(self.new_owner())
                tenure = await self.claim(run_id, owner, to_run=False)
            except JournalError:  # While a file can't be written, nobody can resume it either.
                if self.is_shared:
                    raise
                if (await self.record(run_id)).status in UNDER_WAY:
                    raise _running(run_id) from None
                tenure = Tenure()
            yield tenure

    def log_of(self, state: RunState, tenure: Tenure) -> RunLog:
        return RunLog(self._database, self._owners, tenure, state.id, state.tenant, state.seq)

    async def _ids(self) -> set[str]:
        return await self._database.read(
            lambda c: {run for (run,) in c.execute("SELECT id FROM runs")}
        )


def _unknown(run_id: str) -> UnknownRun:
    return UnknownRun(f"There is no run {run_id!r:.80}: see `outlay runs`.")


def _running(run_id: str) -> Conflict:
    return Conflict(
        f"Run {run_id} is queued or running already: wait for it, or cancel it.", run_id
    )
