"""Passes another program's request to the server, and its response back as it comes."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

import anthropic
import anyio
import httpx2
import msgspec

from outlay.model.failures import UNREADABLE, Failure
from outlay.model.passing import Outlet, Passing
from outlay.model.reader import ReplyReader
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from outlay.model.routes import CONNECT_TIMEOUT, hurry, request_id, take_refusal
from outlay.model.sdk.clients import is_plain

_SENT_ON = ("anthropic-beta", "anthropic-version", "user-agent", "x-app", "x-claude-code-")
_SENT_BACK = (
    *("content-type", "request-id", "x-request-id", "retry-after", "x-should-retry"),
    *("anthropic-ratelimit-", "anthropic-fast-", "anthropic-priority-"),
)


class Relay:
    def __init__(self, client: Any, redactor: Redactor) -> None:
        self._is_bedrock = isinstance(client, anthropic.AsyncAnthropicBedrock)
        # With any middleware, the SDK turns AWS's frames into the events that a program expects.
        self._client = client.with_middleware(_unchanged) if self._is_bedrock else client
        self._redactor = redactor

    async def send(self, passing: Passing, outlet: Outlet, reply: Reply, silence: float) -> None:
        try:
            response = await self._open(passing, silence)
        except anthropic.APIStatusError as error:
            response = error.response
            take_refusal(response.status_code, error.body, response.headers, reply)
            await outlet.begin(response.status_code, _only(_SENT_BACK, response.headers))
            return outlet.end_with(self._masked(response.content))
        try:
            reply.request_id = request_id(response.headers)
            await outlet.begin(response.status_code, _only(_SENT_BACK, response.headers))
            if self._is_bedrock and "/count_tokens" in passing.target:
                count = {"input_tokens": response.json()["inputTokens"]}
                return outlet.end_with(msgspec.json.encode(count))
            await self._pass_back(response.aiter_bytes(), outlet, reply)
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
        how: dict[str, Any] = {"cast_to": httpx2.Response, "options": options, "stream": True}
        target = passing.target
        if passing.body is not None and is_plain(client):
            headers["Content-Type"], how["content"] = "application/json", passing.body
        elif passing.body is not None:
            how["body"] = fields = msgspec.json.decode(passing.body)
            how["stream"] = bool(fields.get("stream")) and "/count_tokens" not in target
            # A cloud's client finds its own address only for these two spellings.
            target = target.partition("?")[0] + "?beta=true" * ("beta=true" in target)
        send = client.get if passing.body is None else client.post
        return cast(httpx2.Response, await send(target, **how))

    async def _pass_back(self, chunks: AsyncIterator[bytes], outlet: Outlet, reply: Reply) -> None:
        """The last event is kept back, or the next request could come before this is settled."""
        listener, last = _Listener(reply), b""
        with anyio.CancelScope() as reading:
            async for chunk in chunks:
                listener.hear(chunk)
                if reply.closed:
                    outlet.end_with(last := last + chunk)
                    hurry(reading, reply)
                else:
                    await outlet.write(self._masked(chunk) if reply.failure else chunk)
        listener.hear(None)
        outlet.end_with(last)

    def _masked(self, error: bytes) -> bytes:
        if not self._redactor.finds_key_in(error):
            return error
        return self._redactor.text(error.decode(errors="replace")).encode()


class _Listener:
    """Reads the reply as it passes. What it can't read still gets through."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._reader, self._lost = reply, ReplyReader(reply), False

    def hear(self, chunk: bytes | None) -> None:
        """None is the end."""
        try:
            if not self._lost:
                self._reader.close() if chunk is None else self._reader.feed(chunk)
        except UNREADABLE as error:
            self._lost = True
            self._reply.failure = Failure(f"The server's reply can't be read: {error!r}", "passing")


async def _unchanged(request: Any, call_next: Any) -> Any:
    return await call_next(request)


def _only(starts: tuple[str, ...], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower().startswith(starts)}
