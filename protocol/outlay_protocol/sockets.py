"""A connected Unix socket as a stream of bytes."""

import asyncio
import socket

import anyio
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.lowlevel import current_token

_LARGEST_READ = 65_536


def on_asyncio() -> bool:
    return isinstance(current_token().native_token, asyncio.AbstractEventLoop)


async def stream_over(connected: socket.socket) -> ByteStream:
    if on_asyncio():
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        transport, protocol = await loop.create_unix_connection(
            lambda: _Buffered(reader), sock=connected
        )
        return _AsyncioStream(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
    return await UNIXSocketStream.from_socket(connected)


class _Buffered(asyncio.StreamReaderProtocol, asyncio.BufferedProtocol):
    """Left to itself, asyncio allocates 256 KB for each read, which glibc maps and then unmaps."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self._buffer = bytearray(_LARGEST_READ)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))


class _AsyncioStream(ByteStream):
    """anyio's own registers the socket anew for each read, which cost a sixth of every turn."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self, max_bytes: int = _LARGEST_READ) -> bytes:
        try:
            if data := await self._reader.read(max_bytes):
                return data
        except OSError as error:
            raise anyio.BrokenResourceError from error
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        if self._writer.is_closing():
            raise anyio.BrokenResourceError
        try:
            self._writer.write(item)
            await self._writer.drain()
        except OSError as error:
            raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        self._writer.write_eof()

    async def aclose(self) -> None:
        self._writer.transport.abort()
