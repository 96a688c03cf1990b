"""One attempt at a model call: price it, have the meter hold that, send it, and settle."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel
import msgspec
from msgspec.structs import replace

from outlay import events
from outlay.engine.books.meter import Hold, Meter, settlement
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal
from outlay.engine.books.treasury import Treasury
from outlay.engine.worker.assignment import Assignment
from outlay.model.abilities import Abilities
from outlay.model.blocks import text_of
from outlay.model.counts import Charge, uncounted
from outlay.model.outage import Outage
from outlay.model.reply import Reply
from outlay.model.request import CACHE_SECONDS, Request
from outlay.money.policy import Appetite
from outlay.money.prices import Usage
from outlay.money.quote import Quote
from outlay_protocol.pulse import Pulse
from outlay_protocol.uptime import uptime

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

_FINISHED = ("end_turn", "stop_sequence", "tool_use")


class Order(msgspec.Struct, frozen=True):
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
        self._draft, self._tenure = recorder.draft, recorder.log.tenure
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
        return Quote.expecting(tariff, request.most_input, request.likely_input, read, caching)

    async def attempt(self, order: Order, quote: Quote, output: int, turn: int) -> Reply | None:
        """The run must have room for it. None if the tenant's cap has none just now."""
        reply = Reply(
            order.request.history.call_ids, may_leave=lambda: uptime() < self._tenure.until
        )
        self.busy = True
        try:
            worst = quote.worst(output)
            with self.outage.attempt(reply), self._meter.open(worst, self.say_waiting) as hold:
                reply.max_tokens = await hold.reserve_output(order.appetite, quote, output) or 0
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
        tariff = self._assignment.tariffs(request.model)
        paid = reply.charge(quote, tariff, request.size, request.blocks)
        missed = uncounted(reply.counts.usage, quote.prompt, self._worker.room_for_thinking)
        return replace(paid, arrears=tariff.cost(Usage(output=missed)))


def _replied(
    call: events.ModelCalled, order: Order, reply: Reply, paid: Charge
) -> events.ModelReplied:
    kept = usable(reply, order.purpose)
    return replace(
        settlement(call, reply, paid),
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
