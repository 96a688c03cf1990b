"""Posts bodies to one URL, over aiohttp's pool of connections and through its parser.

Its `ClientSession` builds each request afresh, which takes a tenth of a turn's CPU. So the head is
made once, here. `Connection.protocol` is not in aiohttp's manual, hence the narrow version bound.
"""

import asyncio
import functools
from collections.abc import Mapping
from http.cookies import Morsel
from ssl import SSLContext

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from outlay.model.routes import MOST_CONNECTIONS

_INTERIM = {100, *range(102, 200)}
_IDLE_SECONDS = 5.0
"""A server may drop a connection that is idle for longer, just as a paid request goes down it."""


class Poster:
    def __init__(self, url: URL, headers: Mapping[str, str], trust: SSLContext | bool) -> None:
        self._pool = aiohttp.TCPConnector(
            ssl=trust, limit=MOST_CONNECTIONS, keepalive_timeout=_IDLE_SECONDS
        )
        self._cookies = aiohttp.CookieJar(unsafe=True)  # Which also keeps a bare IP address's.
        self._url, self._headers = url, headers
        self._make_head({})

    async def connect(self, within: float) -> Connection:
        """Nothing is sent. It must be released, once a response is read to its end, or dropped."""
        while True:
            try:
                connection = await self._pool.connect(self._request, [], _timeout(within))
            except TimeoutError as error:
                raise aiohttp.ConnectionTimeoutError(f"no connection in {within:g} s") from error
            if not _has_said_more(connection):
                return connection
            drop(connection)

    async def post(
        self, connection: Connection, body: bytes
    ) -> tuple[RawResponseMessage, aiohttp.StreamReader]:
        """The request is handed to the socket before any other task runs."""
        if (cookies := self._cookies.filter_cookies(self._url)) != self._cookies_in_head:
            self._make_head(cookies)
        responses, line = connection.protocol, connection.transport
        assert responses is not None and line
        responses.set_response_params(read_until_eof=True)
        line.write(b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body))
        try:
            response, content = await responses.read()
            while response.code in _INTERIM:
                response, content = await responses.read()
        except HttpProcessingError as error:
            # Its own message quotes a piece of what came, in which a key might not be recognised.
            kind = type(error.__cause__ or error).__name__
            raise aiohttp.ClientError(f"the response can't be read ({kind})") from error
        if given := response.headers.getall("Set-Cookie", None):
            self._cookies.update_cookies_from_headers(given, self._url)
        return response, content

    async def aclose(self) -> None:
        await self._pool.close()

    def _make_head(self, cookies: Mapping[str, Morsel[str]]) -> None:
        self._request = aiohttp.ClientRequest(
            "POST",
            self._url,
            headers=self._headers,
            cookies=cookies,
            loop=asyncio.get_running_loop(),
        )
        lines = [f"POST {self._url.raw_path} HTTP/1.1\r\n"]
        for name, value in self._request.headers.items():
            if name.lower() not in ("content-length", "transfer-encoding"):
                lines.append(f"{name}: {value}\r\n")
        self._head, self._cookies_in_head = "".join(lines).encode(errors="surrogateescape"), cookies


def drop(connection: Connection) -> None:
    """Unless it was released. A close would go on sending a request that nobody waits for."""
    if connection.protocol is not None:
        connection.protocol.abort()
    connection.close()


def _has_said_more(connection: Connection) -> bool:
    """Whether a response came while it was idle, which would pass for the next request's."""
    return connection.protocol is not None and len(connection.protocol) > 0


@functools.lru_cache
def _timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=seconds)
