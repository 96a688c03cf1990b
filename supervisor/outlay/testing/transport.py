"""Plays responses to an httpx2 client in the same task, with no socket or thread."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio
import anyio.lowlevel
import httpx2

from outlay.testing.wire import Response, Unreachable

Responder = Callable[[str, bytes], Awaitable[Response]]
"""From a request's path and body to its response."""


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self, respond: Responder) -> None:
        self._respond = respond

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        timeout = request.extensions.get("timeout", {}).get("read")
        patience = math.inf if timeout is None else timeout
        with anyio.move_on_after(patience) as waiting:
            try:
                response = await self._respond(request.url.path, await request.aread())
            except Unreachable:
                await anyio.sleep(0)
                raise httpx2.ConnectError("Connection refused", request=request) from None
            await anyio.sleep(response.wait)
        if waiting.cancelled_caught:
            raise httpx2.ReadTimeout("No response in time", request=request)
        if response.status is None:
            raise httpx2.RemoteProtocolError("Disconnected without a response", request=request)
        body = _Body(response, patience)
        return httpx2.Response(response.status, headers=response.headers, stream=body)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: Response, patience: float) -> None:
        self._pieces = iter(response.body)
        self._breaks = response.breaks
        self._patience = patience

    # Not a generator: readers leave mid-stream, and trio warns of a generator left unfinished.
    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                if b"text_delta" in piece:  # So that a reader of the text sees it come.
                    await anyio.lowlevel.checkpoint()
                return piece
            await anyio.sleep(min(piece, self._patience))
            if piece > self._patience:
                raise httpx2.ReadTimeout("The stream went silent")
        if self._breaks:
            raise httpx2.RemoteProtocolError("Disconnected before the body was complete")
        raise StopAsyncIteration
