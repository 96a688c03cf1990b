"""Adds a file's spend to the target's, without what an earlier copy has added.

A run's spend is known again by the run's id. That of pruned runs has no name, and nor has a file.
So it is left out only on good evidence: to count it twice is safer than to let a cap be passed.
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
"""By run."""


def read(connection: Connection) -> Spend:
    spend = _nothing()
    rest = spend[_PRUNED]
    explained = "SELECT * FROM charges WHERE kind <> 'unknown'"
    for row in connection.execute(f"{explained} UNION ALL {_UNEXPLAINED}"):
        rest[row[:4]] = _Sum(*row[4:])
    for run, charge in earlier_charges.by_call(connection):
        subject, amount = charge[:4], _Sum(*charge[4:])
        if amount.cost <= rest[subject].cost:
            rest[subject] = rest[subject].plus(amount, -1)
            spend[run][subject] = spend[run][subject].plus(amount)
    return spend


def read_copied(connection: Connection) -> dict[str, Spend]:
    """By a name that each file was given as it was first copied."""
    files: defaultdict[str, Spend] = defaultdict(_nothing)
    for file, run, *row in connection.execute("SELECT * FROM copied_spend"):
        files[file][run][tuple(row[:4])] = _Sum(*row[4:])
    return files


class Addition(NamedTuple):
    file: str
    spend: Spend
    new: list[Charge]
    may_count_twice: bool

    def make(self, connection: Connection) -> None:
        connection.execute("DELETE FROM copied_spend WHERE file = ?", (self.file,))
        connection.executemany(
            "INSERT INTO copied_spend VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (self.file, run, *subject, *amount)
                for run, amounts in self.spend.items()
                for subject, amount in amounts.items()
                if amount.cost
            ],
        )
        for charge in self.new:
            charges.add(connection, charge)
            row = charge.tenant, charge.day, charge.nano_usd
            connection.execute(f"INSERT INTO spend VALUES (?, ?, ?) {holds.ADDING}", row)


def addition(spend: Spend, copied: dict[str, Spend]) -> Addition:
    file = next((name for name, then in copied.items() if _has_grown_from(then, spend)), None)
    before = copied[file] if file else _nothing()
    before[_PRUNED] = _pruned_by_now(before, spend)
    # Files that began as one, or a file and its backup.
    kin = [then for name, then in copied.items() if name != file and _share_a_run(then, spend)]
    new, may_count_twice = defaultdict[_Subject, _Sum](_Sum), False
    for run, amounts in spend.items():
        for subject, amount in amounts.items():
            more = amount.plus(before[run][subject], -1)
            theirs = {then[run][subject] for then in kin if run in then} - {_Sum()}
            if more.cost > 0 and amount not in theirs:
                new[subject] = new[subject].plus(more)
                may_count_twice |= bool(theirs or (kin and run == _PRUNED))
    added = [Charge._make((*subject, *amount)) for subject, amount in new.items()]
    return Addition(file or secrets.token_hex(8), spend, added, may_count_twice)


def _has_grown_from(then: Spend, now: Spend) -> bool:
    """Spend only ever grows. Two files that are not one hardly agree to the nano-dollar."""
    expected = {
        **{run: then[run] for run in then if run in now},
        _PRUNED: _pruned_by_now(then, now),
    }
    pairs = [
        (amount.cost, now[run].get(subject, _Sum()).cost)
        for run, amounts in expected.items()
        for subject, amount in amounts.items()
    ]
    is_known = _share_a_run(then, now) or any(was == has != 0 for was, has in pairs)
    return is_known and all(was <= has for was, has in pairs)


def _pruned_by_now(then: Spend, now: Spend) -> defaultdict[_Subject, _Sum]:
    total: defaultdict[_Subject, _Sum] = defaultdict(_Sum)
    for run in (then.keys() - now.keys()) | (then.keys() & {_PRUNED}):
        for subject, amount in then[run].items():
            total[subject] = total[subject].plus(amount)
    return total


def _share_a_run(one: Spend, other: Spend) -> bool:
    return bool((one.keys() & other.keys()) - {_PRUNED})


def _nothing() -> Spend:
    return defaultdict(lambda: defaultdict(_Sum))
