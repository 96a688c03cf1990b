"""Opens the parts that a supervisor is made of. The `stack` that each is given closes it."""

import contextlib
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio.to_thread
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from outlay.concurrency import group_in
from outlay.pool.pool import ProcessSource
from outlay.proxy.loopback import Loopback
from outlay.runtime.workforce import Workforce, until_ready
from outlay.spec.settings import Settings
from outlay.store.journal import Journal
from outlay.telemetry.providers import Telemetry
from outlay_protocol.errors import UsageError
from outlay_protocol.sockets import on_asyncio
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from outlay.cluster.shared_tenants import SharedTenants
    from outlay.model.gateway import Gateway
    from outlay.notifications.notifier import Notifier


async def journal(stack: AsyncExitStack, given: Journal | str | Path | None) -> Journal:
    return given if isinstance(given, Journal) else await stack.enter_async_context(Journal(given))


def telemetry(
    stack: AsyncExitStack, traces: TracerProvider | None, metrics: MeterProvider | None
) -> Telemetry:
    opened = Telemetry(traces, metrics)
    stack.push_async_callback(opened.aclose)
    return opened


def check_notify(url: str | None) -> None:
    if url is not None:
        from outlay.notifications.webhook import checked_url

        checked_url(url)


async def notifier(stack: AsyncExitStack, url: str | None, journal: Journal) -> "Notifier | None":
    """Before any process starts: a variable that holds what the redactor knows is withheld."""
    if url is None:
        return None
    from outlay.notifications.notifier import Notifier
    from outlay.notifications.signing import Signer
    from outlay.notifications.webhook import Webhook, checked_url

    signer = await anyio.to_thread.run_sync(Signer)
    journal.redactor.learn([signer.encoded_key])
    journal.redactor.learn([url.strip()], in_pieces=False)
    webhook = await anyio.to_thread.run_sync(Webhook, checked_url(url), signer)
    stack.push_async_callback(webhook.aclose)
    return await stack.enter_async_context(Notifier(webhook, journal))


async def proxy(stack: AsyncExitStack, gateway: "Gateway", journal: Journal) -> Loopback:
    return Loopback(gateway, journal.redactor, await group_in(stack))


async def mcp_tools(
    stack: AsyncExitStack, servers: Mapping[str, Any] | str | Path | None, workspace: str
) -> list[AnyTool]:
    if servers is None:
        return []
    from outlay.mcp import connect

    return await stack.enter_async_context(connect(servers, dir=workspace))


async def model_and_processes(
    stack: AsyncExitStack, client: Any, workforce: Workforce, journal: Journal, settings: Settings
) -> tuple["Gateway", ProcessSource, "SharedTenants | None"]:
    """Together, so that the first process starts while the prices, and any SDK, are loaded."""
    is_asyncio = on_asyncio()

    def connect() -> "Gateway":
        from outlay.model.gateway import Gateway

        gateway = Gateway(client, journal.redactor, on_asyncio=is_asyncio)
        # Loads the price table now, so that no run's clock pays for it.
        with contextlib.suppress(UsageError):
            gateway.tariffs(settings.price_of)(settings.model)
        return gateway

    # A client that was given has credentials of its own, which the processes must not inherit.
    gateway = None if client is None else connect()
    provider = gateway.provider if gateway else "anthropic"
    processes, shared = await workforce.open(stack, journal, provider)
    if not gateway:
        gateway = await anyio.to_thread.run_sync(connect)
        stack.push_async_callback(gateway.aclose)
    await until_ready(processes)
    return gateway, processes, shared
