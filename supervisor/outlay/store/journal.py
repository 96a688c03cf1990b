"""The record of every run, which any process may read and one at a time may add to."""

import sqlite3
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, Self

import msgspec

from outlay.errors import Conflict, UnknownRun
from outlay.events import AnyEvent, RunStarted, decode
from outlay.state.run import RunState
from outlay.store.database import Database
from outlay.store.home import home
from outlay.store.mail import Mail
from outlay.store.owners import Owners, disown
from outlay.store.run_log import RunLog
from outlay.store.tenants import Tenants
from outlay.store.tokens import Tokens
from outlay_protocol.budget import NANO
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Result, Status, StopReason

MEMORY = ":memory:"
_PAGE = 500
_COLUMNS = "id, tenant, task, created, status, stop_reason, limit_nano_usd, spent_nano_usd, service"

Standing = Status | Literal["running", "parked", "interrupted"]


class RunRecord(msgspec.Struct, frozen=True):
    run_id: str
    tenant: str
    task: str
    created: float
    status: Standing
    """`parked` by a shutdown, `interrupted` by a crash, `running`, or its result's status."""
    stop_reason: StopReason | None
    budget_usd: float
    spent_usd: float
    service: str | None


class Journal:
    """Use as an async context manager. The default path is in `OUTLAY_HOME`."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = None if path == MEMORY else Path(path or home() / "journal.db").resolve()
        self.database = Database(self.path)
        self.owners = Owners(self.path)
        self.tenants = Tenants(self.database, self.owners)
        self.mail = Mail(self.database)
        self.tokens = Tokens(self.database)

    async def __aenter__(self) -> Self:
        await self.database.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.database.aclose()

    async def runs(
        self, *, tenant: str | None = None, limit: int = 100, before: float | None = None
    ) -> list[RunRecord]:
        """Newest first."""
        return await self._records(
            "tenant = coalesce(?, tenant) AND created < coalesce(?, 1e999)"
            " ORDER BY rowid DESC LIMIT ?",
            (tenant, before, limit),
        )

    async def record(self, run_id: str, *, tenant: str | None = None) -> RunRecord:
        found = await self._records("id = ? AND tenant = coalesce(?, tenant)", (run_id, tenant))
        if not found:
            raise UnknownRun(f"There is no run {run_id!r}: see `outlay runs`.")
        return found[0]

    async def with_key(self, tenant: str, idempotency_key: str) -> RunRecord | None:
        found = await self._records("tenant = ? AND idempotency_key = ?", (tenant, idempotency_key))
        return found[0] if found else None

    async def resumable(self, service: str) -> list[RunRecord]:
        """The service's runs that were cut short, or whose wait for a person is over."""
        return await self._records(
            "service = ? AND status IN ('parked', 'interrupted', 'waiting') AND +owner IS NULL"
            " AND (status != 'waiting'"
            " OR id IN (SELECT run FROM approvals WHERE decided OR expires <= ?)) ORDER BY created",
            (service, time.time()),
        )

    async def result(self, run_id: str) -> Result | None:
        """None until the run has ended."""
        row = await self.database.read(
            lambda c: c.execute("SELECT result FROM runs WHERE id = ?", (run_id,)).fetchone()
        )
        return msgspec.json.decode(row[0], type=Result) if row and row[0] else None

    async def events(self, run_id: str, after: int = 0) -> AsyncIterator[AnyEvent]:
        """Those stored so far whose `seq` is above `after`."""
        while page := await self.page(run_id, after):
            for event in page:
                yield event
            after = page[-1].seq

    async def page(self, run_id: str, after: int, most: int = _PAGE) -> list[AnyEvent]:
        query = "SELECT body FROM events WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
        return await self.database.read(
            lambda c: [decode(body) for (body,) in c.execute(query, (run_id, after, most))]
        )

    async def state(self, run_id: str) -> RunState:
        await self.record(run_id)
        page = await self.page(run_id, 0)
        state = RunState.replay(page)
        while page := await self.page(run_id, state.seq):
            for event in page:
                state.apply(event)
        return state

    async def prune(self, older_than: float) -> int:
        """Forget the runs that have been still for this many seconds. Tenants' spend stays."""
        if not older_than >= 0:
            raise UsageError(f"older_than must be zero or more seconds, not {older_than!r}.")

        def delete(connection: sqlite3.Connection) -> int:
            self.owners.bury_dead(connection)
            return connection.execute(
                "DELETE FROM runs WHERE owner IS NULL AND status NOT IN ('waiting', 'parked')"
                " AND updated <= ?",
                (time.time() - older_than,),
            ).rowcount

        if count := await self.database.write(delete):
            await self.database.read(lambda connection: connection.execute("VACUUM").close())
        return count

    async def create(
        self, started: RunStarted, owner: str, service: str | None, idempotency_key: str | None
    ) -> RunLog:
        run, tenant, now = started.run_id, started.tenant, started.at
        log = RunLog(self.database, run, tenant, started.seq)

        def insert(connection: sqlite3.Connection) -> None:
            query = "SELECT 1 FROM runs WHERE tenant = ? AND idempotency_key = ?"
            if connection.execute(query, (tenant, idempotency_key)).fetchone():
                raise Conflict("A run was already started with this idempotency key.")
            self.tenants.admit(connection, tenant, new=True, sharing=bool(started.settings.nats))
            connection.execute(
                "INSERT INTO runs (id, tenant, task, created, updated, status, owner, service,"
                " idempotency_key) VALUES (?, ?, ?, ?, ?, 'running', ?, ?, ?)",
                (run, tenant, started.task, now, now, owner, service, idempotency_key),
            )
            log.insert(connection, [started])

        await self.database.write(insert)
        return log

    async def claim(
        self, run_id: str, owner: str, *, to_run: bool = True, sharing: bool = False
    ) -> None:
        """Become the run's one owner, until it ends or is released."""

        def take(connection: sqlite3.Connection) -> None:
            self.owners.bury_dead(connection)
            row = connection.execute(
                "SELECT owner, tenant FROM runs WHERE id = ?", (run_id,)
            ).fetchone()
            if not row:
                raise UnknownRun(f"There is no run {run_id!r}: see `outlay runs`.")
            if row[0]:
                raise Conflict(f"Run {run_id} is running already: wait for it, or cancel it.")
            if to_run:
                self.tenants.admit(connection, row[1], new=False, sharing=sharing)
            connection.execute("UPDATE runs SET owner = ? WHERE id = ?", (owner, run_id))

        await self.database.write(take)

    async def release(self, run_id: str, owner: str) -> None:
        def let_go(connection: sqlite3.Connection) -> None:
            query = "SELECT 1 FROM runs WHERE id = ? AND owner = ?"
            if connection.execute(query, (run_id, owner)).fetchone():
                disown(connection, run_id)

        await self.database.write(let_go)

    def log_of(self, state: RunState) -> RunLog:
        return RunLog(self.database, state.id, state.tenant, state.seq)

    async def _records(self, where: str, values: tuple[object, ...]) -> list[RunRecord]:
        def select(connection: sqlite3.Connection) -> list[RunRecord]:
            self.owners.bury_dead(connection)
            rows = connection.execute(f"SELECT {_COLUMNS} FROM runs WHERE {where}", values)
            return [
                RunRecord(run, tenant, task, created, status, reason, cap / NANO, spent / NANO, by)
                for run, tenant, task, created, status, reason, cap, spent, by in rows
            ]

        return await self.database.write(select, durable=False)
