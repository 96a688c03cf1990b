"""One attempt to post to the operator's URL. That is a secret, so no message here repeats it."""

import base64
import urllib.request
from typing import NamedTuple

import anyio
import httpx2

from outlay.notifications.signing import Signer
from outlay_protocol.errors import UsageError

_ATTEMPT_SECONDS = 10.0
_PASSING_REFUSALS = (408, 425, 429)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Failure(NamedTuple):
    cause: str
    may_pass: bool = True
    retry_after: float = 0.0


def checked_url(given: object) -> httpx2.URL:
    url = _parsed(given.strip()) if isinstance(given, str) else None
    if url is None:
        raise UsageError(
            "The URL to notify must be text that starts with https:// or http://, and has a valid"
            " host and port and no spaces. It isn't shown here, since it may be a secret."
        )
    return url


class Webhook:
    """It uses a bare transport, since a client would log the URL."""

    def __init__(self, url: httpx2.URL, signer: Signer) -> None:
        """Blocks while the certificates are loaded."""
        self._url, self._signer = url.copy_with(userinfo=b""), signer
        self._headers = {"content-type": "application/json", "user-agent": "outlay"}
        if url.userinfo:
            login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {login}"
        try:
            self._transport = httpx2.AsyncHTTPTransport(proxy=_proxy_for(url))
        except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
            raise UsageError(
                f"Can't set up notifications ({type(error).__name__}): check the variables that"
                " name a proxy or certificates."
            ) from None

    async def post(self, message_id: str, body: bytes) -> Failure | None:
        headers = self._headers | self._signer.headers(message_id, body)
        request = httpx2.Request("POST", self._url, headers=headers, content=body)
        try:
            with anyio.fail_after(_ATTEMPT_SECONDS):
                response = await self._transport.handle_async_request(request)
                await response.aclose()  # Unread, since it could be endless.
        except Exception as error:  # Its text may quote the URL.
            return Failure(type(error).__name__)
        return None if response.is_success else _failure_in(response)

    async def aclose(self) -> None:
        await self._transport.aclose()


def _parsed(text: str) -> httpx2.URL | None:
    try:
        url = httpx2.URL(text)
        has_address = url.host.encode("idna") and (url.port is None or 0 < url.port < 65_536)
    except (httpx2.InvalidURL, ValueError):
        return None
    is_whole = text.isprintable() and " " not in text and "%" not in url.host
    return url if url.scheme in ("http", "https") and has_address and is_whole else None


def _proxy_for(url: httpx2.URL) -> str | None:
    if url.host in _LOOPBACK or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _failure_in(response: httpx2.Response) -> Failure:
    status, wait = response.status_code, response.headers.get("retry-after", "")
    cause = f"HTTP {status}" + ", a redirect, which is never followed" * response.is_redirect
    may_pass = response.is_server_error or status in _PASSING_REFUSALS
    return Failure(cause, may_pass, float(wait) if wait.isdecimal() else 0.0)
