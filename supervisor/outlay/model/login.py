"""The server's address and a key, as the SDK's variables most often give them.

With these the SDK need not be loaded. That takes a second, and makes each of Python's full garbage
collections ten times as long.
"""

import os
import re
import urllib.request
from dataclasses import dataclass, field

import httpx2

from outlay.model.routes import fits_a_header, is_web_address
from outlay_protocol.errors import UsageError

_SERVER = "https://api.anthropic.com"
_HEADERS = {
    "accept": "application/json",
    "anthropic-version": "2026-10-21",
    "content-type": "application/json",
    "user-agent": "outlay",
}
_A_HEADER = re.compile(r"[!-9;-~]+:[^\x00-\x08\x0a-\x1f\x7f]*")


@dataclass(frozen=True)
class Login:
    url: httpx2.URL
    kind: str
    """The SDK's name for the key: `api_key` or `auth_token`."""
    key: str = field(repr=False)
    custom_headers: dict[str, str] = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        custom = {name.lower(): value for name, value in self.custom_headers.items()}
        return _HEADERS | {"authorization": f"Bearer {self.key}"} | custom


def plain_login() -> Login | None:
    """None if anything is out of the ordinary, for the SDK to deal with or to find fault with."""
    kind = "api_key" if os.environ.get("ANTHROPIC_API_KEY") else "auth_token"
    key = os.environ.get(f"ANTHROPIC_{kind.upper()}", "")
    try:
        url = httpx2.URL(os.environ.get("ANTHROPIC_BASE_URL", _SERVER))
    except (httpx2.InvalidURL, UnicodeError):
        return None
    if not (key and fits_a_header(key) and _is_plain(url)):
        return None
    return Login(url, kind, key, custom_headers())


def custom_headers() -> dict[str, str]:
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    headers = {name.strip(): value.strip() for name, value in pairs}
    if not all(_A_HEADER.fullmatch(f"{name}:{value}") for name, value in headers.items()):
        raise UsageError(
            "ANTHROPIC_CUSTOM_HEADERS has an odd character: give one `Name: value` on each line."
        )
    return headers


def _is_plain(url: httpx2.URL) -> bool:
    proxies = urllib.request.getproxies()
    # Libraries read the finer points of `no_proxy` differently, so only a host's own name counts.
    exempt = url.host in map(str.strip, proxies.get("no", "").split(","))
    proxied = proxies.keys() & {url.scheme, "all"} and not exempt
    return is_web_address(url) and not (proxied or url.userinfo or url.query)
