"""Answers the Messages API for a tenant's token, within that tenant's cap."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from outlay.engine.books.stops import Stop
from outlay.engine.outside import refusals
from outlay.engine.outside.passage import Client
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest
from outlay.errors import JournalAway
from outlay.proxy.api import Payer
from outlay.runtime.dispatcher import Dispatcher
from outlay.runtime.shared_accounts import SharedAccounts
from outlay.runtime.supervisor import Supervisor
from outlay_protocol.errors import OutlayError
from outlay_protocol.pulse import Pulse

_log = logging.getLogger("outlay")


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

    async def sign_in(self, token: str) -> Payer | None:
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
        return Payer(dispatcher.intake.services.gateway, pay)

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
    except OutlayError as error:
        # Its message may name the server's files and addresses, so it is for the operator alone.
        if not isinstance(error, JournalAway):  # That was logged as it began.
            _log.error("A request failed: %s", error)
        raise Refusal(503, "The server can't take calls just now.", may_pass=True) from error
