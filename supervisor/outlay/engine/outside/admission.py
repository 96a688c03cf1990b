"""Has a program's request wait until it can go as it is or as a wrap-up, or refuses it."""

from collections.abc import Awaitable, Callable

from outlay.engine.books.controls import Controls
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside import refusals
from outlay.engine.outside.allowance import Allowance, Order
from outlay.engine.outside.dialogues import Dialogue
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest
from outlay.engine.outside.stopping import Stopping
from outlay.engine.outside.terms import Terms
from outlay.money.quote import Need

WaitForTurn = Callable[[Need], Awaitable[None]]


class Admission:
    def __init__(
        self,
        terms: Terms,
        allowance: Allowance,
        stopping: Stopping,
        wait_for_turn: WaitForTurn | None,
        treasury: Treasury,
        controls: Controls,
        recorder: Recorder,
    ) -> None:
        """Without `wait_for_turn`, it borrows at once from workers who have yet to move."""
        self._terms, self._allowance, self._stopping = terms, allowance, stopping
        self._wait_for_turn, self._treasury, self._controls = wait_for_turn, treasury, controls
        self._clock, self._state = recorder.clock, recorder.state

    async def until_ready(
        self, request: OutsideRequest, dialogue: Dialogue, at_once: Callable[[], int]
    ) -> tuple[Order, int]:
        """Return, with its `max_tokens`, at a moment when nothing is in its way."""
        order, first_in_line = self._allowance.for_work(request, dialogue), False
        while True:
            await self._controls.until_let_go()
            behind, first_in_line = self._treasury.has_line and not first_in_line, False
            if not order.last_because and (stop := self._reason_to_stop(request, dialogue)):
                order = self._last(request, dialogue, stop)
            elif self._must_wait_for_turn(order):
                if stop := await self._until_its_turn(order):
                    order = self._last(request, dialogue, self._short_of_money(order, stop))
            elif stop := self._allowance.refusal(order):
                stop = order.last_because or self._short_of_money(order, stop)
                order = self._last(request, dialogue, stop)
            elif behind or (output := self._allowance.max_tokens(order, at_once())) is None:
                await self._wait_for_room(order, at_once)
                first_in_line = True
            else:
                return order, output

    def _reason_to_stop(self, request: OutsideRequest, dialogue: Dialogue) -> Stop | None:
        is_late = request.may_call_tools and self._clock.now() >= self._terms.deadline
        return self._stopping.stop or dialogue.stuck or (Stop("deadline") if is_late else None)

    def _must_wait_for_turn(self, order: Order) -> bool:
        if not self._wait_for_turn or order.last_because or self._allowance.past_the_cap(order):
            return False
        return not self._allowance.is_its_turn(order)

    async def _until_its_turn(self, order: Order) -> Stop | None:
        assert self._wait_for_turn
        try:
            with self._clock.move_on_at(self._terms.deadline):
                await self._wait_for_turn(order.need)
                return None
            return Stop("deadline")
        except Stop as stop:
            return stop

    async def _wait_for_room(self, order: Order, at_once: Callable[[], int]) -> None:
        def has_room() -> bool:
            return self._allowance.max_tokens(order, at_once()) is not None

        await self._treasury.wait_for_room(self._terms.worker.id, has_room)

    def _last(self, request: OutsideRequest, dialogue: Dialogue, stop: Stop) -> Order:
        """A wrap-up. Raises `Refusal` if it is due none, or none can be paid for."""
        if self._state.lacks_only_a_slice(stop.reason):  # It is run again, with more.
            self._controls.halt(stop)
            raise refusals.stopped(stop)
        is_due = not dialogue.wrapped_up and (dialogue.replies or not self._stopping.has_wrapped_up)
        order = (
            self._allowance.for_wrap_up(request, stop)
            if request.may_call_tools and is_due
            else None
        )
        if not order:
            is_aside = not (request.is_main or self._stopping.has_wrapped_up)
            owed = is_aside and bool(self._allowance.kept_from(request))
            self._stopping.refused(stop, has_more_to_say=owed)
            raise refusals.stopped(stop)
        if request.is_main:
            self._stopping.wrapping_up(stop)
        return order

    def _short_of_money(self, order: Order, stop: Stop) -> Stop:
        """A request that is only too uncertain is refused alone, since the next may not be."""
        if (
            order.prompt.opaque
            and stop.reason in ("usd", "tokens", "tenant")
            and not self._state.limits.is_slice
        ):
            raise Refusal(
                400,
                f"{order.prompt.opaque}: only the context window bounds the tokens of this block,"
                f" and too little is left to set aside ${order.need.worst.usd:.2f} for that.",
            )
        return stop
