"""The only code that reaches the model. It sends one attempt, and says how it went."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import aiohttp
import anyio
import anyio.lowlevel
import anyio.to_thread
import httpx2

from outlay.model.abilities import Abilities
from outlay.model.direct import Direct
from outlay.model.failures import UNREADABLE, Failure
from outlay.model.login import plain_login
from outlay.model.outage import Outage
from outlay.model.passing import Outlet, Passing
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from outlay.model.routes import Broken, never_left
from outlay.money import prices
from outlay.money.prices import Price, Tariff, Tariffs
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line, well_formed

if TYPE_CHECKING:
    from outlay.model.sdk.sender import Sender

_SELLERS = {"anthropic": "anthropic", "aws.bedrock": "aws", "gcp.vertex_ai": "google"}


class Gateway:
    def __init__(self, client: Any, redactor: Redactor, *, on_asyncio: bool) -> None:
        login = plain_login() if client is None and on_asyncio else None

        def open_sdk() -> "Sender":
            from outlay.model.sdk.sender import Sender

            return Sender(client, login, redactor, on_asyncio=on_asyncio)

        self._redactor, self._open_sdk, self._opening = redactor, open_sdk, anyio.Lock()
        self._direct: Direct | None = None
        self._sdk: Sender | None = None
        self._was_redirected = False
        if login:
            self._direct, self._url = Direct(login), login.url
            redactor.learn([login.key])
        else:
            self._sdk = open_sdk()
            self._url = self._sdk.url
        self.provider = self._sdk.provider if self._sdk else "anthropic"
        """As the GenAI conventions name it."""
        self._tariffs: dict[tuple[str, Price | None], Tariff] = {}
        self._priced_at = 0
        self._abilities: dict[str, Abilities] = {}
        self._in_flight, self._turnstile = 0, anyio.Lock()
        self.outages: defaultdict[str, Outage] = defaultdict(Outage)
        """By model, since a rate limit or an overload is one model's."""

    def tariffs(self, stated: Callable[[str], Price | None]) -> Tariffs:
        """For a run that has `stated` the prices of some models."""
        return lambda model: self._tariff(model, stated(model))

    def _tariff(self, model: str, price: Price | None) -> Tariff:
        """As of this second, since some prices change with the date or the hour."""
        if self._priced_at != (now := int(time.time())):
            self._tariffs, self._priced_at = {}, now
        if (model, price) not in self._tariffs:
            regional = bool(self._sdk and self._sdk.is_regional)
            self._tariffs[model, price] = prices.tariff(
                model, price, _SELLERS[self.provider], regional
            )
        return self._tariffs[model, price]

    def abilities(self, model: str) -> Abilities:
        if model not in self._abilities:
            self._abilities[model] = Abilities(model)
        return self._abilities[model]

    async def aclose(self) -> None:
        for way in filter(None, [self._direct, self._sdk]):
            await way.aclose()

    async def load_sdk(self) -> "Sender":
        """The first time takes a second, and may raise `UsageError`."""
        if not self._sdk:
            async with self._opening:
                self._sdk = self._sdk or await anyio.to_thread.run_sync(self._open_sdk)
            await anyio.lowlevel.checkpoint_if_cancelled()  # The thread has held any cancel back.
        return self._sdk

    async def send(self, body: bytes, reply: Reply, silence: float) -> None:
        """Fill in `reply`. If this is cancelled, `reply` holds what was known by then."""
        await self._attempt(self._send(body, reply, silence), reply, silence)
        await self._leave_in_single_file()

    async def relay(self, passing: Passing, outlet: Outlet, reply: Reply, silence: float) -> None:
        """As `send`, for another program's request, whose response goes to `outlet`."""
        sdk = await self.load_sdk()
        await self._attempt(sdk.relay(passing, outlet, reply, silence), reply, silence)

    async def _send(self, body: bytes, reply: Reply, silence: float) -> None:
        if self._direct and not self._was_redirected:
            if await self._direct.send(body, reply, silence):
                return
            self._was_redirected = True  # The SDK knows what may follow a redirect.
        reply.billable = False
        sdk = await self.load_sdk()
        reply.billable = True
        await sdk.send(body, reply, silence)

    async def _attempt(self, sending: Awaitable[None], reply: Reply, silence: float) -> None:
        reply.billable = True
        self._in_flight += 1
        try:
            await sending
        except UsageError as error:
            reply.fail(Failure(str(error), "fatal"))
        except (Broken, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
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
        cause = error.__cause__ if isinstance(error, Broken) else error
        if never_left(cause) and not (reply.id or reply.begun or reply.counts.usage.prompt):
            reply.billable = False
            where = self._url.copy_with(userinfo=b"")
            message = f"Can't reach {where} ({cause}): check the network and ANTHROPIC_BASE_URL."
            return Failure(message, "passing", unreachable=True)
        if isinstance(cause, httpx2.TimeoutException | TimeoutError):
            return Failure(f"The server was silent for {silence:g} s.", "passing")
        return Failure(f"The connection broke: {cause!r}", "passing")
