"""A program's end of one request, over ASGI."""

import re
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

import anyio

from outlay.engine.outside.refusals import Refusal

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

LARGEST_BODY = 32 * 2**20
_PATIENCE = 300.0
"""With a program that neither sends nor reads."""
_UNSENDABLE = re.compile(rb"[^ -~]")
"""In a header, these would fail the call on its way out, and it would be charged as lost."""


class AsgiClient:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = (
                raw_name.decode("latin-1"),
                _UNSENDABLE.sub(b"", raw_value).decode().strip(),
            )
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value
        self._on_hang_up: Callable[[], None] = lambda: None
        self._gone = self._begun = False
        self._last: bytes | None = None

    async def body(self) -> bytes:
        too_large = Refusal(413, f"The body is over {LARGEST_BODY // 2**20} MB.")
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > LARGEST_BODY:
            raise too_large
        body = bytearray()
        with anyio.move_on_after(_PATIENCE):
            while (message := await self._receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > LARGEST_BODY:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
        raise Refusal(400, "The body was cut short.")

    async def watch(self) -> None:
        """For a hang-up, once the body has been read."""
        await self._receive()
        self._gone = True
        self._on_hang_up()

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        self._on_hang_up = callback
        if self._gone:
            callback()

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._begun = True
        encoded = [(n.lower().encode(), v.encode("ascii", "ignore")) for n, v in headers.items()]
        await self._put({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, chunk: bytes) -> None:
        await self._put({"type": "http.response.body", "body": chunk, "more_body": True})

    def end_with(self, last: bytes) -> None:
        self._last = last

    async def refuse(self, refusal: Refusal) -> None:
        if not self._begun:
            await self.begin(refusal.status, refusal.headers)
            self.end_with(refusal.body)

    async def finish(self) -> None:
        if self._last is not None:
            await self._put({"type": "http.response.body", "body": self._last})

    async def _put(self, message: Message) -> None:
        if not self._gone:
            with anyio.move_on_after(_PATIENCE) as waiting:
                await self._send(message)
            self._gone |= waiting.cancelled_caught
