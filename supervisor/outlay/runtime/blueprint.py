"""What a supervisor is made of, and the order in which its parts are opened."""

import asyncio
import contextlib
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import anyio.to_thread
from anyio.lowlevel import current_token
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from outlay.cluster.address import Nats
from outlay.concurrency import task_group
from outlay.engine.worker.session import Services
from outlay.pool import toolset
from outlay.pool.link import Transport, WorkerUnavailable
from outlay.pool.pool import Pool, Workers
from outlay.pool.processes import Processes
from outlay.pool.tasks import Tasks
from outlay.runtime.dispatcher import Dispatcher
from outlay.spec.approvals import Approver, PlanReviewer
from outlay.spec.settings import Options, Settings
from outlay.store.journal import Journal
from outlay.telemetry.providers import Telemetry
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from outlay.cluster.shared_tenants import SharedTenants
    from outlay.model.gateway import Gateway


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    tools: Mapping[str, AnyTool]
    specs: list[ToolSpec]
    mcp: Mapping[str, Any] | str | Path | None
    client: Any
    isolation: Literal["process", "task"]
    nats: Nats | None
    journal: Journal | str | Path | None
    approver: Approver | None
    plan_reviewer: PlanReviewer | None
    name: str | None
    max_workers: int
    max_runs: int
    max_queued: int
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None
    settings: Settings
    options: Options

    async def assemble(self, stack: AsyncExitStack) -> Dispatcher:
        """Open every part, leaving it to `stack` to close them."""
        journal = self.journal
        if not isinstance(journal, Journal):
            journal = await stack.enter_async_context(Journal(journal))
        telemetry = Telemetry(self.tracer_provider, self.meter_provider)
        stack.push_async_callback(telemetry.aclose)
        served = await self._mcp_tools(stack)
        tools = toolset.by_name([*self.tools.values(), *served])

        on_asyncio = isinstance(current_token().native_token, asyncio.AbstractEventLoop)
        gateway = None if self.client is None else self._gateway(on_asyncio)
        pool, shared = await self._workers(stack, gateway, journal)
        if not gateway:
            # Importing the SDK takes seconds, which the first worker spends on starting.
            gateway = await anyio.to_thread.run_sync(self._gateway, on_asyncio)
            stack.push_async_callback(gateway.aclose)
        try:
            if isinstance(pool, Pool):
                await pool.until_warm()
        except WorkerUnavailable as error:
            raise UsageError(str(error)) from error

        hosted = {name: tool for name, tool in tools.items() if tool.spec.host}
        return Dispatcher(
            Services(gateway, pool, journal, hosted, self.approver, self.plan_reviewer, shared),
            telemetry,
            tools=[*self.specs, *(tool.spec for tool in served)],
            settings=self.settings,
            options=self.options,
            name=self.name,
            max_runs=self.max_runs,
            max_queued=self.max_queued,
        )

    async def _mcp_tools(self, stack: AsyncExitStack) -> list[AnyTool]:
        if self.mcp is None:
            return []
        from outlay.mcp import connect

        return await stack.enter_async_context(connect(self.mcp))

    def _gateway(self, on_asyncio: bool) -> "Gateway":
        from outlay.model.gateway import Gateway

        gateway, model = Gateway(self.client, on_asyncio=on_asyncio), self.settings.model
        # Loads the price table now, so that no run's clock pays for it.
        with contextlib.suppress(UsageError):
            gateway.tariff(model, self.settings.price_of(model))
        return gateway

    async def _workers(
        self, stack: AsyncExitStack, gateway: "Gateway | None", journal: Journal
    ) -> tuple[Workers, "SharedTenants | None"]:
        if self.nats:
            from outlay.cluster.joining import join

            cluster = join(self.nats, self.specs, self.max_workers, journal.tenants)
            return await stack.enter_async_context(cluster)
        group = await stack.enter_async_context(task_group())
        stack.callback(group.cancel_scope.cancel)
        transport: Transport
        if self.isolation == "task":
            transport = Tasks(self.tools, group)
        else:
            sources = [spec.source for spec in self.specs if spec.source and not spec.host]
            transport = Processes(sources, toolset.worker_environment(gateway), group)
        pool = Pool(transport, self.max_workers, group)
        stack.push_async_callback(pool.aclose)
        pool.warm_up()
        return pool, None
