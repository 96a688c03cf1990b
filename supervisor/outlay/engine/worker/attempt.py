"""One attempt at a model call: price it, have the meter hold that, send it, and settle."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel

from outlay import events
from outlay.engine.books.meter import Hold, Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.worker.assignment import Assignment
from outlay.model.abilities import Abilities
from outlay.model.blocks import text_of
from outlay.model.counts import Charge, believable, charge, uncounted
from outlay.model.outage import Outage
from outlay.model.reply import Reply
from outlay.model.request import Request
from outlay.money.policy import Appetite
from outlay.money.prices import Usage
from outlay.money.quote import Quote
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.pulse import Pulse

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

CACHE_SECONDS = 300.0
"""From the start of the call that last used it."""
_FINISHED = ("end_turn", "stop_sequence", "tool_use")


@dataclass(frozen=True)
class Order:
    """A call that a worker wants made."""

    request: Request
    purpose: events.Purpose
    appetite: Appetite
    # These go on record with the reply.
    sent: Sequence[str] = ()
    notes_read: int = 0
    budget_told: int | None = None
    last_call: bool = False


class Attempts:
    """One worker's. Its conversation has one attempt in flight at most."""

    def __init__(
        self,
        assignment: Assignment,
        gateway: "Gateway",
        meter: Meter,
        treasury: Treasury,
        recorder: Recorder,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._gateway, self._meter, self._treasury = gateway, meter, treasury
        self._emit, self._settings = recorder.emit, recorder.state.settings
        self._draft = recorder.draft
        self.busy = False
        self.ended = Pulse()
        self.cached_at = anyio.current_time() - (time.time() - self._worker.cached_at)

    @property
    def outage(self) -> Outage:
        return self._gateway.outages[self._worker.model]

    @property
    def abilities(self) -> Abilities:
        return self._gateway.abilities(self._worker.model)

    @property
    def cached(self) -> int:
        """How many tokens of its conversation are likely to be in the cache."""
        conversation = self._worker.conversation
        warm = anyio.current_time() < self.cached_at + CACHE_SECONDS
        return conversation.cached if warm and conversation.counted_by == self._worker.model else 0

    def quote(self, request: Request) -> Quote:
        tariff, caching = self._assignment.tariffs(request.model), request.caching
        read = self.cached if caching and request.history.messages else 0
        rest = max(request.likely_input - read, 0)
        likely = Usage(cache_read=read, cache_write=rest) if caching else Usage(input=rest)
        refund = tariff.worst(request.most_input, 0, caching=caching) - tariff.cost(likely)
        return Quote(tariff, request.most_input, caching, max(refund, 0))

    async def attempt(self, order: Order, quote: Quote, output: int, turn: int) -> Reply | None:
        """The run must have room for it. None if the tenant's cap has none just now."""
        reply = Reply(order.request.history.call_ids)
        self.busy = True
        try:
            worst = quote.worst(output)
            with self.outage.attempt(reply), self._meter.open(worst, self.say_waiting) as hold:
                reply.max_tokens = await _within_cap(hold, order.appetite, quote, output)
                sent = reply.max_tokens and await self._send(hold, order, quote, reply, turn)
        finally:
            self.busy = False
            self.ended.send()
        if reply.failure and reply.failure.kind == "fatal":
            raise Fatal(reply.failure.message)
        return reply if sent else None

    def say_waiting(self) -> None:
        self._emit(events.Waiting(self._worker.id, "tenant"))

    async def _send(self, hold: Hold, order: Order, quote: Quote, reply: Reply, turn: int) -> bool:
        request, began = order.request, anyio.current_time()
        terms = turn, order.purpose, request.model, reply.max_tokens, quote.worst(reply.max_tokens)
        call = events.ModelCalled(self._worker.id, *terms)
        try:
            if not await hold.place(call):
                return False
            if order.purpose == "work" and self._assignment.writes_the_answer:
                self._draft.begin(call.seq)
                reply.on_text = self._draft.write
            reply.effort = self.abilities.effort(self._worker.agent.effort)
            body = request.body(reply.max_tokens, reply.effort)
            await self._gateway.send(body, reply, self._settings.stream_timeout)
        finally:
            paid = self._charge(request, quote, reply)
            hold.settle(_replied(call, order, reply, paid))
            self._treasury.settle_up(self._worker.id)
            if paid.usage.prompt > paid.usage.input:
                self.cached_at = began
        if paid.arrears:
            raise Fatal(
                "The server leaves the model's thinking out of its output counts, so the budget"
                " can't be kept: check the server."
            )
        return True

    def _charge(self, request: Request, quote: Quote, reply: Reply) -> Charge:
        if not reply.billable:
            return Charge(Usage(), NOTHING, 0)
        usage, tariff = reply.counts.usage, self._assignment.tariffs(request.model)
        window = tariff.context_window and max(tariff.context_window, quote.prompt)
        prompt = believable(usage.prompt, request.size, request.blocks, window)
        # Cut below its limit, with thinking that can't be seen, it may have written all of it.
        counted = reply.complete and reply.counts.final
        counted &= not (reply.thought and reply.stopped_short)
        output = counted and believable(usage.output, math.inf, lambda: reply.content, window)
        paid = charge(quote, reply.max_tokens, usage, tariff, prompt=prompt, output=output)
        missed = uncounted(usage, quote.prompt, self._worker.room_for_thinking) if prompt else 0
        return paid._replace(arrears=tariff.cost(Usage(output=missed)))


async def _within_cap(hold: Hold, appetite: Appetite, quote: Quote, output: int) -> int:
    """As much of `output` as the tenant grants, or 0 if other runs' holds are in the way."""
    least = max(appetite.least, min(appetite.wanted, output))
    while True:
        grant = await hold.reserve(quote.worst(least).nano_usd, quote.worst(output).nano_usd)
        if grant.nano_usd is not None:
            return int(min(output, quote.output_for(grant.nano_usd)))
        if grant.may_free_up:
            return 0
        least = int(min(least - 1, quote.output_for(grant.unspent or 0)))
        if least < appetite.least:
            raise Stop("tenant", needed=quote.worst(appetite.least))


def _replied(
    call: events.ModelCalled, order: Order, reply: Reply, paid: Charge
) -> events.ModelReplied:
    kept = usable(reply, order.purpose)
    return events.ModelReplied(
        call.worker,
        hold=call.seq,
        cost=paid.cost + Amount(paid.arrears),
        unconfirmed=paid.unconfirmed,
        usage=paid.usage,
        stop_reason=reply.stop_reason,
        response_id=reply.id,
        request_id=reply.request_id,
        error=_error_of(reply),
        retryable=bool(reply.failure and reply.failure.retryable),
        content=[] if reply.stop_reason == "refusal" else reply.content,
        kept=kept,
        sent=list(order.sent) if kept else [],
        notes_read=order.notes_read,
        budget_told=order.budget_told,
        last_call=order.last_call,
    )


def usable(reply: Reply, purpose: events.Purpose) -> bool:
    if not reply.complete or reply.failure or reply.repeats:
        return False
    said = bool(text_of(reply.content))
    calls = any(block["type"] == "tool_use" for block in reply.content)
    if purpose == "work":
        return reply.stop_reason in _FINISHED and (said or calls) and not reply.malformed
    # Last words that were cut short are better than none.
    allowed = (*_FINISHED, "max_tokens") if purpose == "wrap_up" else _FINISHED
    return reply.stop_reason in allowed and said and not calls


def _error_of(reply: Reply) -> str | None:
    if reply.failure:
        return reply.failure.message
    if reply.repeats:
        return "The reply only repeated itself, and was cut off."
    return None if reply.complete else "The call was interrupted."
