"""Answers the Messages API for a tenant's token, within that tenant's cap."""

import functools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from outlay.engine.books.stops import Stop
from outlay.engine.outside import refusals
from outlay.engine.outside.passage import Client
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest
from outlay.errors import Busy
from outlay.proxy.api import MessagesApi, Payer
from outlay.runtime.dispatcher import Dispatcher
from outlay.runtime.shared_accounts import SharedAccounts
from outlay.runtime.supervisor import Supervisor
from outlay.service.public_text import public_text
from outlay_protocol.errors import OutlayError
from outlay_protocol.pulse import Pulse

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

_log = logging.getLogger("outlay")
_MISMATCH = re.compile(r"(?<=Messages API: )Expected .*?(?= - at |\.$)")
_JSON_NAMES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean"}


class TenantsApi(MessagesApi):
    async def _answer(self, *request: Any) -> None:
        try:
            await super()._answer(*request)
        except Refusal as refusal:
            refusal.args = (_MISMATCH.sub(_in_json_terms, public_text(str(refusal))),)
            raise


def _in_json_terms(mismatch: re.Match[str]) -> str:
    return re.sub(r"\w+", lambda word: _JSON_NAMES.get(word[0], word[0]), mismatch[0])


class TenantsCalls:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._accounts = functools.lru_cache(1)(SharedAccounts)
        """For the supervisor as it is now open."""
        self._under_way, self._one_ended, self._closing = 0, Pulse(), False

    async def finish(self) -> None:
        """Take no more, and wait for those under way, since a cut one costs its worst case."""
        self._closing = True
        await self._one_ended.until(lambda: not self._under_way)

    async def sign_in(self, token: str) -> tuple["Gateway", Payer] | None:
        with _explained():
            dispatcher = self._supervisor.dispatcher
            if not (tenant := await dispatcher.journal.tokens.tenant_of(token)):
                return None
            limits = [await dispatcher.journal.tenants.get(tenant)]
            if shared := self._supervisor.shared_tenants:
                limits.append(await shared.get(tenant))
        if not (caps := [each.usd for each in limits if each.usd is not None]):
            message = f"The tenant {tenant} has no cap, so its operator must set one first."
            raise Refusal(403, message)
        pay = functools.partial(self._pay, dispatcher, tenant, min(caps))
        return dispatcher.intake.services.gateway, pay

    async def _pay(
        self,
        dispatcher: Dispatcher,
        tenant: str,
        cap: float,
        request: OutsideRequest,
        client: Client,
    ) -> None:
        if not cap:
            raise refusals.stopped(Stop("tenant"))
        if self._closing:
            raise Refusal(503, "The server is shutting down: try again shortly.", may_pass=True)
        self._under_way += 1
        try:
            with _explained():
                await self._accounts(dispatcher).pay(tenant, cap, request, client)
        finally:
            self._under_way -= 1
            self._one_ended.send()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Busy as error:
        raise Refusal(503, str(error), may_pass=True) from error
    except OutlayError as error:
        # Its message may name the server's files, so it is for the operator alone.
        _log.error("A request failed: %s", error)
        raise Refusal(503, "The server can't take calls just now.", may_pass=True) from error
