"""A tree of accounts, in which nothing is spent that was not first held.

Every account keeps this true, part by part:

    limit = free + its own holds + its own spending + its children's limits

Each operation moves an amount between two of those terms, and refuses to take `free` below zero.
So spent + held is within the limit at every level. The one exception is a server that reports
more than was held: `settle` records the truth, and the caller must stop.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from outlay_protocol.budget import NOTHING, Amount

RUN = "(run)"


class LedgerError(Exception):
    """The operation would break the ledger's rule, and was not carried out."""


@dataclass(slots=True, eq=False)
class Account:
    name: str
    parent: "Account | None"
    free: Amount = NOTHING
    # These count the account's descendants too.
    spent: Amount = NOTHING
    held: Amount = NOTHING
    unconfirmed: int = 0
    # Running totals of what came in and went back.
    allocated: Amount = NOTHING
    borrowed: Amount = NOTHING
    reclaimed: Amount = NOTHING

    @property
    def limit(self) -> Amount:
        return self.allocated + self.borrowed - self.reclaimed

    def lineage(self) -> Iterator["Account"]:
        """This account, then each one above it."""
        account: Account | None = self
        while account:
            yield account
            account = account.parent


class Ledger:
    def __init__(self, limit: Amount) -> None:
        self.run = Account(RUN, None, free=limit, allocated=limit)
        self.accounts = {RUN: self.run}
        self.holds: dict[int, tuple[Account, Amount]] = {}

    def __getitem__(self, name: str) -> Account:
        return self.accounts[name]

    def open(self, name: str, parent: str = RUN) -> None:
        if name in self.accounts:
            raise LedgerError(f"{name} is open already")
        self.accounts[name] = Account(name, self[parent])

    def set_limit(self, limit: Amount) -> None:
        """Give the run a new total."""
        self.run.free = _take(self.run, self.run.limit.beyond(limit)) + limit.beyond(self.run.limit)
        self.run.allocated = limit

    def allocate(self, name: str, amount: Amount) -> None:
        """Move a share from the parent's free budget."""
        account, parent = self._with_parent(name)
        parent.free = _take(parent, amount)
        account.free += amount
        # A resumed worker first gets back what it returned, or each resume would count afresh.
        returned = amount.combine(min, account.reclaimed).beyond(NOTHING)
        account.reclaimed -= returned
        account.allocated += amount - returned

    def borrow(self, name: str, amount: Amount) -> None:
        """Move budget from the run's pool, through the accounts between."""
        account, _ = self._with_parent(name)
        self.run.free = _take(self.run, amount)
        account.free += amount
        for each in account.lineage():
            if each.parent:
                each.borrowed += amount

    def reclaim(self, name: str, *, to_pool: bool = False) -> Amount:
        """Return all that is free to the parent, or straight to the run's pool."""
        account, parent = self._with_parent(name)
        receiver = self.run if to_pool else parent
        amount, account.free = account.free, NOTHING
        receiver.free += amount
        for each in account.lineage():
            if each is receiver:
                break
            # Straight to the pool it first repays loans, or each round trip would count afresh.
            repaid = amount.combine(min, each.borrowed).beyond(NOTHING) if to_pool else NOTHING
            each.borrowed -= repaid
            each.reclaimed += amount - repaid
        return amount

    def hold(self, name: str, hold: int, amount: Amount) -> None:
        if hold in self.holds:
            raise LedgerError(f"hold {hold} is open already")
        account = self[name]
        account.free = _take(account, amount)
        self.holds[hold] = account, amount
        for each in account.lineage():
            each.held += amount

    def settle(self, hold: int, cost: Amount, unconfirmed: int = 0) -> None:
        """Close a hold, once, at what the call really cost."""
        if hold not in self.holds:
            raise LedgerError(f"hold {hold} is not open")
        account, held = self.holds.pop(hold)
        account.free += held - cost
        for each in account.lineage():
            each.held -= held
            each.spent += cost
            each.unconfirmed += unconfirmed

    def spend(self, name: str, cost: Amount) -> None:
        """Charge something whose cost is known beforehand."""
        account = self[name]
        account.free = _take(account, cost)
        for each in account.lineage():
            each.spent += cost

    def _with_parent(self, name: str) -> tuple[Account, Account]:
        account = self[name]
        if account.parent is None:
            raise LedgerError("the run has no parent")
        return account, account.parent


def _take(account: Account, amount: Amount) -> Amount:
    if min(amount.parts()) < 0:
        raise LedgerError(f"a negative amount: {amount}")
    if part := account.free.lacks(amount):
        raise LedgerError(f"{account.name} is short of {part}")
    return account.free - amount
