"""How one budget is handed out, a slice at a time, to many runs."""

from outlay_protocol.budget import NOTHING, Amount

_MOST_OUT = 0.25
"""A crash may cost all that is out, so that is kept to this share of what is left."""
_GROWTH = 4


class Slices:
    def __init__(self, limit: Amount) -> None:
        self._limit, self._out, self._times = limit, NOTHING, 1
        self.spent = self._dearest = self._last = NOTHING

    @property
    def left(self) -> Amount:
        return self._limit.beyond(self.spent + self._out)

    def take(self, least: Amount, useful: Amount, at_once: int) -> Amount | None:
        """None if there isn't `least`, or if it should wait for another slice to come back."""
        left = self.left
        # Only money is lost in a crash, so the other parts are simply shared out.
        fair = Amount(0, *(part // (2 * at_once) for part in left.parts()[1:]))
        wanted = (useful + self._dearest.scaled(2)).combine(max, fair).scaled(self._times)
        at_risk = self._out.nano_usd + wanted.nano_usd > _MOST_OUT * (left + self._out).nano_usd
        if left.lacks(least) or (self._out and (at_risk or left.lacks(wanted))):
            return None
        self._last = wanted.within(left)
        self._out += self._last
        return self._last

    def give_back(self, share: Amount, spent: Amount, *, sufficed: bool) -> None:
        self._out, self.spent = self._out - share, self.spent + spent
        if sufficed:
            self._dearest = self._dearest.combine(max, spent)

    def grow(self) -> bool:
        """For runs whose slices were too small. Returns whether the next can be any larger."""
        self._times *= _GROWTH
        return self._last.nano_usd < self.left.nano_usd
