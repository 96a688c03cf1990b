"""How one budget is handed out, a slice at a time, to many rows of work.

The ceiling holds because what is spent, and the slices that are out, never pass the budget.
"""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

from outlay_protocol.budget import NOTHING, PARTS, Amount, Part

Row = TypeVar("Row")

_MOST_OUT = 0.25
"""A crash may cost all that is out, so that is kept to this share of what is left."""
_GROWTH = 4
_FIRST_AT_ONCE = 4
"""Until some have finished, nobody knows what a row costs, and nothing is cached."""
_ENOUGH_TO_TELL = 3


class Slice(NamedTuple):
    amount: Amount
    times: int
    last_of: list[Part]
    """The parts of which it has all that is left."""


class Slices(Generic[Row]):
    def __init__(self, limit: Amount, most_at_once: int) -> None:
        self._limit, self._most_at_once = limit, most_at_once
        self.spent = self._out = self._dearest = NOTHING
        self.due: deque[Row] = deque()
        self.under_way = self._sufficed = 0
        self._short: list[Row] = []
        """They wait until the others have had their turn, so that a runaway can't starve those."""
        self._times = 1

    @property
    def left(self) -> Amount:
        return self._limit.beyond(self.spent + self._out)

    def recall(self, spent: Amount, *, sufficed: bool) -> None:
        self.spent += spent
        if sufficed:
            self._dearest = self._dearest.combine(max, spent)

    def next_row(self) -> Row | None:
        if self._short and not (self.due or self.under_way):
            self._grow()
        return self.due[0] if self.due else None

    def take(self, least: Amount, useful: Amount) -> Slice | None:
        """For the next row. None if there isn't `least`, or it should wait for another to end."""
        left, at_once = self.left, min(_FIRST_AT_ONCE + self._sufficed, self._most_at_once)
        # Only money is lost in a crash, so the other parts are simply shared out.
        fair = Amount(0, *(part // (2 * self._most_at_once) for part in left.parts()[1:]))
        first = useful.combine(max, self._to_spare())
        wanted = first.scaled(self._times).combine(max, useful + self._dearest.scaled(2))
        wanted = wanted.combine(max, fair)
        at_risk = self._out.nano_usd + wanted.nano_usd > _MOST_OUT * (left + self._out).nano_usd
        crowded = self.under_way >= at_once or at_risk or left.lacks(wanted)
        if left.lacks(least) or (self.under_way and crowded):
            return None
        self.due.popleft()
        self.under_way += 1
        self._out += (amount := wanted.within(left))
        return Slice(amount, self._times, [p for p in PARTS if getattr(wanted - left, p) > 0])

    def _to_spare(self) -> Amount:
        """If the budget is ample for the rows that remain, none need be cut short."""
        rows = len(self.due) + len(self._short) + self.under_way
        share = min(1 / rows, _MOST_OUT / min(rows, self._most_at_once))
        return Amount(int(share * (self._limit - self.spent).nano_usd))

    def give_back(self, row: Row, taken: Slice, spent: Amount, lacked: Part | None) -> None:
        self.return_unused(taken)
        self.recall(spent, sufficed=not lacked)
        if not lacked:
            self._sufficed += 1
        elif taken.times < self._times:
            self.due.appendleft(row)
        elif lacked not in taken.last_of:
            self._short.append(row)
            if len(self._short) >= max(_ENOUGH_TO_TELL, self._sufficed):  # These are no outliers.
                self._grow()

    def return_unused(self, taken: Slice) -> None:
        self._out, self.under_way = self._out - taken.amount, self.under_way - 1

    def _grow(self) -> None:
        self.due.extendleft(reversed(self._short))
        self._short, self._sufficed, self._times = [], 0, self._times * _GROWTH
