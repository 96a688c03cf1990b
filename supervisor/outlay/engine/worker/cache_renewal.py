"""Keeps a worker's conversation in the cache while it waits for a tool, a child or a person."""

import contextlib
from collections.abc import AsyncIterator
from typing import Literal, Self

import anyio
from msgspec.structs import replace

from outlay.concurrency import task_group
from outlay.engine.books.clock import Clock
from outlay.engine.books.controls import Controls
from outlay.engine.books.stops import Stop
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Attempts, Order
from outlay.engine.worker.retries import ONE_TOKEN
from outlay.model.request import CACHE_SECONDS, Request
from outlay.money import policy
from outlay.money.ledger import Account
from outlay.money.prices import Tariff, Usage
from outlay_protocol.budget import Amount

_RENEW_AFTER = CACHE_SECONDS - 30
_RETRY_AFTER = 10.0


class CacheRenewal(anyio.AsyncContextManagerMixin):
    def __init__(
        self, assignment: Assignment, attempts: Attempts, controls: Controls, clock: Clock
    ) -> None:
        self._assignment, self._attempts = assignment, attempts
        self._controls, self._clock = controls, clock

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with task_group() as renewing:
            renewing.start_soon(self._keep_warm)
            yield self
            if self._attempts.busy:  # A renewal that was cut short would be charged its worst case.
                with self._clock.move_on_at(self._assignment.wrap_up_by):
                    await self._attempts.ended.until(lambda: not self._attempts.busy)
            renewing.cancel_scope.cancel()

    async def _keep_warm(self) -> None:
        assignment, attempts = self._assignment, self._attempts
        worker, given_up_on = assignment.worker, None
        turn = renewals = 0
        while True:
            while attempts.busy or not attempts.cached or attempts.cached_at == given_up_on:
                await attempts.ended.next().wait()
            cached_at = attempts.cached_at
            await anyio.sleep_until(cached_at + _RENEW_AFTER)
            if attempts.busy or attempts.cached_at != cached_at:
                continue
            turn, renewals = worker.turns, 1 + renewals * (turn == worker.turns)
            # A worker that has made its claim will most likely not be called again.
            due = not worker.claim and worth_renewing(assignment.tariff, attempts.cached, renewals)
            if due and await self._renew() == "later":
                renewals -= 1
                await anyio.sleep(_RETRY_AFTER)
            else:
                given_up_on = cached_at

    async def _renew(self) -> Literal["later"] | None:
        """Send the last request again, if nothing has to go short for it.

        It asks for one token rather than none, which some servers refuse and none can stream.
        """
        assignment, attempts = self._assignment, self._attempts
        worker, (*_, run) = assignment.worker, assignment.account.lineage()
        request = Request.again(assignment.preamble, worker.conversation)
        quote, purse = attempts.quote(request), assignment.purse("renewal")
        need, purse = quote.need(1), replace(purse, unspent=purse.unspent - purse.held)
        if policy.lacking(need, purse) or not _money_is_scarcest(run, need.likely):
            return None
        if self._controls.paused or attempts.outage.wait:
            return "later"
        with contextlib.suppress(Stop):
            reply = await attempts.attempt(
                Order(request, "renewal", ONE_TOKEN), quote, 1, worker.turns
            )
            if reply and reply.failure and reply.failure.retryable and not reply.billable:
                return "later"
        return None


def worth_renewing(tariff: Tariff, cached: int, renewals: int) -> bool:
    """Nobody knows how long the wait is, so renewals may cost half of what a miss would."""
    miss = tariff.cost(Usage(cache_write=cached)) - tariff.cost(Usage(cache_read=cached))
    return 2 * renewals * tariff.cost(Usage(cache_read=cached, output=1)) < miss


def _money_is_scarcest(run: Account, renewal: Amount) -> bool:
    """A renewal saves money, but uses a step and a whole prompt's tokens."""
    used, limit = run.spent + renewal, run.limit
    others = max(used.tokens / limit.tokens, used.steps / limit.steps)
    return others <= used.nano_usd / limit.nano_usd
