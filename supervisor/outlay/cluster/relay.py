"""A host's end of one assignment: passes messages between a supervisor and a local worker."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import anyio

from outlay.cluster.channel import Channel
from outlay.cluster.lease import Lease
from outlay.cluster.messages import End
from outlay.cluster.warden import now
from outlay.concurrency import task_group
from outlay.pool.processes import ProcessLink
from outlay_protocol.errors import Disconnected, ProtocolError
from outlay_protocol.mailbox import StreamMailbox, WorkerEnd
from outlay_protocol.messages import (
    Assign,
    Dismiss,
    FromWorker,
    Prepare,
    Ready,
    ToWorker,
    answers_to,
)

_LAPSED = End("its lease lapsed", lapsed=True)
_LEFT = End("its host shut down", lapsed=True)


def unfit_workspace(workspace: str, folder: Path) -> str | None:
    try:
        real = Path(workspace).resolve()
        if not (Path(workspace).is_absolute() and real.is_relative_to(folder)):
            return f"works only inside {folder}, not in {workspace}: see its --dir."
        if real.is_dir():
            return None
    except (OSError, ValueError, RuntimeError):
        pass
    return f"has no folder {workspace}: share the workspace with it, at the same path."


class Relay:
    def __init__(
        self, worker: ProcessLink, channel: Channel, peer: str, lease: Lease, folder: Path
    ) -> None:
        self._worker, self._channel, self._peer = worker, channel, peer
        self._lease, self._folder = lease, folder
        self._supervisor: WorkerEnd = StreamMailbox(channel, ToWorker)
        self._relaying = anyio.CancelScope()
        self._ending: End | None = None
        self._owed = 1
        """The answers that the supervisor has yet to be sent."""
        self._between_calls = False
        self._leaving = self._reusable = False

    def leave(self, *, at_once: bool = False) -> None:
        """End between two calls, where none is cut short."""
        self._leaving = True
        if at_once or (self._between_calls and not self._owed):
            self._end(_LEFT)

    async def run(
        self, guard: Callable[[int, float], None], done: Callable[[ProcessLink | None], None]
    ) -> End:
        """`done` gets the worker, if it is fit for another assignment."""
        channel, lease = self._channel, self._lease
        lease.on_renewal = lambda: guard(self._worker.pid, lease.until)
        lease.on_renewal()
        async with task_group() as beating:
            beating.start_soon(self._beat)
            try:
                await self._relay()
            finally:
                lease.on_renewal = lambda: None
                guard(self._worker.pid, math.inf)
                # Once the lease has lapsed, the warden may have been there first.
                kept = self._reusable and lease.held
                said = "it was dismissed" if kept else await self._worker.kill()
                done(self._worker if kept else None)
            ending = self._ending if self._ending and self._ending.reason else End(said)
            with anyio.move_on_after(lease.seconds):
                # What a worker said before it died still counts.
                await channel.changed.until(
                    lambda: not channel.unsent or channel.ending or not lease.held
                )
                beating.cancel_scope.cancel()
        with anyio.move_on_after(
            lease.beat if self._leaving else max(lease.beat, lease.until - now())
        ):
            await channel.tell(self._peer, ending, lease.beat)
        return ending

    def _end(self, ending: End) -> None:
        self._ending = self._ending or (ending if self._lease.held else _LAPSED)
        self._relaying.cancel()

    async def _relay(self) -> None:
        async def until_lapsed() -> None:
            await self._lease.lapse()
            self._end(_LAPSED)

        async def until_ended() -> None:
            await self._channel.changed.until(lambda: self._channel.ending)
            self._end(self._channel.ending or End())

        with self._relaying:
            async with task_group() as group:
                for job in (until_lapsed, until_ended, self._pass_orders, self._pass_reports):
                    group.start_soon(job)

    async def _pass_orders(self) -> None:
        try:
            while True:
                order = await self._supervisor.receive()
                # The fence: an order may have lain in a buffer while this process was stopped.
                if self._channel.ending or not self._lease.held:
                    return None
                if isinstance(order, Assign) and (
                    fault := unfit_workspace(order.workspace, self._folder)
                ):
                    return self._end(End(f"the host {fault}"))
                self._owed += answers_to(order)
                self._between_calls = not isinstance(order, Prepare)
                await self._worker.mailbox.send(order)
                if isinstance(order, Dismiss):
                    self._reusable = not self._owed
                    return self._end(End())
                if self._leaving:
                    self.leave()
        except Disconnected:
            return None  # Whichever side it was, another task ends the relay and knows why.
        except ProtocolError as error:
            return self._end(End(f"the supervisor sent {error}"))

    async def _pass_reports(self) -> None:
        report: FromWorker = Ready()
        try:
            while True:
                with contextlib.suppress(Disconnected):
                    await self._supervisor.send(report)
                self._owed -= 1
                if self._leaving:
                    self.leave()
                report = await self._worker.mailbox.receive()
        except Disconnected:
            self._end(End())
        except ProtocolError as error:
            self._end(End(f"it sent {error}"))

    async def _beat(self) -> None:
        """From the host's own process, so a tool that holds the GIL doesn't stop it."""
        channel, answered = self._channel, True
        while self._lease.held and not channel.ending:
            with anyio.move_on_after(self._lease.beat if answered else 0):
                await channel.changed.until(lambda: channel.unsent)
            sent = now()
            if answered := await channel.push(self._peer, self._lease.beat):
                self._lease.renew(sent)
        channel.changed.send()
