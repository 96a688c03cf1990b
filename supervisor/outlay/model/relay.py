"""Passes another program's request to the server, and its response back as it comes."""

import json
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

import anthropic
import anyio
import httpx2
import msgspec

from outlay.model.failures import UNREADABLE, Failure
from outlay.model.passing import Outlet, Passing
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from outlay.model.routes import CONNECT_TIMEOUT, hurry, is_plain, request_id, take_refusal
from outlay.model.sse import EventReader

_SENT_ON = ("anthropic-beta", "anthropic-version", "user-agent", "x-app", "x-claude-code-")
_SENT_BACK = (
    *("content-type", "request-id", "x-request-id", "retry-after", "x-should-retry"),
    *("anthropic-ratelimit-", "anthropic-fast-", "anthropic-priority-"),
)


class Relay:
    def __init__(self, client: Any, redactor: Redactor) -> None:
        self._client, self._redactor = client, redactor

    async def send(self, passing: Passing, outlet: Outlet, reply: Reply, silence: float) -> None:
        try:
            response = await self._open(passing, silence)
        except anthropic.APIStatusError as error:
            response = error.response
            take_refusal(response.status_code, error.body, response.headers, reply)
            await outlet.begin(response.status_code, _only(_SENT_BACK, response.headers))
            said = response.content
            if self._redactor.finds_key_in(said):
                said = self._redactor.text(response.text).encode()
            return outlet.end_with(said)
        try:
            reply.request_id = request_id(response.headers)
            await outlet.begin(response.status_code, _only(_SENT_BACK, response.headers))
            await _pass_back(response.aiter_bytes(), outlet, reply)
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _open(self, passing: Passing, silence: float) -> httpx2.Response:
        client = self._client
        headers: dict[str, object] = {**_only(_SENT_ON, passing.headers)}
        # The key goes where the program put its token, since that suits its version of the API.
        if "x-api-key" in passing.headers and is_plain(client) and client.api_key:
            headers |= {"X-Api-Key": client.api_key, "Authorization": anthropic.omit}
        timeout = httpx2.Timeout(silence, connect=CONNECT_TIMEOUT)
        options = {"timeout": timeout, "headers": headers}
        how: dict[str, Any] = {"cast_to": httpx2.Response, "options": options}
        if passing.body is not None and is_plain(client):
            headers["Content-Type"], how["content"] = "application/json", passing.body
        elif passing.body is not None:
            how["body"] = msgspec.json.decode(passing.body)
        send = client.get if passing.body is None else client.post
        return cast(httpx2.Response, await send(passing.target, stream=True, **how))


async def _pass_back(chunks: AsyncIterator[bytes], outlet: Outlet, reply: Reply) -> None:
    """The last event is kept back, or the next request could come before this one is settled."""
    listener, last = _Listener(reply), b""
    with anyio.CancelScope() as reading:
        async for chunk in chunks:
            listener.hear(chunk)
            if reply.closed:
                outlet.end_with(last := last + chunk)
                hurry(reading, reply)
            else:
                await outlet.write(chunk)
    listener.hear(None)
    outlet.end_with(last)


class _Listener:
    """Reads the reply from a stream or a JSON object. What it can't read still gets through."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._stream = reply, EventReader(reply.take)
        self._whole: bytearray | None = None
        self._begun = self._lost = False

    def hear(self, chunk: bytes | None) -> None:
        """None is the end."""
        if not self._begun and (start := (chunk or b"").lstrip()):
            self._begun, self._whole = True, bytearray() if start[:1] == b"{" else None
        try:
            if self._lost:
                return
            if self._whole is None:
                self._stream.close() if chunk is None else self._stream.feed(chunk)
            elif chunk is None:
                self._reply.take(json.loads(self._whole))
            else:
                self._whole += chunk
        except UNREADABLE as error:
            self._lost = True
            self._reply.failure = Failure(f"The server's reply can't be read: {error!r}", "passing")


def _only(starts: tuple[str, ...], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower().startswith(starts)}
