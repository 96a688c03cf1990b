"""Sends Outlay's own requests, and passes on other programs', through one of the SDK's clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anthropic
import anyio
import httpx2
import msgspec

from outlay.model.failures import Failure
from outlay.model.login import Login
from outlay.model.passing import Outlet, Passing
from outlay.model.reader import ReplyReader
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from outlay.model.routes import (
    CONNECT_TIMEOUT,
    Broken,
    hurry,
    messages_url,
    request_id,
    take_refusal,
)
from outlay.model.sdk.clients import default_client, is_plain, tamed
from outlay.model.sdk.relay import Relay

_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class Sender:
    def __init__(
        self, client: Any, login: Login | None, redactor: Redactor, *, on_asyncio: bool
    ) -> None:
        """With neither a client nor a login, the SDK finds its own way in."""
        self._owns_client = client is None
        client = tamed(default_client(login, on_asyncio=on_asyncio) if client is None else client)
        self._client, self._relay = client, Relay(client, redactor)
        self.url: httpx2.URL = client.base_url
        self._messages_url = messages_url(self.url)
        self.provider = _provider_of(client)
        self.is_regional = self.provider == "gcp.vertex_ai" and client.region != "global"
        redactor.learn(getattr(client, name, None) for name in _CREDENTIALS)

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        send = self._as_bytes if is_plain(self._client) else self._as_messages
        with _explained(reply):
            await send(body, reply, httpx2.Timeout(silence, connect=CONNECT_TIMEOUT))

    async def relay(self, passing: Passing, outlet: Outlet, reply: Reply, silence: float) -> None:
        with _explained(reply):
            await self._relay.send(passing, outlet, reply, silence)

    async def aclose(self) -> None:
        if self._owns_client:
            await self._client.close()

    async def _as_bytes(self, body: bytes, reply: Reply, timeout: httpx2.Timeout) -> None:
        """The body is encoded already, and the reply is read here."""
        response = await self._client.post(
            self._messages_url,
            cast_to=httpx2.Response,
            content=body,
            stream=True,
            options={"timeout": timeout, "headers": {"Content-Type": "application/json"}},
        )
        reply.request_id, reader = request_id(response.headers), ReplyReader(reply)
        try:
            with anyio.CancelScope() as reading:
                async for chunk in response.aiter_bytes():
                    reader.feed(chunk)
                    hurry(reading, reply)
                reader.close()
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _as_messages(self, body: bytes, reply: Reply, timeout: httpx2.Timeout) -> None:
        stream = await self._client.messages.create(**msgspec.json.decode(body), timeout=timeout)
        reply.request_id = request_id(stream.response.headers)
        try:
            with anyio.CancelScope() as reading:
                async for event in stream:
                    reply.take(event.to_dict(warnings=False))
                    hurry(reading, reply)
        finally:
            with anyio.CancelScope(shield=True):
                await stream.close()


@contextmanager
def _explained(reply: Reply) -> Iterator[None]:
    """No error of the SDK's own gets out."""
    try:
        yield
    except anthropic.APIStatusError as error:
        take_refusal(error.status_code, error.body, error.response.headers, reply)
    except anthropic.CredentialsError as error:
        reply.fail(Failure(f"The model's credentials don't work: {error}", "fatal"))
    except anthropic.APIError as error:
        raise Broken from error.__cause__ or error


def _provider_of(client: Any) -> str:
    if isinstance(client, anthropic.AsyncAnthropicVertex):
        return "gcp.vertex_ai"
    bedrock = (anthropic.AsyncAnthropicBedrock, anthropic.AsyncAnthropicBedrockMantle)
    return "aws.bedrock" if isinstance(client, bedrock) else "anthropic"
