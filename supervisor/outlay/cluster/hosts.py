"""A supervisor's pool when its workers are on hosts: finds one for each assignment."""

from collections.abc import Callable, Iterable

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from outlay.cluster import work_queue
from outlay.cluster.connection import RETRY_SECONDS, Connection, Unreachable
from outlay.cluster.host_link import HostLink
from outlay.cluster.messages import WANTED, Accepted, Claim, Offer, Ticket, Wanted, faces
from outlay.pool.fair_share import FairShare, Holder
from outlay.pool.link import Link, WorkerUnavailable, until_ready
from outlay_protocol.messages import VERSION, ToolSpec
from outlay_protocol.pulse import Pulse
from outlay_protocol.text import one_line

_ROUND_SECONDS = 1.0
_FAREWELL_SECONDS = 1.0


class Hosts:
    def __init__(
        self, connection: Connection, tools: Iterable[ToolSpec], size: int, group: TaskGroup
    ) -> None:
        self.places = FairShare(size)
        self._connection, self._tools, self._group = connection, faces(tools), group
        self._leaving = 0
        self._changed = Pulse()

    async def acquire(self, holder: Holder, workspace: str, waiting: Callable[[], None]) -> Link:
        await self.places.acquire(holder)
        try:
            while True:
                wanted = Wanted(VERSION, workspace, self._tools)
                link = await _Search(self._connection, wanted, self._group).run(waiting)
                try:
                    return await until_ready(link)
                except WorkerUnavailable:
                    if not link.lapsed:
                        raise
        except BaseException:
            self.places.release(holder)
            raise

    def release(self, holder: Holder, link: Link | None) -> None:
        """A host ends the link when it has passed on `Dismiss`, and keeps the worker for reuse."""
        if isinstance(link, HostLink):
            self._leaving += 1
            self._group.start_soon(self._see_off, link)
        self.places.release(holder)

    async def aclose(self) -> None:
        with anyio.move_on_after(_FAREWELL_SECONDS):
            await self._changed.until(lambda: not self._leaving)

    async def _see_off(self, link: HostLink) -> None:
        await link.ended()
        self._leaving -= 1
        self._changed.send()


class _Search:
    """Asks which hosts could do the work, and posts tickets to their queues until one claims it."""

    def __init__(self, connection: Connection, wanted: Wanted, group: TaskGroup) -> None:
        self._connection, self._wanted, self._group = connection, wanted, group
        self._scope = anyio.CancelScope()
        self._link: HostLink | None = None
        self._offered: set[str] = set()
        self._refusals: dict[str, str] = {}
        self._heard = Pulse()
        # Counted, not timed, so that a pause of this process isn't taken for the hosts' silence.
        self._empty_rounds = 0

    async def run(self, waiting: Callable[[], None]) -> HostLink:
        try:
            with self._connection.answering(Offer | Claim, self._hear) as subject, self._scope:
                await self._round(subject)
                waiting()
                while True:
                    await self._round(subject)
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            if self._link:
                await self._link.kill()
            raise
        assert self._link
        return self._link

    def _hear(self, message: Offer | Claim) -> Accepted | None:
        if isinstance(message, Claim) and not self._link:
            self._link = HostLink(self._connection, message, self._group)
            self._scope.cancel()
            return Accepted(self._link.subject)
        if isinstance(message, Offer) and message.refusal:
            self._refusals[message.host] = message.refusal
        elif isinstance(message, Offer):
            self._offered.add(message.queue)
            self._heard.send()
        return None

    async def _round(self, subject: str) -> None:
        """Hosts that fit but are busy are waited for. It gives up only if there are none."""
        settings, problem = self._connection.settings, None
        ticket = Ticket(subject, self._wanted.workspace, settings.lease)
        posted: set[str] = set()
        with anyio.move_on_after(_ROUND_SECONDS):
            while True:
                try:
                    await self._connection.broadcast(WANTED, self._wanted, subject)
                    while True:
                        await self._heard.until(lambda: self._offered - posted)
                        queue = (self._offered - posted).pop()
                        await work_queue.post(self._connection, queue, ticket)
                        posted.add(queue)
                except Unreachable as error:
                    problem = f"NATS doesn't answer ({error})."
                    await anyio.sleep(RETRY_SECONDS)
        self._offered.clear()
        self._empty_rounds = 0 if posted else self._empty_rounds + 1
        if self._empty_rounds * _ROUND_SECONDS >= settings.patience:
            raise WorkerUnavailable(
                f"No host at {settings.address} took the work in {settings.patience:g} s."
                f" {problem or self._why_not()}"
            )

    def _why_not(self) -> str:
        if not self._refusals:
            return "None is listening: start one with `outlay worker --nats URL`."
        reasons = (f"{host} {refusal}" for host, refusal in sorted(self._refusals.items()))
        return one_line(" ".join(reasons), 600)
