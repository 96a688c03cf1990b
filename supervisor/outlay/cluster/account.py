"""One tenant's entry in the shared store: its cap, its spend by UTC day, and its holds. No I/O.

A hold that its supervisor has stopped renewing counts as spent. It stays in place for a day, so a
supervisor that was only cut off can still settle it at its real cost.
"""

import time

import msgspec

from outlay.money.caps import Grant, Period, period, share_of, today

_SECONDS_TO_SETTLE = 86_400
_DAYS_KEPT = 62


class Hold(msgspec.Struct, array_like=True):
    day: str
    nano_usd: int
    until: float
    """Unix time."""


class Account(msgspec.Struct, forbid_unknown_fields=True):
    cap: int | None = None
    per: Period = "month"
    spend: dict[str, int] = {}
    holds: dict[str, Hold] = {}

    def totals(self) -> tuple[int, int]:
        """What is spent, and what is held."""
        start, now = period(self.per), time.time()
        holds = [hold for hold in self.holds.values() if hold.day >= start]
        held = sum(hold.nano_usd for hold in holds if hold.until > now)
        spent = sum(amount for day, amount in self.spend.items() if day >= start)
        return spent + sum(hold.nano_usd for hold in holds) - held, held

    def reserve(self, name: str, least: int, most: int, until: float) -> Grant:
        """Asked again under the same name, it gives the same hold."""
        if name in self.holds:
            return Grant(self.holds[name].nano_usd)
        spent, held = self.totals()
        grant = Grant(most)
        if self.cap is not None:
            grant = share_of(self.cap - spent - held, held, least, most)
        if grant.nano_usd is not None:
            self.holds[name] = Hold(today(), grant.nano_usd, until)
        return grant

    def settle(self, name: str, cost: int) -> None:
        """Does nothing if the hold is gone, so that it is charged once however often it is sent."""
        if hold := self.holds.pop(name, None):
            self.spend[hold.day] = self.spend.get(hold.day, 0) + cost

    def tidy(self) -> None:
        for name, hold in list(self.holds.items()):
            if hold.until + _SECONDS_TO_SETTLE < time.time():
                self.settle(name, hold.nano_usd)
        self.spend = dict(sorted(self.spend.items())[-_DAYS_KEPT:])
