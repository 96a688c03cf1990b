"""The only code that holds money and settles it. It knows accounts, and nothing of who uses them.

    with meter.open(worst_case, say_waiting) as hold:
        await hold.reserve(least, most)         # from the tenant's cap
        if await hold.place(ModelCalled(...)):  # in the ledger, and on disk
            ...                                 # only now may the call leave
        hold.settle(ModelReplied(...))

An account may have any number of holds open.
"""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import anyio.lowlevel

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop
from outlay.model.counts import Charge
from outlay.model.reply import Reply
from outlay.money.caps import Grant
from outlay.money.policy import Appetite
from outlay.money.quote import Quote
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.pulse import Pulse


class SharedCaps(Protocol):
    """Caps that other supervisors draw on too. Amounts are in nano-dollars."""

    async def reserve(
        self, tenant: str, hold: str, least: int, most: int, waiting: Callable[[], None]
    ) -> Grant:
        """However this ends, the hold must then be settled."""

    def settle(self, tenant: str, hold: str, cost: int) -> None: ...


class Meter:
    def __init__(self, recorder: Recorder, shared: SharedCaps | None = None) -> None:
        self.recorder, self.shared = recorder, shared
        self.promised = NOTHING
        """Granted, and not yet in the ledger."""
        self.changed = Pulse()
        self.cap_left: float = math.inf
        """The nano-dollars left of the tenant's cap, as last heard."""
        self.overrun: str | None = None
        """What is wrong, once a call has cost more than was held for it."""

    @contextmanager
    def open(self, most: Amount, waiting: Callable[[], None] = lambda: None) -> Iterator["Hold"]:
        """The run must have room for `most`. `waiting` is called if a cap is out of reach.

        Raises `Fatal` once any call has cost more than was held, even one that was cancelled.
        """
        self._stop_if_overrun()
        hold = Hold(self, Promise(self, most), waiting)
        try:
            yield hold
        finally:
            hold.close()
        self._stop_if_overrun()

    async def look_at_cap(self) -> None:
        """Bring `cap_left` up to date."""
        with self.open(NOTHING) as hold:
            await hold.reserve(0, 0)

    def _stop_if_overrun(self) -> None:
        if self.overrun:
            raise Fatal(self.overrun)


class Promise:
    """Keeps an amount from others until it is closed."""

    def __init__(self, meter: Meter, amount: Amount) -> None:
        self._meter, self._amount = meter, amount
        meter.promised += amount

    def close(self) -> None:
        self._meter.promised -= self._amount
        self._amount = NOTHING
        self._meter.changed.send()


class Hold:
    def __init__(self, meter: Meter, promise: Promise, waiting: Callable[[], None]) -> None:
        self._meter, self._recorder, self._waiting = meter, meter.recorder, waiting
        self._tenant = meter.recorder.state.tenant
        self._promise = promise
        self._shared_as: str | None = None
        self._reserved_as: str | None = None
        self._call: events.Held | None = None
        self._cost: Amount | None = None

    async def reserve(self, least: int, most: int) -> Grant:
        """What the tenant's caps allow of `most` nano-dollars. If refused, it may ask for less."""
        grant, log, shared = Grant(most), self._recorder.log, self._meter.shared
        if shared:
            self._shared_as = secrets.token_hex(8)
            grant = await shared.reserve(self._tenant, self._shared_as, least, most, self._waiting)
        # Skipped with no cap, to save a write. Storing the hold then shows if one has appeared.
        if grant.nano_usd is not None and log.tenant_is_capped:
            self._reserved_as = f"r{secrets.token_hex(8)}"
            here = await log.reserve(self._reserved_as, least, grant.nano_usd)
            grant = here if here.unspent is not None else here._replace(unspent=grant.unspent)
            if here.unspent is None:  # It has no cap after all, so nothing was set aside.
                self._reserved_as = None
        if grant.nano_usd is None:
            self._release(0)
        self._meter.cap_left = math.inf if grant.unspent is None else grant.unspent
        return grant

    async def reserve_output(self, appetite: Appetite, quote: Quote, output: int) -> int | None:
        """As much of `output` as the tenant's caps allow. None if others' holds are in the way."""
        least = max(appetite.least, min(appetite.wanted, output))
        while True:
            grant = await self.reserve(quote.worst(least).nano_usd, quote.worst(output).nano_usd)
            if grant.nano_usd is not None:
                return int(min(output, quote.output_for(grant.nano_usd)))
            if grant.may_free_up:
                return None
            least = int(min(least - 1, quote.output_for(grant.unspent or 0)))
            if least < appetite.least:
                raise Stop("tenant", needed=quote.worst(appetite.least))

    async def place(self, call: events.Held) -> bool:
        """Put the hold on record. False if the call may not leave: a cap has just been set."""
        call.reserved, self._reserved_as = self._reserved_as, None
        self._promise.close()
        self._call = self._recorder.emit(call)
        await self._recorder.commit()
        await self._recorder.log.confirm()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return bool(call.reserved) or not self._recorder.log.tenant_is_capped

    def settle(self, reply: events.Settled) -> None:
        self._recorder.emit(reply)
        self._cost = cost = reply.cost
        self._meter.cap_left -= cost.nano_usd
        if self._call and self._call.held.lacks(cost):
            self._meter.overrun = _overrun(self._call, cost)

    def close(self) -> None:
        """A hold that was placed and never settled is charged in full."""
        if self._call and self._cost is None:
            self.settle(_lost(self._call, "The call ended with no word of its cost."))
        self._release((self._cost or NOTHING).nano_usd)
        self._promise.close()

    def _release(self, cost: int) -> None:
        if self._meter.shared and self._shared_as:
            self._meter.shared.settle(self._tenant, self._shared_as, cost)
        if self._reserved_as:
            self._recorder.log.release(self._reserved_as)
        self._shared_as = self._reserved_as = None


def forfeit_holds(recorder: Recorder) -> None:
    """Charge in full each hold that a crash left open."""
    state = recorder.state
    still_open: list[events.Held] = [*state.calls_in_flight.values(), *state.fees_held.values()]
    for call in still_open:
        recorder.emit(_lost(call, "The supervisor stopped before the reply was recorded."))


def _overrun(call: events.Held, cost: Amount) -> str:
    held = call.held
    if isinstance(call, events.FeeHeld):
        return (
            f"{', '.join(dict.fromkeys(call.tools))} charged ${cost.usd:g} where at most"
            f" ${held.usd:g} was held, so the budget can't be kept: raise its max_usd."
        )
    return (
        f"The server reported more {held.lacks(cost)} than the most that the call should have cost"
        f" (${cost.usd:.4f} and {cost.tokens} tokens against ${held.usd:.4f} and"
        f" {held.tokens}), so the budget can't be kept: check the server."
    )


def _lost(call: events.Held, why: str) -> events.Settled:
    if isinstance(call, events.FeeHeld):
        return events.FeePaid(call.worker, call.seq, call.held, call.held.nano_usd)
    return events.ModelReplied(call.worker, call.seq, call.held, call.held.nano_usd, error=why)


def settlement(call: events.ModelCalled, reply: Reply, paid: Charge) -> events.ModelReplied:
    """Whether the reply is kept is for the caller to add."""
    return events.ModelReplied(
        call.worker,
        hold=call.seq,
        cost=paid.cost + Amount(paid.arrears),
        unconfirmed=paid.unconfirmed,
        usage=paid.usage,
        stop_reason=reply.stop_reason,
        response_id=reply.id,
        request_id=reply.request_id,
        error=reply.error,
        retryable=bool(reply.failure and reply.failure.retryable),
        content=reply.content,
    )
