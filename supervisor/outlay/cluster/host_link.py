"""A supervisor's end of one assignment on a host."""

from contextlib import ExitStack

import anyio
from anyio.abc import TaskGroup

from outlay.cluster.channel import Channel
from outlay.cluster.connection import Connection
from outlay.cluster.lease import Lease
from outlay.cluster.messages import Ack, Claim, End, Packet
from outlay.cluster.warden import now
from outlay.concurrency import task_group
from outlay_protocol.mailbox import StreamMailbox, SupervisorEnd
from outlay_protocol.messages import FromWorker
from outlay_protocol.text import one_line


class HostLink:
    def __init__(self, connection: Connection, claim: Claim, group: TaskGroup) -> None:
        self.host, self._peer = one_line(claim.host, 100), claim.channel
        self._lease = Lease.granted(connection.settings.lease)
        self._channel = Channel(connection)
        self.mailbox: SupervisorEnd = StreamMailbox(self._channel, FromWorker)
        self._killing = False
        self._stack = ExitStack()
        self.subject = self._stack.enter_context(connection.answering(Packet | End, self._take))
        group.start_soon(self._live)

    @property
    def lapsed(self) -> bool:
        return bool(self._channel.ending and self._channel.ending.lapsed)

    async def kill(self) -> str:
        """If the host can't be told, this lasts until the lease has done it."""
        self._killing = True
        self._channel.changed.send()
        with anyio.CancelScope(shield=True):
            await self.ended()
        assert self._channel.ending
        return f"on {self.host}, {one_line(self._channel.ending.reason, 400)}"

    async def ended(self) -> None:
        await self._channel.changed.until(lambda: self._channel.ending)

    def _take(self, message: Packet | End) -> Ack | None:
        if isinstance(message, Packet) and (self._killing or not self._lease.held):
            return None
        if isinstance(message, End) and self._killing:
            message = End(message.reason)  # Its lease was withdrawn, which is not the host's fault.
        self._lease.renew(now())
        return self._channel.take(message)

    async def _live(self) -> None:
        async def until_lapsed() -> None:
            await self._lease.lapse()
            group.cancel_scope.cancel()

        try:
            async with task_group() as group:
                group.start_soon(until_lapsed)
                group.start_soon(self._send)
                await self._channel.changed.until(lambda: self._channel.ending)
                group.cancel_scope.cancel()
        finally:
            self._stack.close()
            silence = f"its host was out of touch for {self._lease.seconds:g} s"
            self._channel.end(End(silence, lapsed=True))

    async def _send(self) -> None:
        channel = self._channel
        while True:
            await channel.changed.until(lambda: channel.unsent or self._killing)
            if self._killing:
                break
            await channel.push(self._peer, self._lease.beat)
        # A host that has forgotten the channel has stopped its worker first.
        if await channel.tell(self._peer, End(), self._lease.beat) is None:
            channel.end(End("its lease lapsed", lapsed=True))
