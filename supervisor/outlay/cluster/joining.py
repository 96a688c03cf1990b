"""What a supervisor uses in place of its own workers, and beside its own caps."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from outlay.cluster.address import Nats
from outlay.cluster.connection import Connection
from outlay.cluster.hosts import Hosts
from outlay.cluster.shared_tenants import SharedTenants
from outlay.concurrency import task_group
from outlay.store.journal import Journal
from outlay_protocol.messages import ToolSpec


@asynccontextmanager
async def join(
    nats: Nats, tools: Iterable[ToolSpec], size: int, journal: Journal
) -> AsyncIterator[tuple[Hosts, SharedTenants]]:
    async with (
        Connection(nats) as connection,
        SharedTenants(connection, journal) as tenants,
        task_group() as links,
    ):
        hosts = Hosts(connection, tools, size, links)
        yield hosts, tenants
        await hosts.aclose()
        links.cancel_scope.cancel()
