"""A worker host: takes tickets from its queue, and lends each a worker process of its own."""

import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Self

import anyio

from outlay.cluster import warden
from outlay.cluster.address import Nats
from outlay.cluster.channel import Channel
from outlay.cluster.connection import RETRY_SECONDS, Connection, Unreachable
from outlay.cluster.lease import Lease
from outlay.cluster.messages import (
    WANTED,
    Accepted,
    Claim,
    End,
    Offer,
    Packet,
    Ticket,
    Wanted,
    digest,
    faces,
)
from outlay.cluster.relay import Relay, unfit_workspace
from outlay.cluster.work_queue import WorkQueue
from outlay.concurrency import task_group
from outlay.guards.permissions import SHELL
from outlay.model.redaction import Redactor
from outlay.pool import toolset
from outlay.pool.fair_share import Holder
from outlay.pool.link import WorkerUnavailable
from outlay.pool.pool import Pool
from outlay.pool.processes import Processes, ProcessLink
from outlay_protocol.budget import LARGEST_COUNT, require_positive
from outlay_protocol.errors import OutlayError, UsageError
from outlay_protocol.messages import VERSION
from outlay_protocol.pulse import Pulse
from outlay_protocol.text import one_line, printable
from outlay_workers.files.credentials import is_tenants
from outlay_workers.sandbox.bubblewrap import find_bubblewrap
from outlay_workers.tools import AnyTool

_ANYONE = Holder("", "")
_log = logging.getLogger("outlay.host")


class Host(anyio.AsyncContextManagerMixin):
    """It takes work for as long as it is open."""

    def __init__(
        self,
        nats: Nats,
        tools: Iterable[AnyTool],
        folder: Path,
        workers: int,
        *,
        unconfined: bool = False,
    ) -> None:
        require_positive("workers", workers, (int,), LARGEST_COUNT)
        self._nats, self._folder, self._size = nats, folder.expanduser().resolve(), workers
        if not self._folder.is_dir():
            raise UsageError(f"{self._folder} is not a folder: create it, or name another --dir.")
        own = [tool for tool in toolset.by_name(tools).values() if not tool.spec.host]
        self._specs = [toolset.spec_of(tool, must_import=True) for tool in own]
        self._tools = faces(self._specs)
        self._shell_is_safe = unconfined or bool(find_bubblewrap(self._folder))
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self._relays: set[Relay] = set()
        self._changed = Pulse()
        self._broken: str | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._taking = anyio.CancelScope()
        async with AsyncExitStack() as stack:
            self._connection = await stack.enter_async_context(Connection(self._nats))
            self._guard = await stack.enter_async_context(_warden())
            await self._open_pool(stack)
            kind = VERSION, self._tools, str(self._folder), self._shell_is_safe
            self._queue = WorkQueue(self._connection, digest(kind))
            await self._queue.open()
            await self._connection.listen(WANTED, Wanted, self._offer)
            async with task_group() as self._group:
                self._group.start_soon(self._take_work)
                _log.info(
                    "%s takes work from %s in %s", self.name, self._nats.address, self._folder
                )
                yield self
                await self.drain(at_once=True)

    async def drain(self, *, at_once: bool = False) -> None:
        """Take no more, and hand each assignment back when its turn's calls have finished."""
        self._taking.cancel()
        for relay in self._relays:
            relay.leave(at_once=at_once)
        await self._changed.until(lambda: not self._relays)

    async def _open_pool(self, stack: AsyncExitStack) -> None:
        group = await stack.enter_async_context(task_group())
        stack.callback(group.cancel_scope.cancel)
        sources = [spec.source for spec in self._specs if spec.source]
        environment = self._nats.hidden_from(toolset.worker_environment(Redactor()))
        self._pool = Pool(Processes(sources, environment, group), self._size, group)

        async def close() -> None:
            with anyio.CancelScope(shield=True):
                await self._pool.aclose()

        stack.push_async_callback(close)
        self._pool.warm_up()
        await self._pool.until_warm()

    def _offer(self, wanted: Wanted) -> Offer:
        return Offer(self.name, self._queue.name, self._refusal(wanted))

    def _refusal(self, wanted: Wanted) -> str | None:
        if self._taking.cancel_called:
            return "is shutting down."
        if self._broken:
            return f"is out of order. {self._broken}"
        if wanted.version != VERSION:
            return f"speaks version {VERSION}, not {wanted.version}: install the same Outlay."
        for name, face in wanted.tools.items():
            if self._tools.get(name) != face:
                fault = "has another version of" if name in self._tools else "lacks"
                return f"{fault} the tool `{name}`: start it with the same --tools."
        if unfit := unfit_workspace(wanted.workspace, self._folder):
            return unfit
        # A service's tenants approve their own calls, so only the sandbox holds them back.
        for_tenant = is_tenants(Path(wanted.workspace))
        if for_tenant and SHELL in wanted.tools and not self._shell_is_safe:
            return "has no sandbox for tenants' commands: install bubblewrap, or give --unconfined."
        return None

    async def _take_work(self) -> None:
        with self._taking:
            while True:
                # The worker comes first, so that a host that is full or slow leaves the ticket.
                try:
                    worker = await self._pool.acquire(_ANYONE)
                except WorkerUnavailable as error:  # The calls under way must not die of it.
                    if self._broken != str(error):
                        _log.error("%s", error)
                    self._broken = str(error)
                    await anyio.sleep(RETRY_SECONDS)
                    continue
                self._broken = None
                assert isinstance(worker, ProcessLink)
                try:
                    while not await self._claim_for(worker):
                        pass
                except BaseException:
                    self._pool.release(_ANYONE, worker)
                    raise

    async def _claim_for(self, worker: ProcessLink) -> bool:
        try:
            ticket = await self._queue.take()
        except Unreachable:
            await anyio.sleep(RETRY_SECONDS)
            return False
        if not ticket or unfit_workspace(ticket.workspace, self._folder):
            return False
        channel, lease = Channel(self._connection), Lease(ticket.lease, warden.now())
        with ExitStack() as stack:
            subject = stack.enter_context(self._connection.answering(Packet | End, channel.take))
            try:
                claim = Claim(self.name, subject)
                accepted = await self._connection.ask(ticket.claim_at, claim, Accepted, lease.beat)
            except Unreachable:
                return False
            if accepted:
                relay = Relay(worker, channel, accepted.channel, lease, self._folder)
                self._relays.add(relay)
                self._group.start_soon(self._see_through, relay, ticket, stack.pop_all())
        return bool(accepted)

    async def _see_through(self, relay: Relay, ticket: Ticket, answering: ExitStack) -> None:
        workspace = printable(one_line(ticket.workspace, 200))
        _log.info("Took an assignment in %s", workspace)
        try:
            with answering:
                ending = await relay.run(self._guard, lambda w: self._pool.release(_ANYONE, w))
        finally:
            self._relays.remove(relay)
            self._changed.send()
        _log.info("Ended one in %s: %s", workspace, printable(one_line(ending.reason, 400)))


@asynccontextmanager
async def _warden() -> AsyncIterator[Callable[[int, float], None]]:
    """Yields a function that says until when a keeper may live."""
    reader, writer = os.pipe()

    def guard(pid: int, until: float) -> None:
        try:
            os.write(writer, f"{pid} {until}\n".encode())
        except BrokenPipeError as error:
            raise OutlayError("The process that enforces leases has died: start again.") from error

    with open(reader, "rb") as orders:  # noqa: PTH123
        process = await anyio.open_process(
            [sys.executable, "-I", "-S", warden.__file__],
            stdin=orders,
            stdout=subprocess.DEVNULL,
            stderr=None,
            env={},
            start_new_session=True,
        )
    async with process:
        try:
            yield guard
        finally:
            os.close(writer)
