"""The SDK client that the gateway uses."""

import inspect
import os
from typing import Any

import anthropic
import httpx2
from anthropic import BetaAutoResumeMiddleware, BetaRefusalFallbackMiddleware

from outlay.model.login import Login, custom_headers
from outlay.model.routes import MOST_CONNECTIONS, fits_a_header, is_web_address, unfit_to_connect
from outlay_protocol.errors import UsageError

_CONNECTIONS = httpx2.Limits(max_connections=MOST_CONNECTIONS)


def default_client(login: Login | None = None, *, on_asyncio: bool) -> anthropic.AsyncAnthropic:
    """A `login`'s key and address hold good even if the variables have changed since."""
    headers = login.custom_headers if login else custom_headers()
    stated: dict[str, Any] = {login.kind: login.key, "base_url": login.url} if login else {}
    # aiohttp parses in C, and its pool doesn't slow down as calls in flight multiply. But the SDK
    # can't send a login that is in the URL through it.
    by_aiohttp = on_asyncio and "@" not in os.environ.get("ANTHROPIC_BASE_URL", "")
    try:
        http = anthropic.DefaultAioHttpClient(limits=_CONNECTIONS) if by_aiohttp else None
        client = anthropic.AsyncAnthropic(http_client=http, default_headers=headers, **stated)
    except anthropic.CredentialsError as error:
        raise UsageError(f"No credentials were found: set ANTHROPIC_API_KEY. ({error})") from error
    except (anthropic.AnthropicError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
        raise unfit_to_connect(error) from error
    if not (client.api_key or client.auth_token or client.credentials):
        raise UsageError("There is no API key: set ANTHROPIC_API_KEY, or try `outlay demo`.")
    if not fits_a_header(client.api_key or client.auth_token or ""):
        raise UsageError(
            "The API key has a space or an odd character: set ANTHROPIC_API_KEY again."
        )
    return client


def tamed(client: Any) -> Any:
    """A copy that makes no request, and no span, that Outlay doesn't know of."""
    if not _is_async_client(client):
        raise UsageError(
            f"client must be one of the anthropic SDK's async clients, {_mistake(client)}."
        )
    url = client.base_url.copy_with(userinfo=b"")
    # No wait would mend this, unlike a server that is down.
    if not is_web_address(url):
        raise UsageError(f"{str(url)!r} is no http or https address: check ANTHROPIC_BASE_URL.")
    for layer in client.middleware:
        if isinstance(layer, BetaAutoResumeMiddleware | BetaRefusalFallbackMiddleware):
            raise UsageError(
                f"{type(layer).__name__} sends requests that can't be budgeted: leave it out."
            )
    return client.with_options(max_retries=0, open_telemetry=False)


def _is_async_client(client: Any) -> bool:
    """By its shape, so that a proxy for one will do."""
    return (
        inspect.iscoroutinefunction(getattr(client, "post", None))
        and isinstance(getattr(client, "base_url", None), httpx2.URL)
        and all(hasattr(client, name) for name in ("messages", "middleware", "with_options"))
    )


def _mistake(given: Any) -> str:
    """It names only classes, since the value may be a key, or hold one."""
    if isinstance(given, str | bytes):
        return "not a string: pass anthropic.AsyncAnthropic(api_key=..., base_url=...)"
    if inspect.isroutine(given):
        return "not a function: call it, and pass the client that it returns"
    cls = given if isinstance(given, type) else type(given)
    what = f"the class {cls.__name__}" if given is cls else f"an instance of {cls.__name__}"
    for base in cls.__mro__:
        if base.__name__ == "ScriptedModel":
            return f"not {what}: pass ScriptedModel(...).client()"
        name = "Async" + base.__name__.removeprefix("Async")
        if name.startswith("AsyncAnthropic") and hasattr(anthropic, name):
            return f"not {what}: pass anthropic.{name}(...)"
    return (
        f"not {what}: pass anthropic.AsyncAnthropic(...), with a base_url for any other server"
        " that has the Messages API"
    )


def is_plain(client: Any) -> bool:
    """Cloud clients rewrite the body and middleware may read it, so they need it as a dict."""
    return type(client) is anthropic.AsyncAnthropic and not client.middleware
