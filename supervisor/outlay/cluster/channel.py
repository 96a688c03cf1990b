"""A stream of bytes between two processes, in order and once, over NATS, which may lose any.

One packet is in flight each way, and is sent again until it is acknowledged. Nothing is stored
in the server, so a channel outlives its restart.
"""

import anyio
from anyio.abc import ByteStream

from outlay.cluster.connection import RETRY_SECONDS, Connection, Unreachable
from outlay.cluster.messages import Ack, End, Packet
from outlay_protocol.pulse import Pulse

_LARGEST_PACKET = 2**18
_PACKET_OVERHEAD = 64
_BUFFER = 2**20


class Channel(ByteStream):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._inbox, self._outbox = bytearray(), bytearray()
        self._received = self._acknowledged = 0
        self.ending: End | None = None
        """Once set, nothing more comes or goes."""
        self.changed = Pulse()

    @property
    def unsent(self) -> bool:
        return bool(self._outbox)

    async def send(self, item: bytes) -> None:
        await self.changed.until(lambda: self.ending or len(self._outbox) < _BUFFER)
        if self.ending:
            raise anyio.BrokenResourceError
        self._outbox += item
        self.changed.send()

    async def receive(self, max_bytes: int = _BUFFER) -> bytes:
        await self.changed.until(lambda: self._inbox or self.ending)
        if not self._inbox:
            raise anyio.EndOfStream
        data = bytes(self._inbox[:max_bytes])
        del self._inbox[:max_bytes]
        return data

    async def send_eof(self) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self.end(End())

    def end(self, ending: End) -> None:
        self.ending = self.ending or ending
        self.changed.send()

    def take(self, message: Packet | End) -> Ack:
        """Handle what the peer sent."""
        if isinstance(message, End):
            self.end(message)
        elif len(self._inbox) < _BUFFER and (seen := self._received - message.offset) >= 0:
            # A packet that is sent again may have grown since.
            self._inbox += (new := message.data[seen:])
            self._received += len(new)
            self.changed.send()
        return Ack(self._received)

    async def push(self, peer: str, seconds: float) -> bool:
        """Send one packet, empty if need be. Returns whether the peer answered."""
        size = min(_LARGEST_PACKET, self._connection.largest_payload - _PACKET_OVERHEAD)
        packet = Packet(self._acknowledged, bytes(self._outbox[:size]))
        try:
            ack = await self._connection.ask(peer, packet, Ack, seconds)
        except Unreachable:
            await anyio.sleep(RETRY_SECONDS / 2)
            return False
        if ack is None:
            self.end(End("its lease lapsed", lapsed=True))
            return False
        taken = max(0, ack.received - self._acknowledged)
        del self._outbox[:taken]
        self._acknowledged += taken
        self.changed.send()
        if packet.data and not taken:  # The peer's buffer is full.
            await anyio.sleep(RETRY_SECONDS / 10)
        return True

    async def tell(self, peer: str, ending: End, seconds: float) -> Ack | None:
        """Send `ending` until it is answered."""
        while True:
            try:
                return await self._connection.ask(peer, ending, Ack, seconds)
            except Unreachable:
                await anyio.sleep(RETRY_SECONDS / 2)
