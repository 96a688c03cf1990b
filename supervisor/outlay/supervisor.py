"""The public face of Outlay: one long-lived object that starts, resumes and shares out runs."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup, TaskStatus
from anyio.lowlevel import current_token

from outlay import control, toolset
from outlay.approvals import ApprovalRequest, Approver, Decision, PlanReviewer
from outlay.cluster import require_nats
from outlay.cluster.address import Nats
from outlay.concurrency import task_group
from outlay.dispatcher import Dispatcher
from outlay.engine.session import Services
from outlay.run import Run
from outlay.settings import DEFAULT_TENANT, Options, Settings
from outlay.store.journal import Journal
from outlay.store.tenants import Tenants
from outlay.telemetry.providers import Telemetry
from outlay.transports.link import Transport, WorkerUnavailable
from outlay.transports.pool import Pool, Workers
from outlay.transports.processes import Processes
from outlay.transports.tasks import Tasks
from outlay_protocol.budget import LARGEST_COUNT, Budget, require_positive
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_protocol.result import Result
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from outlay.cluster.shared_tenants import SharedTenants
    from outlay.model.gateway import Gateway

_MOST_WORKERS = {"process": 32, "task": 2_000}
_MOST_ON_HOSTS = 256


class Supervisor(anyio.AsyncContextManagerMixin):
    """Use it with `async with`, for as long as the application lives. `options` are the defaults
    of its runs. See docs/embedding.md for each argument.
    """

    def __init__(
        self,
        *,
        tools: Iterable[AnyTool] = (),
        mcp: Mapping[str, Any] | str | Path | None = None,
        client: Any = None,
        isolation: Literal["process", "task"] = "process",
        nats: str | Nats | None = None,
        journal: Journal | str | Path | None = None,
        approver: Approver | None = None,
        plan_reviewer: PlanReviewer | None = None,
        name: str | None = None,
        max_workers: int | None = None,
        max_runs: int | None = None,
        max_queued: int = 1_000,
        drain: float = 30.0,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
        **options: Unpack[Options],
    ) -> None:
        if isolation not in _MOST_WORKERS:
            raise UsageError(f"isolation must be 'process' or 'task', not {isolation!r}.")
        self._nats = Nats(nats) if isinstance(nats, str) else nats
        if self._nats:
            require_nats()
            if isolation == "task":
                raise UsageError("With nats=, tools run on hosts: leave isolation out.")
            max_workers = _MOST_ON_HOSTS if max_workers is None else max_workers
        self._tools = toolset.by_name(tools)
        self._specs = [
            toolset.spec_of(tool, must_import=isolation == "process" and not nats)
            for tool in self._tools.values()
        ]
        mcp_file = str(Path(mcp).resolve()) if isinstance(mcp, str | Path) else None
        settings = Settings(mcp_file=mcp_file, nats=self._nats.to_save() if self._nats else None)
        self._settings, self._options = settings.updated(options), options
        self._max_workers = _MOST_WORKERS[isolation] if max_workers is None else max_workers
        self._max_runs = self._max_workers if max_runs is None else max_runs
        require_positive("max_workers", self._max_workers, (int,), LARGEST_COUNT)
        require_positive("max_runs", self._max_runs, (int,), LARGEST_COUNT)
        self._mcp, self._client, self._isolation, self._journal = mcp, client, isolation, journal
        self._approver, self._plan_reviewer = approver, plan_reviewer
        self._name, self._max_queued, self._drain = name, max_queued, drain
        self._providers = tracer_provider, meter_provider
        self._dispatcher: Dispatcher | None = None

    async def run(
        self,
        task: str,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        **options: Unpack[Options],
    ) -> Result:
        """Run a task to its end. Cancelling the caller cancels the run."""
        return await _see_through(await self.start(task, budget, tenant=tenant, **options))

    def run_sync(
        self,
        task: str,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        **options: Unpack[Options],
    ) -> Result:
        """For scripts: open the supervisor, run one task, and close it."""

        async def once() -> Result:
            async with self:
                return await self.run(task, budget, tenant=tenant, **options)

        return anyio.run(once)

    async def start(
        self,
        task: str,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> Run:
        """Return once the run is on record. Raises `Busy` if there is no room for it, and
        `Conflict` if the tenant has used the key before.
        """
        return await self._open.start(task, budget or Budget(), tenant, idempotency_key, options)

    async def resume(
        self,
        run_id: str,
        budget: Budget | Mapping[str, float] | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Carry a run on to its end, with its saved settings. `budget` gives new totals."""
        return await _see_through(await self.reopen(run_id, budget, **options))

    async def reopen(
        self,
        run_id: str,
        budget: Budget | Mapping[str, float] | None = None,
        **options: Unpack[Options],
    ) -> Run:
        """As `resume`, but return the run's handle at once, as `start` does."""
        return await self._open.reopen(run_id, budget, options)

    def running(self, run_id: str) -> Run | None:
        """The run's handle, if this supervisor is running it or has it queued."""
        return self._open.runs.get(run_id)

    async def cancel(self, run_id: str, worker: str | None = None) -> None:
        await control.cancel(self.journal, run_id, worker)

    async def steer(
        self, run_id: str, text: str, *, worker: str | None = None, interrupt: bool = False
    ) -> None:
        await control.steer(self.journal, run_id, text, worker=worker, interrupt=interrupt)

    async def approvals(self, *, tenant: str | None = None) -> list[ApprovalRequest]:
        return await self.journal.mail.approvals(tenant=tenant)

    async def decide(self, approval: str, decision: Decision, *, tenant: str | None = None) -> str:
        """Answer a request, and return its run's id. Only the first answer counts."""
        return await self.journal.mail.decide(approval, decision, tenant=tenant)

    def check(self, budget: Budget) -> None:
        """Raise `UsageError` if no run could start with these settings, within `budget`."""
        self._open.check("", budget, {})

    @property
    def settings(self) -> Settings:
        """Those of a run that is given no options of its own."""
        return self._settings

    @property
    def journal(self) -> Journal:
        return self._open.services.journal

    @property
    def tenants(self) -> Tenants:
        return self.journal.tenants

    @property
    def shared_tenants(self) -> "SharedTenants | None":
        """The caps that are kept in NATS, if it is used."""
        return self._open.services.shared_tenants

    @property
    def tools(self) -> list[ToolSpec]:
        return self._open.tools

    @property
    def _open(self) -> Dispatcher:
        if not self._dispatcher:
            raise UsageError("The supervisor isn't open: use it in `async with`, or call run_sync.")
        return self._dispatcher

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        closing = anyio.Event()
        async with task_group() as group:
            self._dispatcher = dispatcher = await group.start(self._live, closing)
            try:
                yield self
                await dispatcher.drain(self._drain)
            finally:
                closing.set()

    async def _live(self, closing: anyio.Event, task_status: TaskStatus[Dispatcher]) -> None:
        # Shielded, so that however the application ends, runs are parked and workers killed.
        with anyio.CancelScope(shield=True):
            async with AsyncExitStack() as stack:
                dispatcher = await self._assemble(stack)
                stack.callback(setattr, self, "_dispatcher", None)
                async with dispatcher:
                    task_status.started(dispatcher)
                    await closing.wait()

    async def _assemble(self, stack: AsyncExitStack) -> Dispatcher:
        journal = self._journal
        if not isinstance(journal, Journal):
            journal = await stack.enter_async_context(Journal(journal))
        telemetry = Telemetry(*self._providers)
        stack.push_async_callback(telemetry.aclose)
        on_asyncio = isinstance(current_token().native_token, asyncio.AbstractEventLoop)
        connect_to_model = functools.partial(_gateway, self._client, self._settings, on_asyncio)
        gateway = None if self._client is None else connect_to_model()
        tools, specs = dict(self._tools), list(self._specs)
        if self._mcp is not None:
            from outlay.mcp import connect

            served = await stack.enter_async_context(connect(self._mcp))
            tools = toolset.by_name([*tools.values(), *served])
            specs += [tool.spec for tool in served]

        pool, shared = await self._workers(stack, gateway, journal)
        if not gateway:
            # Importing the SDK takes seconds, which the first worker spends on starting.
            gateway = await anyio.to_thread.run_sync(connect_to_model)
            stack.push_async_callback(gateway.aclose)
        try:
            if isinstance(pool, Pool):
                await pool.until_warm()
        except WorkerUnavailable as error:
            raise UsageError(str(error)) from error

        hosted = {name: tool for name, tool in tools.items() if tool.spec.host}
        return Dispatcher(
            Services(gateway, pool, journal, hosted, self._approver, self._plan_reviewer, shared),
            telemetry,
            tools=specs,
            settings=self._settings,
            options=self._options,
            name=self._name,
            max_runs=self._max_runs,
            max_queued=self._max_queued,
        )

    async def _workers(
        self, stack: AsyncExitStack, gateway: "Gateway | None", journal: Journal
    ) -> tuple[Workers, "SharedTenants | None"]:
        if self._nats:
            from outlay.cluster.joining import join

            cluster = join(self._nats, self._specs, self._max_workers, journal.tenants)
            return await stack.enter_async_context(cluster)
        workers = await stack.enter_async_context(task_group())
        stack.callback(workers.cancel_scope.cancel)
        pool = Pool(self._transport(workers, gateway), self._max_workers, workers)
        stack.push_async_callback(pool.aclose)
        pool.warm_up()
        return pool, None

    def _transport(self, group: TaskGroup, gateway: "Gateway | None") -> Transport:
        if self._isolation == "task":
            return Tasks(self._tools, group)
        sources = [spec.source for spec in self._specs if spec.source and not spec.host]
        return Processes(sources, toolset.worker_environment(gateway), group)


def _gateway(client: Any, settings: Settings, on_asyncio: bool) -> "Gateway":
    from outlay.model.gateway import Gateway

    gateway = Gateway(client, on_asyncio=on_asyncio)
    # Loads the price table now, so that no run's clock pays for it.
    with contextlib.suppress(UsageError):
        gateway.tariff(settings.model, settings.price_of(settings.model))
    return gateway


async def _see_through(run: Run) -> Result:
    try:
        return await run.result()
    except anyio.get_cancelled_exc_class():
        run.cancel()
        with anyio.CancelScope(shield=True):
            await run.result()
        raise
