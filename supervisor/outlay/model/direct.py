"""Sends a request straight over aiohttp, which costs much less than going through the SDK."""

import asyncio
import json

import aiohttp
import httpx2
from yarl import URL

from outlay.model.login import Login
from outlay.model.poster import Poster, drop
from outlay.model.reader import ReplyReader
from outlay.model.reply import Reply
from outlay.model.routes import (
    CONNECT_TIMEOUT,
    hurry,
    messages_url,
    request_id,
    take_refusal,
    unfit_to_connect,
)
from outlay.model.silence import Silence

_READS_AT_ONCE, _GATHERING_SECONDS = 16, 0.003


class Direct:
    def __init__(self, login: Login) -> None:
        try:
            self._url, self._headers = URL(messages_url(login.url)), login.headers
            self._trust = httpx2.create_ssl_context() if login.url.scheme == "https" else True
        except (OSError, ValueError) as error:
            raise unfit_to_connect(error) from error
        self._poster: Poster | None = None  # It needs the event loop, and this is made in a thread.

    async def send(self, body: bytes, reply: Reply, silence: float) -> bool:
        """Fills in `reply`. False if the request was redirected, and so is still to be made."""
        reply.billable = False
        poster = self._poster = self._poster or Poster(self._url, self._headers, self._trust)
        connection = await poster.connect(min(CONNECT_TIMEOUT, silence))
        status, said = 0, b""
        try:
            with Silence(silence) as quiet:
                if not reply.may_leave():
                    raise aiohttp.ClientError("it was withheld, as the journal's lease had lapsed")
                reply.billable = True
                response, content = await poster.post(connection, body)
                status, headers = response.code, response.headers
                if 200 <= status < 300:
                    reply.request_id = request_id(headers)
                    # What has gathered in a TLS layer can be lost if the server hangs up.
                    line = connection.transport if self._url.scheme == "http" else None
                    await _read_in_gulps(content, line, quiet, reply)
                    connection.release()
                else:
                    said = await content.read()
        except (aiohttp.ClientError, TimeoutError):
            if status < 300:  # If not, the status has said enough.
                raise
        finally:
            drop(connection)  # After a refusal too, since the request may not have been read.
        if 300 <= status < 400 and "location" in headers:
            return False
        if status >= 300:
            take_refusal(status, _json_or_text(said), headers, reply)
        return True

    async def aclose(self) -> None:
        if self._poster:
            await self._poster.aclose()


async def _read_in_gulps(
    content: aiohttp.StreamReader, line: asyncio.Transport | None, quiet: Silence, reply: Reply
) -> None:
    """Waking for each delta costs more than reading it, so they are let gather on the `line`."""
    reader, reads = ReplyReader(reply), 0
    while not content.at_eof():
        quiet.hear()
        hurry(quiet.scope, reply)
        if line and reads > _READS_AT_ONCE and not content.is_eof():
            line.pause_reading()
            await asyncio.sleep(_GATHERING_SECONDS)
            line.resume_reading()
        reader.feed(await content.readany())
        reads += 1
    reader.close()


def _json_or_text(body: bytes) -> object:
    text = body.decode(errors="replace").strip()
    try:
        return json.loads(text)
    except ValueError:
        return text
