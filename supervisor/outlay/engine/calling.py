"""Pays for model calls: hold the worst case, send, settle, and retry while the budget allows."""

import itertools
from collections.abc import Sequence

import anyio
import anyio.lowlevel
import msgspec

from outlay import events
from outlay.engine.assignment import Assignment
from outlay.engine.seat import Seat
from outlay.engine.stops import Fatal, Stop
from outlay.model.reply import Failure, Reply
from outlay.model.request import Request, text_of
from outlay.money import policy
from outlay.money.prices import Usage
from outlay.store.tenants import Grant
from outlay_protocol.budget import NOTHING, Amount

_FINISHED = ("end_turn", "stop_sequence", "tool_use")
_FIRST_TENANT_WAIT, _LONGEST_TENANT_WAIT = 0.02, 1.0


class Caller:
    def __init__(self, assignment: Assignment, seat: Seat) -> None:
        self._assignment, self._seat = assignment, seat
        self._session, self._worker = assignment.session, assignment.worker
        self._gateway, self._tariff = assignment.session.services.gateway, assignment.tariff
        self._reserved = False
        self.max_tokens = 0
        """That of the latest attempt."""
        shared = self._session.services.shared_tenants
        self._tab = shared.tab(self._session.state.tenant, self._say_waiting) if shared else None

    def worst_case(self, request: Request, output: int) -> Amount:
        nano_usd = self._tariff.worst(request.most_input, output, caching=request.caching)
        return Amount(nano_usd, request.most_input + output, steps=1)

    async def wait_for_budget(self, request: Request, least_output: int) -> None:
        """Return with a seat, and with enough free for the request's worst case."""
        least, cached = self.worst_case(request, least_output), self._worker.conversation.cached
        as_read = self._tariff.cost(Usage(cache_read=cached))
        refund = self._tariff.worst(cached, 0, caching=True) - as_read
        await self._seat.wait_for_budget(least, refund)
        await self._seat.take()

    async def ask(
        self, request: Request, purpose: events.Purpose, least_output: int, sent: Sequence[str] = ()
    ) -> Reply:
        """One turn, of as many attempts as it takes. Raises `Stop` if one can't be afforded."""
        turn, notes_read = self._worker.turns + 1, len(self._worker.notes)
        for attempts in itertools.count(1):
            await self._gateway.until_calm()
            await self._session.until_unpaused()
            self.max_tokens = await self._afford(request, purpose, least_output)
            held = self.worst_case(request, self.max_tokens)
            hold = events.ModelCalled(
                self._worker.id, turn, purpose, request.model, self.max_tokens, held
            )
            reply = await self._attempt(request, hold, list(sent), notes_read)
            if (
                not reply.failure
                or (wait := self._gateway.backoff(reply.failure, attempts)) is None
            ):
                break
            if purpose == "work" and wait > self._assignment.seconds_left():
                raise Stop("deadline", reply.failure.message)
            await anyio.sleep(wait)
        return reply

    async def _attempt(
        self, request: Request, hold: events.ModelCalled, sent: list[str], notes_read: int
    ) -> Reply:
        reply = Reply()
        self._session.emit(hold)
        try:
            await self._session.commit()
            await anyio.lowlevel.checkpoint_if_cancelled()
            if self._session.recorder.log.tenant_is_capped and not self._reserved:
                reply.failure = Failure("The tenant has just been given a cap.", "passing")
            else:
                silence = self._session.settings.stream_timeout
                await self._gateway.send(request.body(hold.max_tokens), reply, silence)
        finally:
            cost, unconfirmed = self._cost(reply, hold)
            if self._tab:
                self._tab.settle(cost.nano_usd)
            kept = usable(reply, hold.purpose)
            self._session.emit(
                events.ModelReplied(
                    self._worker.id,
                    hold=hold.seq,
                    cost=cost,
                    unconfirmed=unconfirmed,
                    usage=reply.usage,
                    stop_reason=reply.stop_reason,
                    response_id=reply.id,
                    error=_error_of(reply),
                    retryable=bool(reply.failure and reply.failure.retryable),
                    content=[] if reply.stop_reason == "refusal" else reply.content,
                    kept=kept,
                    sent=sent if kept else [],
                    notes_read=notes_read,
                )
            )
        if part := hold.held.lacks(cost):
            raise Fatal(
                f"The server reported more {part} than the most that the call should have cost"
                f" (${cost.usd:.4f} and {cost.tokens} tokens against ${hold.held.usd:.4f} and"
                f" {hold.held.tokens}), so the budget can't be kept: check the server."
            )
        if reply.failure and reply.failure.kind == "fatal":
            raise Fatal(reply.failure.message)
        return reply

    def _cost(self, reply: Reply, hold: events.ModelCalled) -> tuple[Amount, int]:
        """What to charge, and how many nano-dollars of it are a worst case."""
        usage = reply.usage
        if not reply.billable:
            return NOTHING, 0
        if not usage.prompt:
            return hold.held, hold.held.nano_usd
        known = self._tariff.cost(usage)
        if reply.complete and reply.counted:
            return Amount(known, usage.prompt + usage.output, steps=1), 0
        output = max(usage.output, hold.max_tokens)
        worst = self._tariff.cost(msgspec.structs.replace(usage, output=output))
        known = self._tariff.cost(msgspec.structs.replace(usage, output=0))
        return Amount(worst, usage.prompt + output, steps=1), worst - known

    async def _afford(self, request: Request, purpose: events.Purpose, least_output: int) -> int:
        """Secure the call's worst case with the run and the tenant, and return its `max_tokens`."""
        least, wait = self.worst_case(request, least_output), _FIRST_TENANT_WAIT
        while True:
            if purpose == "work":
                await self.wait_for_budget(request, least_output)
            elif lacking := self._assignment.top_up(least, last_words=purpose == "wrap_up"):
                raise Stop(lacking)
            output = self._output_within(
                self._assignment.account.free, request, purpose, least_output
            )
            grant = await self._ask_tenant(least, self.worst_case(request, output))
            if grant.nano_usd is not None:
                return int(min(output, self._affordable(grant.nano_usd, request)))
            if not grant.may_free_up:
                raise Stop("tenant")
            if wait == _FIRST_TENANT_WAIT:
                self._say_waiting()
            await self._seat.leave()
            await anyio.sleep(wait)
            wait = min(2 * wait, _LONGEST_TENANT_WAIT)

    def _output_within(
        self, free: Amount, request: Request, purpose: events.Purpose, least: int
    ) -> int:
        room = min(self._affordable(free.nano_usd, request), free.tokens - request.most_input)
        if window := self._assignment.context_window:
            room = min(room, window - request.most_input)
        return policy.max_tokens(room, least, last_call=not request.caching and purpose == "work")

    def _affordable(self, nano_usd: int, request: Request) -> float:
        return self._tariff.affordable_output(nano_usd, request.most_input, caching=request.caching)

    def _say_waiting(self) -> None:
        self._session.emit(events.Waiting(self._worker.id, "tenant"))

    async def _ask_tenant(self, least: Amount, most: Amount) -> Grant:
        if self._tab:
            return await self._tab.reserve(least.nano_usd, most.nano_usd, self._ask_journal)
        return await self._ask_journal(least.nano_usd, most.nano_usd)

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
    if not reply.complete or reply.failure:
        return False
    if purpose != "work":  # Last words that were cut short are better than none.
        allowed = (*_FINISHED, "max_tokens") if purpose == "wrap_up" else _FINISHED
        return reply.stop_reason in allowed and bool(text_of(reply.content))
    visible = any(block["type"] in ("text", "tool_use") for block in reply.content)
    return reply.stop_reason in _FINISHED and visible and not reply.malformed


def _error_of(reply: Reply) -> str | None:
    if reply.failure:
        return reply.failure.message
    return None if reply.complete else "The call was interrupted."
