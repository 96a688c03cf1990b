"""A connected Unix socket as a stream of bytes."""

import asyncio
import socket

import anyio
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.lowlevel import current_token


def on_asyncio() -> bool:
    return isinstance(current_token().native_token, asyncio.AbstractEventLoop)


async def stream_over(connected: socket.socket) -> ByteStream:
    if on_asyncio():
        return _AsyncioStream(*await asyncio.open_unix_connection(sock=connected))
    return await UNIXSocketStream.from_socket(connected)


class _AsyncioStream(ByteStream):
    """anyio's own registers the socket anew for each read, which cost a sixth of every turn."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self, max_bytes: int = 65_536) -> bytes:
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
