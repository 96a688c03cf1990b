"""Keeps a worker's conversation in the cache while it waits for a tool, a child or a person."""

import contextlib
from typing import Literal

import anyio

from outlay.engine.books.stops import Stop
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import CACHE_SECONDS, Order, Payer
from outlay.engine.worker.retries import ONE_TOKEN
from outlay.model.request import Request
from outlay.money import policy
from outlay.money.ledger import Account
from outlay.money.prices import Tariff, Usage
from outlay_protocol.budget import Amount

_RENEW_AFTER = CACHE_SECONDS - 30
_RETRY_AFTER = 10.0


async def keep_warm(assignment: Assignment, payer: Payer) -> None:
    worker, given_up_on = assignment.worker, None
    turn = renewals = 0
    while True:
        while payer.busy or not payer.cached or payer.cached_at == given_up_on:
            await payer.ended.next().wait()
        cached_at = payer.cached_at
        await anyio.sleep_until(cached_at + _RENEW_AFTER)
        if payer.busy or payer.cached_at != cached_at:
            continue
        turn, renewals = worker.turns, 1 + renewals * (turn == worker.turns)
        # A worker that has made its claim will most likely not be called again.
        due = not worker.claim and worth_renewing(assignment.tariff, payer.cached, renewals)
        if due and await _renew(assignment, payer) == "later":
            renewals -= 1
            await anyio.sleep(_RETRY_AFTER)
        else:
            given_up_on = cached_at


def worth_renewing(tariff: Tariff, cached: int, renewals: int) -> bool:
    """Nobody knows how long the wait is, so renewals may cost half of what a miss would."""
    miss = tariff.cost(Usage(cache_write=cached)) - tariff.cost(Usage(cache_read=cached))
    return 2 * renewals * tariff.cost(Usage(cache_read=cached, output=1)) < miss


async def _renew(assignment: Assignment, payer: Payer) -> Literal["later"] | None:
    """Send the last request again, if nothing has to go short for it.

    It asks for one token rather than none, which some servers refuse and none can stream.
    """
    session, worker = assignment.session, assignment.worker
    request = Request.again(assignment.preamble, worker.conversation)
    quote, purse = payer.quote(request), assignment.purse("renewal")
    need, purse = quote.need(1), purse._replace(unspent=purse.unspent - purse.held)
    if policy.lacking(need, purse) or not _money_is_scarcest(session.state.ledger.run, need.likely):
        return None
    if session.paused or session.services.gateway.outages[request.model].wait:
        return "later"
    with contextlib.suppress(Stop):
        reply = await payer.attempt(Order(request, "renewal", ONE_TOKEN), quote, 1, worker.turns)
        if reply and reply.failure and reply.failure.retryable and not reply.billable:
            return "later"
    return None


def _money_is_scarcest(run: Account, renewal: Amount) -> bool:
    """A renewal saves money, but uses a step and a whole prompt's tokens."""
    used, limit = run.spent + renewal, run.limit
    others = max(used.tokens / limit.tokens, used.steps / limit.steps)
    return others <= used.nano_usd / limit.nano_usd
