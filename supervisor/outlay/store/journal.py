"""The record of every run, which any process may read and one at a time may add to."""

import sqlite3
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self, get_args

import msgspec
from typing_extensions import TypeForm

from outlay.errors import Conflict, JournalError, UnknownRun
from outlay.events import AnyEvent, RunStarted
from outlay.model.redaction import Redactor
from outlay.money.bill import Grouping, UsageRow, first_day, groupings
from outlay.snapshots.archive import Snapshots
from outlay.spec.outputs import saved_type
from outlay.state.run import RunState
from outlay.store import charges, pages, pruning, tenant_limits
from outlay.store.database import Database, T
from outlay.store.mail import Mail
from outlay.store.owners import Owners, disown
from outlay.store.pages import PAGE_EVENTS, PageReader, damaged, intact
from outlay.store.run_log import RunLog, insert_events
from outlay.store.tenants import Tenants
from outlay.store.tokens import Tokens
from outlay_protocol.budget import NANO
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Output, Result, Status, StopReason
from outlay_workers import typed
from outlay_workers.files.credentials import outlay_home

MEMORY = ":memory:"
_ANSWERED = "id IN (SELECT run FROM approvals WHERE decided OR expires <= unix_time())"
# Once it has its answer, a service's run waits only for that service to have room.
_STANDING = (
    f"CASE WHEN status = 'waiting' AND service IS NOT NULL AND {_ANSWERED}"
    " THEN 'queued' ELSE status END"
)
_UNCONFIRMED = (
    "CASE WHEN json_valid(CAST(result AS TEXT))"
    " THEN coalesce(json_extract(CAST(result AS TEXT), '$.spent.unconfirmed_usd'), 0.0) END"
)
_COLUMNS = (
    f"owner, limit_nano_usd, spent_nano_usd, status, id, tenant, task, created, {_STANDING},"
    f" stop_reason, service, {_UNCONFIRMED}"
)

Standing = Status | Literal["queued", "running", "interrupted"]
STANDINGS: tuple[Standing, ...] = tuple(s for kind in get_args(Standing) for s in get_args(kind))
UNDER_WAY = ("queued", "running")
"""A run with one of these goes on with no more help from anyone."""


class RunRecord(msgspec.Struct, frozen=True):
    run_id: str
    tenant: str
    task: str
    created: float
    status: Standing
    """`queued`, `running`, `parked` by a shutdown, `interrupted` by a crash, or its result's."""
    stop_reason: StopReason | None
    budget_usd: float
    spent_usd: float
    service: str | None
    unconfirmed_usd: float | None
    """The part of `spent_usd` that is a worst case, once the run has a result."""


class Journal:
    """Use as an async context manager. The default path is in `OUTLAY_HOME`."""

    def __init__(self, path: str | Path | None = None, *, brief: bool = False) -> None:
        """A `brief` one is for reading or pruning and then closing, which a full disk allows."""
        self.path = None if path == MEMORY else Path(path or outlay_home() / "journal.db").resolve()
        self.redactor = Redactor()
        self._database, self._brief = Database(self.path, brief=brief), brief
        self._owners = Owners(self._database)
        self.tenants = Tenants(self._database, self._owners)
        self.mail = Mail(self._database, self.redactor)
        self.tokens = Tokens(self._database)
        self.snapshots = Snapshots(self.path)

    async def __aenter__(self) -> Self:
        await self._database.open()
        if self.path and not self._brief:
            pruning.keep_room(self.path)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.snapshots.close()
        await self._database.aclose()

    async def check(self) -> None:
        """Raise `JournalError` if it can't be read."""
        await self._database.read(lambda c: c.execute("PRAGMA user_version").fetchone())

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
        statuses = sorted({status} if isinstance(status, str) else set(status or ()))
        if unknown := [each for each in statuses if each not in STANDINGS]:
            raise UsageError(f"A status is one of {', '.join(STANDINGS)}, not {unknown[0]!r:.80}.")
        where = "tenant = coalesce(?, tenant) AND created < coalesce(?, 1e999)"
        if statuses:
            where += f" AND {_STANDING} IN ({', '.join('?' * len(statuses))})"
        if searched := [search] if search else []:
            where += " AND has_words(id, task, ?)"
        values = (tenant, before, *statuses, *searched, limit)
        return await self._records(f"{where} ORDER BY rowid DESC LIMIT ?", values, longest_task)

    async def record(self, run_id: str, *, tenant: str | None = None) -> RunRecord:
        found = await self._records("id = ? AND tenant = coalesce(?, tenant)", (run_id, tenant))
        if not found:
            raise UnknownRun(f"There is no run {run_id!r:.80}: see `outlay runs`.")
        return found[0]

    async def named(self, name: str) -> RunRecord:
        """By its id, the start of its id, or `last`."""
        start = "" if name == "last" else name or "?"
        where = "substr(id, 1, ?) = ? ORDER BY rowid DESC LIMIT 5"
        if not (found := await self._records(where, (len(start), start))):
            raise UnknownRun(
                f"There is no run {name!r:.80}: see `outlay runs`."
                if start
                else "There are no runs yet."
            )
        if start and len(found) > 1:
            ids = ", ".join(record.run_id for record in found)
            raise UsageError(f"More than one run starts with {name}: {ids}.")
        return found[0]

    async def with_key(self, tenant: str, idempotency_key: str) -> RunRecord | None:
        key = self.redactor.text(idempotency_key)
        found = await self._records("tenant = ? AND idempotency_key = ?", (tenant, key))
        return found[0] if found else None

    async def with_keys_from(self, tenant: str, start: str) -> dict[str, RunRecord]:
        """By idempotency key, the runs whose key has this start."""
        start = self.redactor.text(start)

        def select(connection: sqlite3.Connection) -> dict[str, RunRecord]:
            rows = connection.execute(
                f"SELECT idempotency_key, {_COLUMNS} FROM runs"
                " WHERE tenant = ? AND idempotency_key BETWEEN ? AND ?",
                (tenant, start, start + chr(sys.maxunicode)),
            )
            return {key: self._record(*row) for key, *row in rows}

        return await self._owners.after_burying(select)

    async def resumable(self, service: str) -> list[RunRecord]:
        """The service's runs that were cut short, or whose wait for a person is over."""
        return await self._records(
            "service = ? AND status IN ('parked', 'interrupted', 'waiting') AND +owner IS NULL"
            f" AND (status != 'waiting' OR {_ANSWERED}) ORDER BY created",
            (service,),
        )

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

        def select(connection: sqlite3.Connection) -> list[UsageRow]:
            if tenant is not None:  # So that a slip of the pen isn't taken for an empty bill.
                tenant_limits.find(connection, tenant)
            return charges.bill(connection, *asked)

        return await self._owners.after_burying(select)

    async def prune(self, older_than: float) -> int:
        """Forget the runs that have been still for this many seconds. Tenants' spend stays."""
        if not (isinstance(older_than, int | float) and older_than >= 0):
            raise UsageError(f"older_than must be zero or more seconds, not {older_than!r}.")
        count = await pruning.prune(self._database, self._owners, time.time() - older_than)
        await self.snapshots.prune(self._ids)
        return count

    def new_owner(self) -> AbstractContextManager[str]:
        """A name under which to own runs. They are set free once the block or the process ends."""
        return self._owners.register()

    def claim_on(self, subject: str) -> AbstractContextManager[bool]:
        """Whether nobody else, in any process, has one on this subject."""
        return self._owners.claim_on(subject)

    async def create(
        self, started: RunStarted, owner: str, service: str | None, idempotency_key: str | None
    ) -> tuple[RunStarted, RunLog]:
        """Returns the event as it was stored, and the log for those that follow."""
        started, body = self.redactor.scrubbed(started)
        key = idempotency_key and self.redactor.text(idempotency_key)
        run, tenant, now = started.run_id, started.tenant, started.at
        log = RunLog(self._database, self._owners, run, tenant, started.seq)

        def insert(connection: sqlite3.Connection) -> None:
            query = "SELECT id FROM runs WHERE tenant = ? AND idempotency_key = ?"
            for (first,) in connection.execute(query, (tenant, key)):
                raise Conflict(f"Run {first} was already started with this idempotency key.", first)
            sharing = bool(started.settings.nats)
            found = tenant_limits.admit(
                connection, self._owners, tenant, new=True, sharing=sharing, service=service
            )
            log.tenant_is_capped = found.usd is not None
            connection.execute(
                "INSERT INTO runs (id, tenant, task, created, updated, status, owner, service,"
                " idempotency_key) VALUES (?, ?, ?, ?, ?, 'running', ?, ?, ?)",
                (run, tenant, started.task, now, now, owner, service, key),
            )
            insert_events(connection, run, tenant, [(started, body)])

        await self._database.write(insert)
        return started, log

    async def claim(
        self, run_id: str, owner: str, *, to_run: bool = True, sharing: bool = False
    ) -> None:
        """Become the run's one owner, until it ends or is released."""

        def take(connection: sqlite3.Connection) -> None:
            self._owners.bury_dead(connection)
            row = connection.execute(
                "SELECT owner, tenant FROM runs WHERE id = ?", (run_id,)
            ).fetchone()
            if not row:
                raise UnknownRun(f"There is no run {run_id!r:.80}: see `outlay runs`.")
            if row[0]:
                raise _running(run_id)
            if to_run:
                tenant_limits.admit(connection, self._owners, row[1], new=False, sharing=sharing)
            connection.execute("UPDATE runs SET owner = ? WHERE id = ?", (owner, run_id))

        await self._database.write(take)

    async def release(self, run_id: str, owner: str) -> None:
        def let_go(connection: sqlite3.Connection) -> None:
            query = "SELECT 1 FROM runs WHERE id = ? AND owner = ?"
            if connection.execute(query, (run_id, owner)).fetchone():
                disown(connection, run_id)

        await self._database.write(let_go)

    @asynccontextmanager
    async def kept_still(self, run_id: str) -> AsyncIterator[None]:
        """Keep anyone from resuming the run. Raises `Conflict` if it is running."""
        with ExitStack() as stack:
            try:
                await self.claim(run_id, stack.enter_context(self.new_owner()), to_run=False)
            except JournalError:  # While nothing can be written, nobody can resume it either.
                if (await self.record(run_id)).status in UNDER_WAY:
                    raise _running(run_id) from None
            yield

    def log_of(self, state: RunState) -> RunLog:
        return RunLog(self._database, self._owners, state.id, state.tenant, state.seq)

    async def _ids(self) -> set[str]:
        return await self._database.read(
            lambda c: {run for (run,) in c.execute("SELECT id FROM runs")}
        )

    async def _records(
        self, where: str, values: tuple[object, ...], longest_task: int | None = None
    ) -> list[RunRecord]:
        def select(connection: sqlite3.Connection) -> list[RunRecord]:
            rows = connection.execute(f"SELECT {_COLUMNS} FROM runs WHERE {where}", values)
            records = (self._record(*row) for row in rows)
            return [msgspec.structs.replace(r, task=r.task[:longest_task]) for r in records]

        return await self._owners.after_burying(select)

    def _record(
        self, owner: str | None, limit: int, spent: int, stored: str, *rest: Any
    ) -> RunRecord:
        run, tenant, task, created, status, reason, service, unconfirmed = rest
        if stored in UNDER_WAY and not (owner and self._owners.alive(owner)):
            status = "interrupted"  # There was no room to say so.
        reason = None if status == "queued" else reason
        money = limit / NANO, spent / NANO
        return RunRecord(run, tenant, task, created, status, reason, *money, service, unconfirmed)


def _running(run_id: str) -> Conflict:
    return Conflict(
        f"Run {run_id} is queued or running already: wait for it, or cancel it.", run_id
    )
