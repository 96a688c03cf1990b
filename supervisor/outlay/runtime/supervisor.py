"""The public face of Outlay: one long-lived object that starts, resumes and shares out runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import anyio
import anyio.from_thread
import sniffio
from anyio.abc import TaskStatus

from outlay.cluster.address import Nats
from outlay.concurrency import task_group
from outlay.engine.books.flusher import Flusher
from outlay.engine.outside.conversations import Conversations
from outlay.engine.run import preflight
from outlay.engine.run.assembly import Services
from outlay.pool import toolset
from outlay.runtime import account, control, opening
from outlay.runtime.account import Account
from outlay.runtime.batch import Batch
from outlay.runtime.dispatcher import Dispatcher
from outlay.runtime.intake import Intake, NewAccount, NewRun
from outlay.runtime.progress import progress_bar
from outlay.runtime.recall import Recall
from outlay.runtime.run import Run
from outlay.runtime.workforce import Isolation, Workforce
from outlay.spec.approvals import ApprovalRequest, Approver, Decision, PlanReviewer
from outlay.spec.settings import DEFAULT_TENANT, Options, RunOptions, Settings
from outlay.store.journal import Journal
from outlay.store.tenants import Tenants
from outlay_protocol.budget import LARGEST_COUNT, Budget, Limits, require_positive
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_protocol.result import Output, Result
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from outlay.cluster.shared_tenants import SharedTenants
    from outlay.notifications.notifier import Notifier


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
        isolation: Isolation = "process",
        nats: str | Nats | None = None,
        journal: Journal | str | Path | None = None,
        approver: Approver | None = None,
        plan_reviewer: PlanReviewer | None = None,
        notify: str | None = None,
        name: str | None = None,
        max_workers: int | None = None,
        max_runs: int | None = None,
        max_queued: int = 1_000,
        drain: float = 30.0,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
        **options: Unpack[Options],
    ) -> None:
        opening.check_notify(notify)
        workforce = Workforce(tools, isolation, nats, max_workers)
        runs_at_once = workforce.size if max_runs is None else max_runs
        require_positive("max_runs", runs_at_once, (int,), LARGEST_COUNT)
        mcp_file = str(Path(mcp).resolve()) if isinstance(mcp, str | Path) else None
        cluster = workforce.nats.to_save() if workforce.nats else None
        self._settings = settings = Settings(mcp_file=mcp_file, nats=cluster).updated(options)
        self._notifier: Notifier | None = None

        async def assemble(stack: AsyncExitStack) -> Dispatcher:
            """Open every part, leaving it to `stack` to close them."""
            store = await opening.journal(stack, journal)
            telemetry = opening.telemetry(stack, tracer_provider, meter_provider)
            self._notifier = notifier = await opening.notifier(stack, notify, store)
            served = await opening.mcp_tools(stack, mcp, settings.dir)
            named = toolset.by_name([*workforce.tools.values(), *served])
            gateway, processes, shared = await opening.model_and_processes(
                stack, client, workforce, store, settings
            )
            services = Services(
                gateway=gateway,
                processes=processes,
                without_hosts=await workforce.without_hosts(stack),
                host_tools={name: tool for name, tool in named.items() if tool.spec.host},
                context_types={
                    name: kind
                    for name, tool in named.items()
                    if (kind := tool.parameters.context_type) not in (None, Any)
                },
                proxy=await opening.proxy(stack, gateway, store),
                conversations=Conversations(Recall(store).proxied_calls),
                mail=store.mail,
                snapshots=store.snapshots,
                approver=approver,
                plan_reviewer=plan_reviewer,
                shared_caps=shared,
            )
            specs = [*workforce.specs, *(tool.spec for tool in served)]
            parts = services, store, shared, telemetry, specs, settings, options, name
            intake = Intake(*parts, flusher=Flusher(notifier.hear if notifier else None))
            return Dispatcher(intake, store, name, runs_at_once, max_queued)

        self._assemble = assemble
        self.drain = drain
        self._dispatcher: Dispatcher | None = None

    async def run(
        self,
        task: str,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        **options: Unpack[RunOptions[Output]],
    ) -> Result[Output]:
        """Run a task to its end. Cancelling the caller cancels the run."""
        return await (await self.start(task, budget, tenant=tenant, **options)).see_through()

    def run_sync(
        self,
        task: str,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        **options: Unpack[RunOptions[Output]],
    ) -> Result[Output]:
        """For scripts and notebooks: open the supervisor, run one task, and close it."""

        if self._dispatcher:
            raise UsageError("The supervisor is open already: use `await supervisor.run(...)`.")

        async def once() -> Result[Output]:
            async with self:
                return await self.run(task, budget, tenant=tenant, **options)

        if not _in_a_running_loop():
            return anyio.run(once)
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(once)

    async def start(
        self,
        task: str,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        idempotency_key: str | None = None,
        **options: Unpack[RunOptions[Output]],
    ) -> Run[Output]:
        """Return once the run is on record. Raises `Busy` if there is no room for it, and
        `Conflict` if the tenant has used the key before.
        """
        asked = NewRun(task, budget or Budget(), tenant, idempotency_key, options)
        return await self.dispatcher.start(asked)

    async def map(
        self,
        tasks: Iterable[str],
        budget: Budget | None = None,
        *,
        key: str | None = None,
        tenant: str = DEFAULT_TENANT,
        progress: bool = True,
        **options: Unpack[Options[Output]],
    ) -> list[Result[Output]]:
        """Run many small tasks under one budget, and return their results in order.

        A later call with the same `key` carries on, and its `budget` is the new total.
        """
        batch = Batch(self.dispatcher, tasks, budget or Budget(), key, tenant, options)
        with progress_bar(batch, shown=progress):
            rows = batch.carry_out()
            return await (self._notifier.summing_up(tenant, rows) if self._notifier else rows)

    def account(
        self,
        budget: Budget | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        name: str = "An account",
        **options: Unpack[Options],
    ) -> AbstractAsyncContextManager[Account]:
        """A budget for agents of your own. It is a run, called `name`, until the block ends."""
        return account.opened(
            self.dispatcher, NewAccount(name, budget or Budget(), tenant, options)
        )

    async def resume(
        self,
        run_id: str,
        budget: Budget | Mapping[str, float] | None = None,
        **options: Unpack[Options[Output]],
    ) -> Result[Output]:
        """Carry a run on to its end, with its saved settings. `budget` gives new totals."""
        return await (await self.reopen(run_id, budget, **options)).see_through()

    async def reopen(
        self,
        run_id: str,
        budget: Budget | Mapping[str, float] | None = None,
        **options: Unpack[Options[Output]],
    ) -> Run[Output]:
        """As `resume`, but return the run's handle at once, as `start` does."""
        return await self.dispatcher.reopen(run_id, budget, options)

    def running(self, run_id: str) -> Run | None:
        """The run's handle, if this supervisor is running it or has it queued."""
        return self.dispatcher.runs.get(run_id)

    async def cancel(self, run_id: str, worker: str | None = None) -> None:
        journal, notifier = self.journal, self._notifier
        async with notifier.watching_idle(run_id) if notifier else contextlib.nullcontext():
            await control.cancel(journal, run_id, worker)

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
        self.dispatcher.intake.check(budget)

    def limits(self, budget: Budget) -> Limits:
        """The budget with its unstated parts filled in, from the price of the models."""
        return preflight.limits(budget, self.settings, self.dispatcher.intake.services)

    @property
    def settings(self) -> Settings:
        """Those of a run that is given no options of its own."""
        return self._settings

    @property
    def journal(self) -> Journal:
        return self.dispatcher.journal

    @property
    def tenants(self) -> Tenants:
        return self.journal.tenants

    @property
    def shared_tenants(self) -> "SharedTenants | None":
        """The caps that are kept in NATS, if it is used."""
        return self.dispatcher.intake.shared_tenants

    @property
    def tools(self) -> list[ToolSpec]:
        return self.dispatcher.intake.tools

    @property
    def dispatcher(self) -> Dispatcher:
        """For Outlay's own command and service. It is not a stable interface."""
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
                await dispatcher.drain(self.drain)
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


def _in_a_running_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    with contextlib.suppress(sniffio.AsyncLibraryNotFoundError):
        return bool(sniffio.current_async_library())
    return False
