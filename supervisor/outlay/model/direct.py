"""Sends a request straight over aiohttp, which costs much less than going through the SDK."""

import asyncio
import functools
import json
from typing import Any

import aiohttp
import httpx2

from outlay.model.login import Login
from outlay.model.reader import ReplyReader
from outlay.model.reply import Reply
from outlay.model.routes import (
    CONNECT_TIMEOUT,
    MOST_CONNECTIONS,
    hurry,
    messages_url,
    request_id,
    take_refusal,
    unfit_to_connect,
)
from outlay.model.silence import Silence

_READS_AT_ONCE, _GATHERING_SECONDS = 16, 0.003
_IDLE_SECONDS = 5.0
"""A server may drop a connection that is idle for longer, just as a paid request goes down it."""


class Direct:
    def __init__(self, login: Login) -> None:
        self._url, self._headers = messages_url(login.url), login.headers
        try:
            self._trust = httpx2.create_ssl_context() if login.url.scheme == "https" else True
        except OSError as error:
            raise unfit_to_connect(error) from error
        self._session: aiohttp.ClientSession | None = None

    async def send(self, body: bytes, reply: Reply, silence: float) -> bool:
        """Fills in `reply`. False if the request was redirected, and so is still to be made."""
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
                        await _read_in_gulps(response, quiet, reply)
                    else:
                        said = await response.read()
        except (aiohttp.ClientError, TimeoutError):
            if status < 300:  # If not, the status has said enough.
                raise
        if 300 <= status < 400 and "location" in headers:
            return False
        if status >= 300:
            take_refusal(status, _json_or_text(said), headers, reply)
        return True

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
