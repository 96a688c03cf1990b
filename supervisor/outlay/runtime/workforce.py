"""Where a supervisor's tools run: in processes, in tasks, or on other machines."""

from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Literal

from outlay.cluster import require_nats
from outlay.cluster.address import Nats
from outlay.concurrency import group_in
from outlay.pool import toolset
from outlay.pool.link import WorkerUnavailable
from outlay.pool.pool import Pool, ProcessSource
from outlay.pool.processes import Processes
from outlay.pool.tasks import Tasks
from outlay.store.journal import Journal
from outlay_protocol.budget import LARGEST_COUNT, require_positive
from outlay_protocol.errors import UsageError
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from outlay.cluster.shared_tenants import SharedTenants

Isolation = Literal["process", "task"]

_MOST_WORKERS = {"process": 32, "task": 2_000}
_MOST_ON_HOSTS = 256


class Workforce:
    def __init__(
        self,
        tools: Iterable[AnyTool],
        isolation: Isolation,
        nats: str | Nats | None,
        size: int | None,
    ) -> None:
        if isolation not in _MOST_WORKERS:
            raise UsageError(f"isolation must be 'process' or 'task', not {isolation!r}.")
        self.nats, self._isolation = Nats(nats) if isinstance(nats, str) else nats, isolation
        if self.nats:
            require_nats()
            if isolation == "task":
                raise UsageError("With nats=, tools run on hosts: leave isolation out.")
        usual = _MOST_ON_HOSTS if self.nats else _MOST_WORKERS[isolation]
        self.size = usual if size is None else size
        require_positive("max_workers", self.size, (int,), LARGEST_COUNT)
        self.tools, must_import = toolset.by_name(tools), isolation == "process" and not self.nats
        self.specs = [toolset.spec_of(t, must_import=must_import) for t in self.tools.values()]

    async def open(
        self, stack: AsyncExitStack, journal: Journal, provider: str
    ) -> tuple[ProcessSource, "SharedTenants | None"]:
        """Returns while the first process is still starting. `stack` closes it all."""
        if self.nats:
            from outlay.cluster.joining import join

            cluster = join(self.nats, self.specs, self.size, journal)
            return await stack.enter_async_context(cluster)
        group = await group_in(stack)
        if self._isolation == "task":
            return Tasks(self.tools, self.size, group), None
        sources = [spec.source for spec in self.specs if spec.source and not spec.host]
        environment = toolset.worker_environment(journal.redactor, provider)
        pool = Pool(Processes(sources, environment, group), self.size, group)
        stack.push_async_callback(pool.aclose)
        pool.warm_up()
        return pool, None

    async def without_hosts(self, stack: AsyncExitStack) -> ProcessSource | None:
        """For a worker whose tools all run in the supervisor, so that it waits for no host."""
        return Tasks({}, self.size, await group_in(stack)) if self.nats else None


async def until_ready(processes: ProcessSource) -> None:
    """So that a tool that can't be loaded is found out before any run starts."""
    try:
        if isinstance(processes, Pool):
            await processes.until_warm()
    except WorkerUnavailable as error:
        raise UsageError(str(error)) from error
