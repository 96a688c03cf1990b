"""The ways that a request can take to the server. Each fills in a `Reply` as the answer streams."""

import asyncio
import functools
import json
import math
import urllib.request
from collections.abc import Mapping
from typing import Any, Protocol

import aiohttp
import anthropic
import anyio
import httpx2
import msgspec

from outlay.model.clients import MOST_CONNECTIONS
from outlay.model.failures import TIMEOUTS, refusal
from outlay.model.reader import ReplyReader
from outlay.model.reply import Reply
from outlay.model.silence import Silence
from outlay_protocol.text import one_line, well_formed

CONNECT_TIMEOUT = 10.0
_READS_AT_ONCE, _GATHERING_SECONDS = 16, 0.003
_IDLE_SECONDS = 5.0
"""A server may drop a connection that is idle for longer, just as a paid request goes down it."""
_CLOSING_SECONDS = 1.0
"""How long a stream gets to close once its reply is over. Some gateways only go on pinging."""


class Route(Protocol):
    async def send(self, body: bytes, reply: Reply, silence: float) -> None: ...

    async def aclose(self) -> None: ...


def route_for(client: Any, *, own: bool, on_asyncio: bool) -> Route:
    """The cheapest that leaves out nothing that the client is set up to do."""
    if not is_plain(client):
        return AsMessages(client)
    url, proxies = client.base_url, urllib.request.getproxies()
    # Libraries read the finer points of `no_proxy` differently, so only a host's own name counts.
    exempt = url.host in map(str.strip, proxies.get("no", "").split(","))
    proxied = proxies.keys() & {url.scheme, "all"} and not exempt
    plain = not (proxied or url.userinfo or url.query or client.credentials)
    return Direct(client) if own and on_asyncio and plain else AsBytes(client)


def is_plain(client: Any) -> bool:
    """Cloud clients rewrite the body and middleware may read it, so they need it as a dict."""
    return type(client) is anthropic.AsyncAnthropic and not client.middleware


class AsMessages:
    """Through all of the SDK."""

    def __init__(self, client: Any) -> None:
        self._client = client

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        timeout = httpx2.Timeout(silence, connect=CONNECT_TIMEOUT)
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

    async def aclose(self) -> None:
        pass


class AsBytes:
    """Through the SDK, but with the body encoded already and the reply read here."""

    def __init__(self, client: anthropic.AsyncAnthropic) -> None:
        self._client, self._url = client, _messages_url(client)

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        timeout = httpx2.Timeout(silence, connect=CONNECT_TIMEOUT)
        response = await self._client.post(
            self._url,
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

    async def aclose(self) -> None:
        pass


class Direct:
    """To the SDK's address with the SDK's headers, which it would otherwise work out each time."""

    def __init__(self, client: anthropic.AsyncAnthropic) -> None:
        self._client, self._url = client, _messages_url(client)
        latest = {name.lower(): value for name, value in client.default_headers.items()}
        self._headers = {name: value for name, value in latest.items() if isinstance(value, str)}
        self._trust = httpx2.create_ssl_context() if client.base_url.scheme == "https" else True
        self._session: aiohttp.ClientSession | None = None
        self._redirected: AsBytes | None = None

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        if self._redirected:
            return await self._redirected.send(body, reply, silence)
        timeout = _connecting_within(silence)
        post = self._open().post(
            self._url, data=_Body(body, reply), timeout=timeout, allow_redirects=False
        )
        status, said = 0, b""
        try:
            with Silence(silence) as quiet:
                async with post as response:
                    status, headers = response.status, response.headers
                    if status < 300:
                        return await _read_in_gulps(response, quiet, reply)
                    said = await response.read()
        except (aiohttp.ClientError, TimeoutError):
            if status < 300:  # If not, the status has said enough.
                raise
        if status < 300:  # Its reading was cut short, as nothing more of use could come.
            return None
        if status >= 400 or "location" not in headers:
            return take_refusal(status, _json_or_text(said), headers, reply)
        # The SDK knows what may follow a redirect.
        self._redirected = AsBytes(self._client)
        return await self._redirected.send(body, reply, silence)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        if not self._session:
            pool = aiohttp.TCPConnector(
                ssl=self._trust, limit=MOST_CONNECTIONS, keepalive_timeout=_IDLE_SECONDS
            )
            cookies = aiohttp.CookieJar(unsafe=True)  # Which also keeps those of a bare IP address.
            self._session = aiohttp.ClientSession(
                connector=pool, headers=self._headers, cookie_jar=cookies
            )
        return self._session


@functools.lru_cache
def _connecting_within(silence: float) -> aiohttp.ClientTimeout:
    """Connecting gives up first, which proves that nothing was sent."""
    return aiohttp.ClientTimeout(connect=min(CONNECT_TIMEOUT, silence))


class _Body(aiohttp.BytesPayload):
    """The head of a request is sent with the start of this, so until then nothing has left."""

    def __init__(self, body: bytes, reply: Reply) -> None:
        super().__init__(body)
        self._reply = reply

    async def write_with_length(self, writer: Any, content_length: int | None) -> None:
        if not self._reply.may_leave():
            self._reply.billable = False
            raise aiohttp.ClientError("it was withheld, as the journal's lease had lapsed")
        await super().write_with_length(writer, content_length)


def take_refusal(status: int, body: object, headers: Mapping[str, str], reply: Reply) -> None:
    reply.request_id = request_id(headers)
    reply.fail(refusal(status, body, headers))
    reply.billable |= status in TIMEOUTS


async def _read_in_gulps(response: aiohttp.ClientResponse, quiet: Silence, reply: Reply) -> None:
    """Waking for each delta of a long reply costs more than reading it, so they are let gather."""
    reply.request_id, reader = request_id(response.headers), ReplyReader(reply)
    stream, reads = response.content, 0
    while not stream.at_eof():
        quiet.hear()
        hurry(quiet.scope, reply)
        line = response.connection and response.connection.transport
        if line and reads > _READS_AT_ONCE and not stream.is_eof():
            line.pause_reading()
            await asyncio.sleep(_GATHERING_SECONDS)
            line.resume_reading()
        reader.feed(await stream.readany())
        reads += 1
    reader.close()


def _json_or_text(body: bytes) -> object:
    text = body.decode(errors="replace").strip()
    try:
        return json.loads(text)
    except ValueError:
        return text


def hurry(reading: anyio.CancelScope, reply: Reply) -> None:
    if reply.over:
        if reading.deadline == math.inf:
            reading.deadline = anyio.current_time() + _CLOSING_SECONDS
    elif reply.repeats:
        reading.cancel()


def request_id(headers: Mapping[str, str]) -> str | None:
    names = ("request-id", "x-request-id", "x-amzn-requestid")
    return next((well_formed(one_line(headers[n], 200)) for n in names if n in headers), None)


def _messages_url(client: anthropic.AsyncAnthropic) -> str:
    base = client.base_url
    return str(base.copy_with(path=f"{base.path.rstrip('/')}/v1/messages"))
