"""Adds a file's spend to the target's, without what an earlier copy has added.

A run's spend is known again by its stretches. That of pruned runs has no name, and nor has a file.
So it is left out only if an earlier copy explains it to the nano-dollar: to count it twice is safer
than to let a cap be passed.
"""

import secrets
from collections import defaultdict
from typing import NamedTuple

from outlay.store import charges, holds
from outlay.store.charges import Charge
from outlay.store.sql import Connection
from outlay.store.sqlite import earlier_charges

_PRUNED = ""
_UNEXPLAINED = """
    SELECT tenant, day, 'unknown', '', sum(nano_usd), 0 FROM (
        SELECT tenant, day, nano_usd FROM spend
        UNION ALL SELECT tenant, day, -nano_usd FROM charges WHERE kind <> 'unknown'
    ) GROUP BY tenant, day
"""


class _Sum(NamedTuple):
    cost: int = 0
    unconfirmed: int = 0

    def plus(self, other: "_Sum", times: int = 1) -> "_Sum":
        return _Sum(self.cost + times * other.cost, self.unconfirmed + times * other.unconfirmed)


_Subject = tuple[str, ...]
"""A tenant, day, kind and model."""
Spend = defaultdict[str, defaultdict[_Subject, _Sum]]
"""By stretch."""


def read(connection: Connection) -> Spend:
    spend = _nothing()
    rest = spend[_PRUNED]
    explained = "SELECT * FROM charges WHERE kind <> 'unknown'"
    for row in connection.execute(f"{explained} UNION ALL {_UNEXPLAINED}"):
        rest[row[:4]] = _Sum(*row[4:])
    for stretch, charge in earlier_charges.by_call(connection):
        subject, amount = charge[:4], _Sum(*charge[4:])
        if amount.cost <= rest[subject].cost:
            rest[subject] = rest[subject].plus(amount, -1)
            spend[stretch][subject] = spend[stretch][subject].plus(amount)
    return spend


def read_copied(connection: Connection) -> list[Spend]:
    """What its file had, for each copy that added something."""
    copies: defaultdict[str, Spend] = defaultdict(_nothing)
    for copy, stretch, *row in connection.execute("SELECT * FROM copied_spend"):
        copies[copy][stretch][tuple(row[:4])] = _Sum(*row[4:])
    return list(copies.values())


class Addition(NamedTuple):
    spend: Spend
    new: list[Charge]
    may_count_twice: bool

    def make(self, connection: Connection) -> None:
        if not self.new:
            return
        copy = secrets.token_hex(8)
        connection.executemany(
            "INSERT INTO copied_spend VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (copy, stretch, *subject, *amount)
                for stretch, amounts in self.spend.items()
                for subject, amount in amounts.items()
                if amount.cost
            ],
        )
        for charge in self.new:
            charges.add(connection, charge)
            row = charge.tenant, charge.day, charge.nano_usd
            connection.execute(f"INSERT INTO spend VALUES (?, ?, ?) {holds.ADDING}", row)


def addition(spend: Spend, copied: list[Spend]) -> Addition:
    new = defaultdict[_Subject, _Sum](_Sum)
    for stretch in spend.keys() - {_PRUNED}:
        for subject, amount in spend[stretch].items():
            had = max(
                (then[stretch][subject] for then in copied if stretch in then), default=_Sum()
            )
            if amount.cost > had.cost:
                new[subject] = new[subject].plus(amount.plus(had, -1))
    expected = [each for then in copied for each in (then[_PRUNED], _pruned_by_now(then, spend))]
    may_count_twice = False
    for subject, amount in spend[_PRUNED].items():
        costs = {each[subject].cost for each in expected} - {0}
        if amount.cost > 0 and amount.cost not in costs:
            new[subject] = new[subject].plus(amount)
            may_count_twice |= bool(costs)
    added = [Charge._make((*subject, *amount)) for subject, amount in new.items()]
    return Addition(spend, added, may_count_twice)


def _pruned_by_now(then: Spend, now: Spend) -> defaultdict[_Subject, _Sum]:
    """If `now` is the same file, later."""
    total: defaultdict[_Subject, _Sum] = defaultdict(_Sum)
    for stretch in (then.keys() - now.keys()) | {_PRUNED}:
        for subject, amount in then[stretch].items():
            total[subject] = total[subject].plus(amount)
    return total


def _nothing() -> Spend:
    return defaultdict(lambda: defaultdict(_Sum))
