"""A connected Unix socket as a stream of bytes."""

import asyncio
import socket
from collections.abc import Callable

import anyio
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.lowlevel import current_token

_LARGEST_READ = 65_536


def on_asyncio() -> bool:
    return isinstance(current_token().native_token, asyncio.AbstractEventLoop)


async def stream_over(connected: socket.socket) -> ByteStream:
    if on_asyncio():
        return await AsyncioStream.over(connected)
    return await UNIXSocketStream.from_socket(connected)


class AsyncioStream(asyncio.BufferedProtocol, ByteStream):
    """anyio's own registers the socket anew for each read, which cost a sixth of every turn."""

    _transport: asyncio.Transport

    def __init__(self, on_close: Callable[[], None]) -> None:
        self._on_close, self._is_open = on_close, True
        # Left to itself, asyncio allocates 256 KB for each read, which glibc maps and then unmaps.
        self._buffer, self._unread = memoryview(bytearray(_LARGEST_READ)), bytearray()
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @classmethod
    async def over(
        cls, connected: socket.socket, on_close: Callable[[], None] = lambda: None
    ) -> "AsyncioStream":
        """`on_close` is called when either end closes it, whether or not anyone is receiving."""
        stream = cls(on_close)
        connecting = stream._loop.create_unix_connection(lambda: stream, sock=connected)
        stream._transport, _ = await connecting
        return stream

    async def receive(self, max_bytes: int = _LARGEST_READ) -> bytes:
        while not self._unread:
            if not self._is_open:
                raise anyio.EndOfStream
            self._arrival = self._loop.create_future()
            self._transport.resume_reading()
            await self._arrival
        data = bytes(self._unread[:max_bytes])
        del self._unread[:max_bytes]
        return data

    async def send(self, item: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(item)
            await self._writable.wait()
        if self._transport.is_closing():
            raise anyio.BrokenResourceError

    async def send_eof(self) -> None:
        self._transport.write_eof()

    async def aclose(self) -> None:
        self._transport.abort()

    # asyncio calls the rest.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._unread += self._buffer[:nbytes]
        self._wake_receiver()
        if len(self._unread) > _LARGEST_READ:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def eof_received(self) -> None:
        self._transport.abort()  # A close would wait to send what nobody will read.

    def connection_lost(self, error: Exception | None) -> None:
        self._is_open = False
        self._wake_receiver()
        self._writable.set()
        self._on_close()

    def _wake_receiver(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
