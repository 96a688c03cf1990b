"""The SDK's clients for an endpoint. The SDK takes seconds to load, so import this late."""

from typing import Any

import anthropic
import httpx2

from outlay_protocol.messages import Endpoint

# It is plain HTTP on this machine, which no proxy may see, and which needs no certificates loaded.
_LOOPBACK: dict[str, Any] = {"trust_env": False, "verify": False}


def async_client(endpoint: Endpoint) -> anthropic.AsyncAnthropic:
    http = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None), **_LOOPBACK)
    return anthropic.AsyncAnthropic(http_client=http, **_options(endpoint))


def sync_client(endpoint: Endpoint) -> anthropic.Anthropic:
    return anthropic.Anthropic(http_client=httpx2.Client(**_LOOPBACK), **_options(endpoint))


def _options(endpoint: Endpoint) -> dict[str, Any]:
    """Outlay makes each call's span already."""
    return {"base_url": endpoint.url, "api_key": endpoint.token, "open_telemetry": False}
