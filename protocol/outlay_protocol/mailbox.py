"""Bounded two-way mailboxes. A sender waits while its peer's is full."""

from typing import Any, Generic, Protocol, TypeVar

import anyio
from anyio.abc import ByteStream, ObjectReceiveStream
from anyio.streams.memory import MemoryObjectSendStream

from outlay_protocol.errors import Disconnected
from outlay_protocol.framing import FrameReader, frame
from outlay_protocol.messages import FromWorker, Message, ToWorker

CAPACITY = 16
_GONE = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)

T = TypeVar("T")
Outgoing = TypeVar("Outgoing", bound=Message, contravariant=True)
Incoming = TypeVar("Incoming", covariant=True)


class Mailbox(Protocol[Outgoing, Incoming]):
    """Both methods may raise `Disconnected` or `ProtocolError`."""

    async def send(self, message: Outgoing) -> None: ...

    async def receive(self) -> Incoming: ...

    async def aclose(self) -> None: ...


SupervisorEnd = Mailbox[ToWorker, FromWorker]
WorkerEnd = Mailbox[FromWorker, ToWorker]


class StreamMailbox(Generic[Outgoing, Incoming]):
    """Frames over a byte stream, whose own buffer is the bound."""

    def __init__(self, stream: ByteStream, incoming: Any) -> None:
        self._stream = stream
        self._reader: FrameReader[Incoming] = FrameReader(incoming)
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, message: Outgoing) -> None:
        try:
            async with self._sending:
                await self._stream.send(frame(message))
        except _GONE as error:
            raise Disconnected from error

    async def receive(self) -> Incoming:
        try:
            while (message := self._reader.next_message()) is None:
                self._reader.feed(await self._stream.receive())
        except _GONE as error:
            raise Disconnected from error
        return message

    async def aclose(self) -> None:
        await self._stream.aclose()


class MemoryMailbox(Generic[Outgoing, Incoming]):
    def __init__(
        self, outgoing: MemoryObjectSendStream[Outgoing], incoming: ObjectReceiveStream[Incoming]
    ) -> None:
        self._outgoing, self._incoming = outgoing, incoming

    async def send(self, message: Outgoing) -> None:
        try:
            await deliver(self._outgoing, message)
        except _GONE as error:
            raise Disconnected from error

    async def receive(self) -> Incoming:
        try:
            return await self._incoming.receive()
        except _GONE as error:
            raise Disconnected from error

    async def aclose(self) -> None:
        await self._outgoing.aclose()
        await self._incoming.aclose()


async def deliver(stream: MemoryObjectSendStream[T], message: T) -> None:
    """As `stream.send`, without a trip round the event loop when there is room."""
    try:
        stream.send_nowait(message)
    except anyio.WouldBlock:
        await stream.send(message)


def memory_pair() -> tuple[SupervisorEnd, WorkerEnd]:
    to_worker, worker_inbox = anyio.create_memory_object_stream[ToWorker](CAPACITY)
    to_supervisor, supervisor_inbox = anyio.create_memory_object_stream[FromWorker](CAPACITY)
    return MemoryMailbox(to_worker, supervisor_inbox), MemoryMailbox(to_supervisor, worker_inbox)
