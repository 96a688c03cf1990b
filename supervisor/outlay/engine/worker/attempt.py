"""Pays for one attempt at a model call: hold the worst case, send, and settle."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import anyio
import anyio.lowlevel

from outlay import events
from outlay.concurrency import Pulse
from outlay.engine.books.stops import Fatal, Stop
from outlay.engine.worker.assignment import Assignment
from outlay.model.counts import Charge, believable, charge, uncounted
from outlay.model.reply import Reply
from outlay.model.request import Request, text_of
from outlay.money.policy import Appetite
from outlay.money.prices import Usage
from outlay.money.quote import Quote
from outlay.store.tenants import Grant
from outlay_protocol.budget import NOTHING, Amount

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


class Payer:
    """One worker's, which has one attempt in flight at most."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._session, self._worker = assignment.session, assignment.worker
        self._gateway, self._treasury = self._session.services.gateway, self._session.treasury
        shared = self._session.services.shared_tenants
        self._tab = shared.tab(self._session.state.tenant, self.say_waiting) if shared else None
        self._reserved = False
        self.busy = False
        self.ended = Pulse()
        self.cached_at = anyio.current_time() - (time.time() - self._worker.cached_at)
        self.cap_left: float = math.inf
        """Of the tenant's cap, as last heard."""

    @property
    def cached(self) -> int:
        """How many tokens of its conversation are likely to be in the cache."""
        warm = anyio.current_time() < self.cached_at + CACHE_SECONDS
        return self._worker.conversation.cached if warm else 0

    def quote(self, request: Request) -> Quote:
        tariff, caching = self._assignment.tariff, request.caching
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
            with self._gateway.outages[order.request.model].attempt(reply):
                with self._treasury.promise(quote.worst(output)):
                    reply.max_tokens = await self._within_cap(order.appetite, quote, output)
                sent = reply.max_tokens and await self._send(order, quote, reply, turn)
        finally:
            self.busy = False
            self.ended.send()
        return reply if sent else None

    def say_waiting(self) -> None:
        self._session.emit(events.Waiting(self._worker.id, "tenant"))

    async def _send(self, order: Order, quote: Quote, reply: Reply, turn: int) -> bool:
        session, request, began = self._session, order.request, anyio.current_time()
        held = quote.worst(reply.max_tokens)
        terms = turn, order.purpose, request.model, reply.max_tokens, held
        session.emit(hold := events.ModelCalled(self._worker.id, *terms))
        try:
            await session.commit()
            await anyio.lowlevel.checkpoint_if_cancelled()
            if session.recorder.log.tenant_is_capped and not self._reserved:
                return False  # The cap is new, and this hold hasn't been checked against it.
            reply.effort = self._gateway.abilities(request.model).effort(session.settings.effort)
            body = request.body(reply.max_tokens, reply.effort)
            await self._gateway.send(body, reply, session.settings.stream_timeout)
        finally:
            usage, cost, _, arrears = charged = self._charge(request, quote, reply)
            self._settle(order, hold, reply, charged)
            if usage.prompt > usage.input:
                self.cached_at = began
        if arrears:
            raise Fatal(
                "The server leaves the model's thinking out of its output counts, so the budget"
                " can't be kept: check the server."
            )
        if part := held.lacks(cost):
            raise Fatal(
                f"The server reported more {part} than the most that the call should have cost"
                f" (${cost.usd:.4f} and {cost.tokens} tokens against ${held.usd:.4f} and"
                f" {held.tokens}), so the budget can't be kept: check the server."
            )
        if reply.failure and reply.failure.kind == "fatal":
            raise Fatal(reply.failure.message)
        return True

    def _charge(self, request: Request, quote: Quote, reply: Reply) -> Charge:
        if not reply.billable:
            return Charge(Usage(), NOTHING, 0)
        usage, tariff = reply.counts.usage, self._assignment.tariff
        window = tariff.context_window and max(tariff.context_window, quote.prompt)
        prompt = believable(usage.prompt, request.size, request.blocks, window)
        # Cut below its limit, with thinking that can't be seen, it may have written all of it.
        counted = reply.complete and reply.counts.final
        counted &= not (reply.thought and reply.stopped_short)
        output = counted and believable(usage.output, math.inf, lambda: reply.content, window)
        paid = charge(quote, reply.max_tokens, usage, tariff, prompt=prompt, output=output)
        missed = uncounted(usage, quote.prompt, self._worker.room_for_thinking) if prompt else 0
        return paid._replace(arrears=tariff.cost(Usage(output=missed)))

    def _settle(self, order: Order, hold: events.ModelCalled, reply: Reply, paid: Charge) -> None:
        cost = paid.cost + Amount(paid.arrears)
        if self._tab:
            self._tab.settle(cost.nano_usd)
        self.cap_left -= cost.nano_usd
        kept = usable(reply, order.purpose)
        self._session.emit(
            events.ModelReplied(
                self._worker.id,
                hold=hold.seq,
                cost=cost,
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
            )
        )
        self._treasury.settle_up(self._worker.id)

    async def _within_cap(self, appetite: Appetite, quote: Quote, output: int) -> int:
        """As much of `output` as the tenant grants, or 0 if other runs' holds are in the way."""
        least = max(appetite.least, min(appetite.wanted, output))
        while True:
            grant = await self._ask_tenant(
                quote.worst(least).nano_usd, quote.worst(output).nano_usd
            )
            self.cap_left = math.inf if grant.unspent is None else grant.unspent
            if grant.nano_usd is not None:
                return int(min(output, quote.output_for(grant.nano_usd)))
            if grant.may_free_up:
                return 0
            least = int(min(least - 1, quote.output_for(grant.unspent or 0)))
            if least < appetite.least:
                raise Stop("tenant", needed=quote.worst(appetite.least))

    async def _ask_tenant(self, least: int, most: int) -> Grant:
        if self._tab:
            return await self._tab.reserve(least, most, self._ask_journal)
        return await self._ask_journal(least, most)

    async def _ask_journal(self, least: int, most: int) -> Grant:
        log, state = self._session.recorder.log, self._session.state
        # Skipped with no cap, to save a write. Storing the hold then shows if one has appeared.
        self._reserved = log.tenant_is_capped
        if not self._reserved:
            return Grant(most)
        reserve = self._session.services.journal.tenants.reserve
        terms = state.tenant, state.id, self._worker.id, least, most
        return await log.write(lambda connection: reserve(connection, *terms), durable=False)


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
