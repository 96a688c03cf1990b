"""The only code that reaches the model. It sends one attempt, and says how it went."""

import email.utils
import json
import math
import random
import time
from typing import Any

import anthropic
import anyio
import httpx2
import msgspec

from outlay.model.clients import default_client, never_left, tamed
from outlay.model.reply import Failure, Reply
from outlay.money import prices
from outlay.money.prices import Price, Tariff
from outlay_protocol.text import one_line, well_formed

MOST_ATTEMPTS = 8
_ATTEMPTS_IF_NEVER_REACHED = 3
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 30.0
_CONNECT_TIMEOUT = 10.0
_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
_FIXES = {
    401: "check ANTHROPIC_API_KEY",
    402: "check the account's billing",
    403: "check what the key may use",
    404: "check the model's name and ANTHROPIC_BASE_URL",
}


class Gateway:
    def __init__(self, client: Any, *, on_asyncio: bool) -> None:
        self._owns_client = client is None
        self._client = tamed(default_client(on_asyncio=on_asyncio) if client is None else client)
        # Cloud clients rewrite the body and middleware may read it, so they need it as a dict.
        self._takes_bytes = (
            type(self._client) is anthropic.AsyncAnthropic and not self._client.middleware
        )
        # Given whole, so that the SDK doesn't join it afresh for every call.
        base = self._client.base_url
        self._messages_url = str(base.copy_with(path=f"{base.path.rstrip('/')}/v1/messages"))
        held = (getattr(self._client, name, None) for name in _CREDENTIALS)
        # A short placeholder, as local servers take, is no secret and may be an ordinary word.
        self._secrets = [value for value in held if isinstance(value, str) and len(value) >= 12]
        self._tariffs: dict[tuple[str, Price | None], Tariff] = {}
        self._calm_at = -math.inf
        self._ever_reached = False

    @property
    def provider(self) -> str:
        """As the GenAI conventions name it."""
        if isinstance(self._client, anthropic.AsyncAnthropicVertex):
            return "gcp.vertex_ai"
        bedrock = (anthropic.AsyncAnthropicBedrock, anthropic.AsyncAnthropicBedrockMantle)
        return "aws.bedrock" if isinstance(self._client, bedrock) else "anthropic"

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def tariff(self, model: str, price: Price | None) -> Tariff:
        if (model, price) not in self._tariffs:
            seller = {"aws.bedrock": "aws", "gcp.vertex_ai": "google"}.get(self.provider)
            regional = seller == "google" and self._client.region != "global"
            self._tariffs[model, price] = prices.tariff(
                model, price, seller or "anthropic", regional
            )
        return self._tariffs[model, price]

    async def aclose(self) -> None:
        if self._owns_client:
            await self._client.close()

    async def until_calm(self) -> None:
        """A rate limit that one worker met holds back all of them."""
        while (wait := self._calm_at - anyio.current_time()) > 0:
            await anyio.sleep(wait + random.uniform(0, min(wait, 1.0) / 4))

    def backoff(self, failure: Failure, attempts: int) -> float | None:
        """How long to wait before the next attempt, or None if there should be none."""
        misconfigured = failure.kind == "unreachable" and not self._ever_reached
        most = _ATTEMPTS_IF_NEVER_REACHED if misconfigured else MOST_ATTEMPTS
        if not failure.retryable or attempts >= most:
            return None
        longest = min(_FIRST_BACKOFF * 2 ** (attempts - 1), _LONGEST_BACKOFF)
        return max(failure.retry_after, random.uniform(longest / 2, longest))

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        """Fill in `reply`. If this is cancelled, `reply` holds what was known by then."""
        timeout = httpx2.Timeout(silence, connect=_CONNECT_TIMEOUT)
        reply.billable = True
        try:
            await (self._post if self._takes_bytes else self._create)(body, reply, timeout)
        except anthropic.APIStatusError as error:
            status = error.status_code
            reply.billable = not (status == 529 or (400 <= status < 500 and status != 408))
            reply.failure = self._refusal(error)
        except anthropic.CredentialsError as error:
            reply.billable = False
            reply.failure = Failure(f"The model's credentials don't work: {error}", "fatal")
        except (anthropic.APIError, httpx2.HTTPError) as error:
            reply.failure = self._broken(error, reply, silence)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reply.failure = Failure(f"The server's reply can't be read: {error!r}", "passing")
        if not reply.complete and not reply.failure:
            reply.failure = Failure("The stream ended before the reply did.", "passing")
        if reply.failure:
            message = well_formed(one_line(self.redact(reply.failure.message), 500))
            reply.failure = Failure(message, reply.failure.kind, reply.failure.retry_after)

    async def _post(self, body: bytes, reply: Reply, timeout: httpx2.Timeout) -> None:
        response = await self._client.post(
            self._messages_url,
            cast_to=httpx2.Response,
            content=body,
            stream=True,
            options={"timeout": timeout, "headers": {"Content-Type": "application/json"}},
        )
        self._ever_reached = True
        try:
            # Each event is one `data:` line. The SDK's general reader costs several times as much.
            unfinished = b""
            async for chunk in response.aiter_bytes():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                        reply.take(json.loads(line[5:].decode()))
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _create(self, body: bytes, reply: Reply, timeout: httpx2.Timeout) -> None:
        stream = await self._client.messages.create(**msgspec.json.decode(body), timeout=timeout)
        self._ever_reached = True
        try:
            async for event in stream:
                reply.take(event.to_dict(warnings=False))
        finally:
            with anyio.CancelScope(shield=True):
                await stream.close()

    def _broken(self, error: Exception, reply: Reply, silence: float) -> Failure | None:
        if reply.complete:
            return reply.failure
        cause = error.__cause__ if isinstance(error, anthropic.APIError) else error
        if never_left(cause) and not reply.usage.prompt:
            reply.billable = False
            where = self._client.base_url.copy_with(userinfo=b"")
            message = f"Can't reach {where} ({cause}): check the network and ANTHROPIC_BASE_URL."
            return Failure(message, "unreachable")
        if isinstance(cause, httpx2.TimeoutException):
            return Failure(f"The server was silent for {silence:g} s.", "passing")
        return Failure(f"The connection broke: {cause or error!r}", "passing")

    def _refusal(self, error: anthropic.APIStatusError) -> Failure:
        status, said = error.status_code, str(error.api_message or error.message).rstrip(".")
        message = f"The model's server answered {status} ({one_line(said, 300)})"
        if error.error_code == "enforced_spend_limit_reached":
            return Failure(f"{message}: raise the account's spend limit.", "fatal")
        if status in _FIXES:
            return Failure(f"{message}: {_FIXES[status]}.", "fatal")
        too_long = any(words in said for words in ("too long", "context size", "context window"))
        if status == 413 or (status == 400 and too_long):
            return Failure(f"{message}.", "too_long")
        passing = status in (200, 408, 409, 429) or status >= 500
        if not passing or error.response.headers.get("x-should-retry") == "false":
            return Failure(f"{message}.", "request")
        wait = _retry_after(error.response.headers)
        if status == 429:
            self._calm_at = max(self._calm_at, anyio.current_time() + (wait or _FIRST_BACKOFF))
        return Failure(f"{message}.", "passing", wait)


def _retry_after(headers: httpx2.Headers) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            date = email.utils.parsedate_tz(headers.get(name, ""))
            seconds = email.utils.mktime_tz(date) - time.time() if date else 0.0
        if 0 < seconds < math.inf:
            return seconds
    return 0.0
