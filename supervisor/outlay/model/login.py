"""The server's address and a key, as the SDK's variables most often give them.

With these the SDK need not be loaded. That takes a second, and makes each of Python's full garbage
collections ten times as long.
"""

import os
import urllib.request
from dataclasses import dataclass, field

import httpx2

from outlay.model.routes import fits_a_header, is_web_address

_SERVER = "https://api.anthropic.com"
_HEADERS = {
    "accept": "application/json",
    "anthropic-version": "2026-10-21",
    "content-type": "application/json",
    "user-agent": "outlay",
}


@dataclass(frozen=True)
class Login:
    url: httpx2.URL
    kind: str
    """The SDK's name for the key: `api_key` or `auth_token`."""
    key: str = field(repr=False)
    custom_headers: dict[str, str] = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS | {"authorization": f"Bearer {self.key}"} | self.custom_headers


def plain_login() -> Login | None:
    """None if anything is out of the ordinary, for the SDK to deal with or to find fault with."""
    kind = "api_key" if os.environ.get("ANTHROPIC_API_KEY") else "auth_token"
    key = os.environ.get(f"ANTHROPIC_{kind.upper()}", "")
    try:
        url = httpx2.URL(os.environ.get("ANTHROPIC_BASE_URL", _SERVER))
    except httpx2.InvalidURL:
        return None
    if not (key and fits_a_header(key) and _is_plain(url)):
        return None
    lines = (
        line.partition(":") for line in os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    )
    custom = {name.strip().lower(): value.strip() for name, colon, value in lines if colon}
    return Login(url, kind, key, custom)


def _is_plain(url: httpx2.URL) -> bool:
    proxies = urllib.request.getproxies()
    # Libraries read the finer points of `no_proxy` differently, so only a host's own name counts.
    exempt = url.host in map(str.strip, proxies.get("no", "").split(","))
    proxied = proxies.keys() & {url.scheme, "all"} and not exempt
    return is_web_address(url) and not (proxied or url.userinfo or url.query)
