"""What the ways to the server have in common: straight over aiohttp, or through the SDK."""

import math
from collections.abc import Mapping

import aiohttp
import anyio
import httpx2

from outlay.model.failures import TIMEOUTS, refusal
from outlay.model.reply import Reply
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line, well_formed

CONNECT_TIMEOUT = 10.0
MOST_CONNECTIONS = 10_000
_CLOSING_SECONDS = 1.0
"""How long a stream gets to close once its reply is over. Some gateways only go on pinging."""


class Broken(Exception):
    """The SDK gave up on a request, for the `__cause__` of this."""


def take_refusal(status: int, body: object, headers: Mapping[str, str], reply: Reply) -> None:
    reply.request_id = request_id(headers)
    reply.fail(refusal(status, body, headers))
    reply.billable |= status in TIMEOUTS


def hurry(reading: anyio.CancelScope, reply: Reply) -> None:
    if reply.over:
        if reading.deadline == math.inf:
            reading.deadline = anyio.current_time() + _CLOSING_SECONDS
    elif reply.repeats:
        reading.cancel()


def request_id(headers: Mapping[str, str]) -> str | None:
    names = ("request-id", "x-request-id", "x-amzn-requestid")
    return next((well_formed(one_line(headers[n], 200)) for n in names if n in headers), None)


def messages_url(base: httpx2.URL) -> str:
    as_written = base.raw_path.decode().partition("?")[0]
    return str(base.copy_with(path=f"{as_written.rstrip('/')}/v1/messages"))


def is_web_address(url: httpx2.URL) -> bool:
    return url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) <= 65_535


def fits_a_header(key: str) -> bool:
    return key.isascii() and key.isprintable() and key == key.strip()


def unfit_to_connect(error: Exception) -> UsageError:
    return UsageError(
        f"Can't set up the model's client ({error}): check ANTHROPIC_BASE_URL, SSL_CERT_FILE and"
        " any proxy variables."
    )


def never_left(error: BaseException | None) -> bool:
    """Whether this transport error proves that no byte of the request was sent."""
    # The SDK's aiohttp adapter reports every lost connection as a failure to connect.
    if error and isinstance(error.__cause__, aiohttp.ClientError):
        error = error.__cause__
    if isinstance(error, aiohttp.ClientError):
        unsent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL)
        refused = (aiohttp.NonHttpUrlClientError, aiohttp.ClientHttpProxyError)
        return isinstance(error, (*unsent, *refused))
    unconnected = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
    return isinstance(error, (*unconnected, httpx2.UnsupportedProtocol, httpx2.ProxyError))
