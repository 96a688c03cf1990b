"""Bounded two-way mailboxes. A sender waits while its peer's is full."""

import contextlib
from collections import deque
from typing import Any, Generic, Protocol, TypeVar

import anyio
from anyio.abc import ByteStream

from outlay_protocol.errors import Disconnected
from outlay_protocol.framing import FrameReader, frame
from outlay_protocol.messages import FromWorker, Message, ToWorker
from outlay_protocol.pulse import Pulse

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
    """Frames over a byte stream, whose own buffer is the bound. It must not mix two sends."""

    def __init__(self, stream: ByteStream, incoming: Any) -> None:
        self._stream = stream
        self._reader: FrameReader[Incoming] = FrameReader(incoming)

    async def send(self, message: Outgoing) -> None:
        try:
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
        # A close alone goes unheard if a fork of this process has a copy of the socket.
        with contextlib.suppress(*_GONE, OSError):
            await self._stream.send_eof()
        await self._stream.aclose()


class Queue(Generic[T]):
    """As anyio's memory stream, less its extra trip round the event loop for every message."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._items: deque[T] = deque()
        self._capacity, self._closed = capacity, False
        self._changed = Pulse()

    async def put(self, item: T) -> None:
        while len(self._items) >= self._capacity and not self._closed:
            await self._changed.next().wait()
        if self._closed:
            raise Disconnected
        self._items.append(item)
        self._changed.send()

    async def get(self) -> T:
        """What was put before it closed can still be got."""
        while not self._items:
            if self._closed:
                raise Disconnected
            await self._changed.next().wait()
        self._changed.send()
        return self._items.popleft()

    def close(self) -> None:
        self._closed = True
        self._changed.send()


class MemoryMailbox(Generic[Outgoing, Incoming]):
    def __init__(self, outgoing: Queue[Outgoing], incoming: Queue[Incoming]) -> None:
        self._outgoing, self._incoming = outgoing, incoming

    async def send(self, message: Outgoing) -> None:
        await self._outgoing.put(message)

    async def receive(self) -> Incoming:
        return await self._incoming.get()

    async def aclose(self) -> None:
        self._outgoing.close()
        self._incoming.close()


def memory_pair() -> tuple[SupervisorEnd, WorkerEnd]:
    to_worker, to_supervisor = Queue[ToWorker](), Queue[FromWorker]()
    return MemoryMailbox(to_worker, to_supervisor), MemoryMailbox(to_supervisor, to_worker)
