"""The only code that reaches the model. It sends one attempt, and says how it went."""

import dataclasses
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import anthropic
import anyio
import httpx2
import msgspec

from outlay.model.abilities import Abilities
from outlay.model.clients import default_client, never_left, tamed
from outlay.model.failures import TIMEOUTS, Failure, refusal
from outlay.model.outage import Outage
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from outlay.model.sse import EventReader
from outlay.money import prices
from outlay.money.prices import Price, Tariff, Tariffs
from outlay_protocol.text import one_line, well_formed

_CONNECT_TIMEOUT = 10.0
_CLOSING_SECONDS = 1.0
"""How long a stream gets to close once its reply is over. Some gateways only go on pinging."""
_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class Gateway:
    def __init__(self, client: Any, redactor: Redactor, *, on_asyncio: bool) -> None:
        self._owns_client = client is None
        self._client = tamed(default_client(on_asyncio=on_asyncio) if client is None else client)
        # Cloud clients rewrite the body and middleware may read it, so they need it as a dict.
        self._takes_bytes = (
            type(self._client) is anthropic.AsyncAnthropic and not self._client.middleware
        )
        # Given whole, so that the SDK doesn't join it afresh for every call.
        base = self._client.base_url
        self._messages_url = str(base.copy_with(path=f"{base.path.rstrip('/')}/v1/messages"))
        self._redactor = redactor
        redactor.learn(getattr(self._client, name, None) for name in _CREDENTIALS)
        self._tariffs: dict[tuple[str, Price | None], Tariff] = {}
        self._priced_at = 0
        self._abilities: dict[str, Abilities] = {}
        self.outages: defaultdict[str, Outage] = defaultdict(Outage)
        """By model, since a rate limit or an overload is one model's."""

    @property
    def provider(self) -> str:
        """As the GenAI conventions name it."""
        if isinstance(self._client, anthropic.AsyncAnthropicVertex):
            return "gcp.vertex_ai"
        bedrock = (anthropic.AsyncAnthropicBedrock, anthropic.AsyncAnthropicBedrockMantle)
        return "aws.bedrock" if isinstance(self._client, bedrock) else "anthropic"

    def tariffs(self, stated: Callable[[str], Price | None]) -> Tariffs:
        """For a run that has `stated` the prices of some models."""
        return lambda model: self._tariff(model, stated(model))

    def _tariff(self, model: str, price: Price | None) -> Tariff:
        """As of this second, since some prices change with the date or the hour."""
        if self._priced_at != (now := int(time.time())):
            self._tariffs, self._priced_at = {}, now
        if (model, price) not in self._tariffs:
            seller = {"aws.bedrock": "aws", "gcp.vertex_ai": "google"}.get(self.provider)
            regional = seller == "google" and self._client.region != "global"
            self._tariffs[model, price] = prices.tariff(
                model, price, seller or "anthropic", regional
            )
        return self._tariffs[model, price]

    def abilities(self, model: str) -> Abilities:
        if model not in self._abilities:
            self._abilities[model] = Abilities(model)
        return self._abilities[model]

    async def aclose(self) -> None:
        if self._owns_client:
            await self._client.close()

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        """Fill in `reply`. If this is cancelled, `reply` holds what was known by then."""
        timeout = httpx2.Timeout(silence, connect=_CONNECT_TIMEOUT)
        reply.billable = True
        try:
            with anyio.CancelScope() as reading:
                read = self._post if self._takes_bytes else self._create
                await read(body, reply, timeout, reading)
        except anthropic.APIStatusError as error:
            reply.request_id = _request_id(error.response)
            reply.fail(refusal(error.status_code, error.body, error.response.headers))
            reply.billable |= error.status_code in TIMEOUTS
        except anthropic.CredentialsError as error:
            reply.fail(Failure(f"The model's credentials don't work: {error}", "fatal"))
        except (anthropic.APIError, httpx2.HTTPError) as error:
            if not reply.over:
                reply.failure = self._broken(error, reply, silence)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            if not reply.over:
                reply.failure = Failure(f"The server's reply can't be read: {error!r}", "passing")
        finally:
            reply.finish()
        if not (reply.complete or reply.failure or reply.repeats):
            reply.failure = Failure("The stream ended before the reply did.", "passing")
        if reply.failure:
            # Masked before it is cut, since half a key would no longer be known.
            message = well_formed(one_line(self._redactor.text(reply.failure.message), 500))
            reply.failure = dataclasses.replace(reply.failure, message=message)

    async def _post(
        self, body: bytes, reply: Reply, timeout: httpx2.Timeout, reading: anyio.CancelScope
    ) -> None:
        response = await self._client.post(
            self._messages_url,
            cast_to=httpx2.Response,
            content=body,
            stream=True,
            options={"timeout": timeout, "headers": {"Content-Type": "application/json"}},
        )
        reply.request_id = _request_id(response)
        try:
            kind, stream = response.headers.get("content-type", ""), EventReader(reply.take)
            if kind.startswith(("application/json", "text/html")):
                return _take_unstreamed(await response.aread(), stream, reply)
            async for chunk in response.aiter_bytes():
                stream.feed(chunk)
                _hurry(reading, reply)
            return stream.close()
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _create(
        self, body: bytes, reply: Reply, timeout: httpx2.Timeout, reading: anyio.CancelScope
    ) -> None:
        stream = await self._client.messages.create(**msgspec.json.decode(body), timeout=timeout)
        reply.request_id = _request_id(stream.response)
        try:
            async for event in stream:
                reply.take(event.to_dict(warnings=False))
                _hurry(reading, reply)
        finally:
            with anyio.CancelScope(shield=True):
                await stream.close()

    def _broken(self, error: Exception, reply: Reply, silence: float) -> Failure:
        cause = error.__cause__ if isinstance(error, anthropic.APIError) else error
        if never_left(cause) and not (reply.id or reply.begun or reply.counts.usage.prompt):
            reply.billable = False
            where = self._client.base_url.copy_with(userinfo=b"")
            message = f"Can't reach {where} ({cause}): check the network and ANTHROPIC_BASE_URL."
            return Failure(message, "passing")
        if isinstance(cause, httpx2.TimeoutException):
            return Failure(f"The server was silent for {silence:g} s.", "passing")
        return Failure(f"The connection broke: {cause or error!r}", "passing")


def _take_unstreamed(body: bytes, stream: EventReader, reply: Reply) -> None:
    if body.lstrip().startswith(b"{"):
        reply.take(json.loads(body))
    elif body.lstrip().startswith(b"<"):
        problem = "The server sent a web page, not a reply: check ANTHROPIC_BASE_URL."
        reply.failure = Failure(problem, "passing")
    else:  # A stream under the wrong content type.
        stream.feed(body)
        stream.close()


def _hurry(reading: anyio.CancelScope, reply: Reply) -> None:
    if reply.over:
        if reading.deadline == math.inf:
            reading.deadline = anyio.current_time() + _CLOSING_SECONDS
    elif reply.repeats:
        reading.cancel()


def _request_id(response: httpx2.Response) -> str | None:
    names = ("request-id", "x-request-id", "x-amzn-requestid")
    return next((one_line(response.headers[n], 200) for n in names if n in response.headers), None)
