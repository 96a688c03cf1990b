"""Holds the most that a batch of paid tools may cost, and settles what they say that they did."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import anyio

from outlay import events
from outlay.engine.books.meter import Hold, Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury, refusal
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.tool_gate import Cleared
from outlay.money.quote import Need
from outlay_protocol.budget import NOTHING, Amount

_TENANT_WAIT = 0.1


class NoRoom(Exception):
    """Not for the whole batch, just now. None of it has started."""


class Fees:
    def __init__(
        self, assignment: Assignment, meter: Meter, treasury: Treasury, recorder: Recorder
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._meter, self._treasury, self._emit = meter, treasury, recorder.emit
        self._owed: dict[str, int | None] = {}
        """By call, once it has started: what it says that it cost, in nano-dollars."""

    def started(self, call: Cleared) -> None:
        self._owed[call.call.id] = None

    def charged(self, call: Cleared, nano_usd: int | None) -> None:
        self._owed[call.call.id] = nano_usd

    @contextlib.asynccontextmanager
    async def held_for(self, batch: Sequence[Cleared]) -> AsyncIterator[None]:
        """Raises `NoRoom`, or `Stop` if the tenant's cap will never have any."""
        self._owed.clear()
        if not (paid := [each for each in batch if each.fee]):
            yield
            return
        most = sum((each.fee for each in paid), NOTHING)
        await self._until_room(most)
        with self._meter.open(most, self._say_waiting) as hold:
            await self._reserve(hold, most, paid[0].fee)
            held = events.FeeHeld(self._worker.id, [each.tool.name for each in paid], most)
            try:
                if not await hold.place(held):
                    raise NoRoom
                yield
            finally:
                hold.settle(self._bill(held, paid))
                self._treasury.settle_up(self._worker.id)

    async def _until_room(self, most: Amount) -> None:
        def has_room() -> bool:
            purse = self._assignment.purse()
            return not (purse.held and (purse.unspent - purse.held).lacks(most))

        if not has_room():
            await self._treasury.wait_for_room(self._worker.id, has_room)
        if refusal(Need(most, most), self._assignment.purse()):  # Others have spent it meanwhile.
            raise NoRoom

    async def _reserve(self, hold: Hold, most: Amount, first: Amount) -> None:
        waited = False
        while (grant := await hold.reserve(most.nano_usd, most.nano_usd)).nano_usd is None:
            if most != first:
                raise NoRoom
            if not grant.may_free_up:
                raise Stop("tenant", needed=first)
            if not waited:
                self._say_waiting()
            waited = True
            await anyio.sleep(_TENANT_WAIT)

    def _bill(self, held: events.FeeHeld, paid: Sequence[Cleared]) -> events.FeePaid:
        said = [(each, self._owed.get(each.call.id, 0)) for each in paid]
        unconfirmed = sum(each.fee.nano_usd for each, cost in said if cost is None)
        cost = Amount(unconfirmed + sum(cost or 0 for _, cost in said))
        return events.FeePaid(self._worker.id, held.seq, cost, unconfirmed)

    def _say_waiting(self) -> None:
        self._emit(events.Waiting(self._worker.id, "tenant"))
