"""Gets a worker its reply: waits until the call can be made, and tries again when that may help."""

from collections.abc import Callable

import anyio
from msgspec.structs import replace

from outlay import events
from outlay.engine.books.controls import Controls
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury, refusal
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Attempts, Order
from outlay.engine.worker.fallback import Fallback
from outlay.engine.worker.process_slot import ProcessSlot
from outlay.model.blocks import text_blocks
from outlay.model.failures import Failure
from outlay.model.outage import Outage, backoff
from outlay.model.reply import Reply
from outlay.model.request import Conversation, Preamble, Request
from outlay.money import policy
from outlay.money.policy import Appetite
from outlay.money.quote import Quote

MOST_CHARGED_ATTEMPTS = 8
ONE_TOKEN = Appetite(1, 1, 1, 1)
_FIRST_TENANT_WAIT, _LONGEST_TENANT_WAIT = 0.02, 1.0
_LONGEST_WAIT_IN_SLOT = 5.0


class Retries:
    def __init__(
        self,
        assignment: Assignment,
        attempts: Attempts,
        fallback: Fallback,
        slot: ProcessSlot,
        treasury: Treasury,
        controls: Controls,
        recorder: Recorder,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._attempts, self._fallback = attempts, fallback
        self._slot, self._treasury, self._controls = slot, treasury, controls
        self._emit, self._clock = recorder.emit, recorder.clock
        self._crowded: tuple[Conversation, int] | None = None
        """The most output that the server has room for, after that conversation."""

    async def ask(self, compose: Callable[[], Order]) -> Reply:
        """One turn, of as many attempts as it takes. Raises `Stop` if one can't be afforded.

        The order is composed again after each wait, so that what the model is told is up to date.
        """
        turn, failures, charged = self._worker.turns + 1, 0, 0
        while True:
            order, reply = await self._attempt(compose, turn)
            if not (failure := reply.failure):
                if order.purpose != "probe":
                    return reply
            elif failure.retryable:
                failures += 1
                charged += reply.billable and order.purpose != "probe"
                if charged >= MOST_CHARGED_ATTEMPTS:
                    return reply
                await self._sit_out(failure, max(backoff(failures), self._outage.wait))
            elif not self._adjust(order.request, reply, failure) and order.purpose != "probe":
                return reply

    def most_output(self, request: Request) -> int:
        """What the model can write after this request, whatever the budget."""
        most = self._attempts.abilities.most_output
        if window := self._assignment.context_window:
            most = min(most, window - request.likely_input)
        if self._crowded and self._crowded[0] is request.history:
            most = min(most, self._crowded[1])
        return max(most, policy.LEAST_OUTPUT)

    async def _attempt(self, compose: Callable[[], Order], turn: int) -> tuple[Order, Reply]:
        wait = _FIRST_TENANT_WAIT
        while True:
            order, quote, output = await self._until_ready(compose)
            if reply := await self._attempts.attempt(order, quote, output, turn):
                return order, reply
            if wait == _FIRST_TENANT_WAIT:
                self._attempts.say_waiting()
            await self._slot.leave()
            await anyio.sleep(wait)
            wait = min(2 * wait, _LONGEST_TENANT_WAIT)

    async def _until_ready(self, compose: Callable[[], Order]) -> tuple[Order, Quote, int]:
        """Return, with the call's `max_tokens`, at a moment when nothing is in its way."""
        await self._slot.give_way()
        first_in_line = False
        while True:
            order = self._probe() if self._outage.costly else compose()
            quote, works = self._attempts.quote(order.request), order.purpose == "work"
            need, purse = quote.need(order.appetite.least), self._assignment.purse(order.purpose)
            behind, first_in_line = self._treasury.has_line and not first_in_line, False
            if self._controls.held_back:
                await self._controls.until_let_go()
            elif self._attempts.busy:
                await self._attempts.ended.next().wait()
            elif self._outage.failure and self._outage.wait:
                await self._sit_out(self._outage.failure)
            elif works and not policy.may_go(need, purse):
                await self._assignment.wait_for_budget(need, self._slot.leave)
            elif not works and (stop := refusal(need, purse)):
                raise stop
            elif works and not self._slot.taken:
                await self._slot.take()
            elif behind or not (output := self._max_tokens(order, quote, purse)):
                await self._wait_for_room(order, quote)
                first_in_line = True
            else:
                return order, quote, output

    def _max_tokens(self, order: Order, quote: Quote, purse: policy.Purse) -> int | None:
        appetite = order.appetite
        most = min(appetite.most, self.most_output(order.request))
        enough = 0 if self._assignment.short_of_time else appetite.enough
        return policy.max_tokens(quote, replace(appetite, enough=enough, most=most), purse)

    async def _wait_for_room(self, order: Order, quote: Quote) -> None:
        def has_room() -> bool:
            return bool(self._max_tokens(order, quote, self._assignment.purse(order.purpose)))

        await self._treasury.wait_for_room(self._worker.id, has_room)

    async def _sit_out(self, failure: Failure, own_wait: float = 0.0) -> None:
        """Wait until a call may leave, and for `own_wait` at least."""
        if not (until_fallback := self._fallback.for_outage()):
            return
        seconds_left = self._assignment.latest - self._clock.now()
        if min(self._outage.asked_wait, until_fallback) > max(seconds_left, _LONGEST_WAIT_IN_SLOT):
            wait = f"It asks for a wait of {self._outage.asked_wait:.0f} s."
            raise Stop("deadline", f"{failure.message} {wait}")
        self._emit(events.Waiting(self._worker.id, "model", failure.message))
        with self._assignment.held_up():
            if max(own_wait, self._outage.wait) > _LONGEST_WAIT_IN_SLOT:
                await self._slot.leave()
            with anyio.move_on_after(until_fallback):
                await self._outage.sit_out(own_wait)

    def _adjust(self, request: Request, reply: Reply, failure: Failure) -> bool:
        """Whether the request was refused for something that the next attempt will leave out."""
        least = policy.USEFUL_OUTPUT if request.history.messages else policy.LEAST_OUTPUT
        if failure.kind == "crowded" and reply.max_tokens > least:
            self._crowded = request.history, max(reply.max_tokens // 2, least)
            return True
        return self._attempts.abilities.learn(failure, reply.max_tokens, reply.effort)

    @property
    def _outage(self) -> Outage:
        return self._attempts.outage

    def _probe(self) -> Order:
        bare = Preamble(self._worker.model, "Reply with one word.")
        return Order(Request(bare, Conversation(), text_blocks(["Ready?"])), "probe", ONE_TOKEN)
