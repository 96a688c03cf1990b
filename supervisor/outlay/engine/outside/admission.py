"""Has a program's request wait until it can go as it is or as a wrap-up, or refuses it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from outlay.engine.books.controls import Controls
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside import refusals
from outlay.engine.outside.allowance import Allowance, Order
from outlay.engine.outside.dialogues import Dialogue, Dialogues
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest
from outlay.engine.outside.stopping import Stopping
from outlay.engine.outside.terms import Terms
from outlay.money.quote import Need

WaitForTurn = Callable[[Need], Awaitable[None]]


class Call(NamedTuple):
    request: OutsideRequest
    dialogue: Dialogue


@dataclass(frozen=True)
class Admission:
    terms: Terms
    allowance: Allowance
    dialogues: Dialogues
    stopping: Stopping
    wait_for_turn: WaitForTurn | None
    """Without it, a call borrows at once from workers who have yet to move."""
    treasury: Treasury
    controls: Controls
    recorder: Recorder

    async def order_for(self, call: Call) -> Order:
        return await self.allowance.for_work(*call, self.dialogues.beside(call.dialogue))

    def may_skip_the_line(self, call: Call, order: Order) -> bool:
        held_up = self.controls.held_back or self._reason_to_stop(call)
        in_turn = self.allowance.is_its_turn(order) and not self.allowance.refusal(order)
        return not held_up and in_turn and self.allowance.is_slight(order)

    async def until_ready(
        self, call: Call, order: Order, at_once: Callable[[], int]
    ) -> tuple[Order, int]:
        """Return, with its `max_tokens`, at a moment when nothing is in its way."""
        first_in_line = False
        while True:
            await self.controls.until_let_go()
            behind, first_in_line = self.treasury.has_line and not first_in_line, False
            if not order.last_because and (stop := self._reason_to_stop(call)):
                order = await self._last(call, stop)
            elif self._must_wait_for_turn(order):
                if stop := await self._until_its_turn(order):
                    order = await self._last(call, self._short_of_money(order, stop))
            elif stop := self.allowance.refusal(order):
                order = await self._last(
                    call, order.last_because or self._short_of_money(order, stop)
                )
            elif behind or (output := self.allowance.max_tokens(order, at_once())) is None:
                await self._wait_for_room(order, at_once)
                first_in_line = True
            else:
                return order, output

    def _reason_to_stop(self, call: Call) -> Stop | None:
        latest = min(self.terms.deadline, self.terms.wrap_up_by - call.dialogue.time_to_go_on)
        is_late = call.request.may_call_tools and self.recorder.clock.now() >= latest
        return self.stopping.stop or call.dialogue.stuck or (Stop("deadline") if is_late else None)

    def _must_wait_for_turn(self, order: Order) -> bool:
        if not self.wait_for_turn or order.last_because or self.allowance.past_the_cap(order):
            return False
        return not self.allowance.is_its_turn(order)

    async def _until_its_turn(self, order: Order) -> Stop | None:
        assert self.wait_for_turn
        try:
            with self.recorder.clock.move_on_at(self.terms.deadline):
                await self.wait_for_turn(order.need)
                return None
            return Stop("deadline")
        except Stop as stop:
            return stop

    async def _wait_for_room(self, order: Order, at_once: Callable[[], int]) -> None:
        def has_room() -> bool:
            return self.allowance.max_tokens(order, at_once()) is not None

        await self.treasury.wait_for_room(self.terms.worker.id, has_room)

    async def _last(self, call: Call, stop: Stop) -> Order:
        """A wrap-up. Raises `Refusal` if it is due none, or none can be paid for."""
        request, dialogue = call
        if self.recorder.state.lacks_only_a_slice(stop.reason):  # It is run again, with more.
            self.controls.halt(stop)
            raise refusals.stopped(stop)
        others = self.dialogues.beside(dialogue)
        is_due = request.may_call_tools and not (dialogue.wrapped_up or self.stopping.stop)
        if is_due and (order := await self.allowance.for_wrap_up(request, stop, others)):
            return order
        self.stopping.refused(stop, alone=not others)
        raise refusals.stopped(stop, "" if self.stopping.stop else self.allowance.shortfall(stop))

    def _short_of_money(self, order: Order, stop: Stop) -> Stop:
        """A request that is only too uncertain is refused alone, since the next may not be."""
        can_have_more = self.recorder.state.limits.is_slice
        if order.prompt.opaque and stop.reason in ("usd", "tokens", "tenant") and not can_have_more:
            raise Refusal(
                400,
                f"{order.prompt.opaque}: only the model's context window bounds a block such as"
                f" this (a PDF, say). {self.allowance.shortfall(stop)} Give a larger budget, or"
                " send its text.",
            )
        return stop
