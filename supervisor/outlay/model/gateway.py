"""The only code that reaches the model. It sends one attempt, and says how it went."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import anthropic
import anyio
import httpx2

from outlay.model.abilities import Abilities
from outlay.model.clients import default_client, never_left, tamed
from outlay.model.failures import UNREADABLE, Failure
from outlay.model.outage import Outage
from outlay.model.passing import Outlet, Passing
from outlay.model.redaction import Redactor
from outlay.model.relay import Relay
from outlay.model.reply import Reply
from outlay.model.routes import route_for, take_refusal
from outlay.money import prices
from outlay.money.prices import Price, Tariff, Tariffs
from outlay_protocol.text import one_line, well_formed

_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class Gateway:
    def __init__(self, client: Any, redactor: Redactor, *, on_asyncio: bool) -> None:
        self._owns_client = client is None
        self._client = tamed(default_client(on_asyncio=on_asyncio) if client is None else client)
        self._route = route_for(self._client, own=self._owns_client, on_asyncio=on_asyncio)
        self._relay, self._redactor = Relay(self._client, redactor), redactor
        redactor.learn(getattr(self._client, name, None) for name in _CREDENTIALS)
        self._tariffs: dict[tuple[str, Price | None], Tariff] = {}
        self._priced_at = 0
        self._abilities: dict[str, Abilities] = {}
        self._in_flight, self._turnstile = 0, anyio.Lock()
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
        await self._route.aclose()
        if self._owns_client:
            await self._client.close()

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        """Fill in `reply`. If this is cancelled, `reply` holds what was known by then."""
        await self._attempt(self._route.send(body, reply, silence), reply, silence)
        await self._leave_in_single_file()

    async def relay(self, passing: Passing, outlet: Outlet, reply: Reply, silence: float) -> None:
        """As `send`, for another program's request, whose response goes to `outlet`."""
        await self._attempt(self._relay.send(passing, outlet, reply, silence), reply, silence)

    async def _attempt(self, sending: Awaitable[None], reply: Reply, silence: float) -> None:
        reply.billable = True
        self._in_flight += 1
        try:
            await sending
        except anthropic.APIStatusError as error:
            take_refusal(error.status_code, error.body, error.response.headers, reply)
        except anthropic.CredentialsError as error:
            reply.fail(Failure(f"The model's credentials don't work: {error}", "fatal"))
        except (anthropic.APIError, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
            if not reply.over:
                reply.failure = self._broken(error, reply, silence)
        except UNREADABLE as error:
            if not reply.over:
                reply.failure = Failure(f"The server's reply can't be read: {error!r}", "passing")
        finally:
            self._in_flight -= 1
            reply.finish()
        if not (reply.complete or reply.failure or reply.repeats):
            reply.failure = Failure("The stream ended before the reply did.", "passing")
        if reply.failure:
            # Masked before it is cut, since half a key would no longer be known.
            message = well_formed(one_line(self._redactor.text(reply.failure.message), 500))
            reply.failure = dataclasses.replace(reply.failure, message=message)

    async def _leave_in_single_file(self) -> None:
        """Let one reply go on at each trip round the event loop.

        Replies that came together would otherwise take each step of their next turn together. No
        request would leave until all were ready to, and the process would then have nothing to do.
        """
        if self._in_flight or self._turnstile.locked():
            async with self._turnstile:
                pass

    def _broken(self, error: Exception, reply: Reply, silence: float) -> Failure:
        cause = error.__cause__ if isinstance(error, anthropic.APIError) else error
        if never_left(cause) and not (reply.id or reply.begun or reply.counts.usage.prompt):
            reply.billable = False
            where = self._client.base_url.copy_with(userinfo=b"")
            message = f"Can't reach {where} ({cause}): check the network and ANTHROPIC_BASE_URL."
            return Failure(message, "passing", unreachable=True)
        if isinstance(cause, httpx2.TimeoutException | TimeoutError):
            return Failure(f"The server was silent for {silence:g} s.", "passing")
        return Failure(f"The connection broke: {cause or error!r}", "passing")
