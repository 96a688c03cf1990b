"""A tree of accounts, in which nothing is spent that was not first held.

The ceiling is the run's: `hold` and `spend` refuse to take its spent + held past its limit. The one
exception is a server that reports more than was held: `settle` records the truth, and the caller
must stop.

Below the run, shares guide and don't lock. Every account keeps this true, part by part:

    limit = free + its own spending + its children's limits

A call may cost more than its worker has free. The worker is then overdrawn until it borrows.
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
        if not self.parent:  # The run has nobody to borrow from or give back to.
            return self.allocated
        return self.allocated + self.borrowed - self.reclaimed

    @property
    def unspent(self) -> Amount:
        return self.limit - self.spent

    @property
    def overdraft(self) -> Amount:
        return NOTHING.beyond(self.free)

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
        cut = self.run.limit.beyond(limit)
        self._require_room(cut)
        _require(self.run.name, self.run.free, cut)
        self.run.free += limit - self.run.limit
        self.run.allocated = limit

    def allocate(self, name: str, amount: Amount) -> None:
        """Move a share from the parent's free budget."""
        account, parent = self._with_parent(name)
        _require(parent.name, parent.free, amount)
        parent.free -= amount
        account.free += amount
        # A resumed worker first gets back what it returned, or each resume would count afresh.
        returned = amount.within(account.reclaimed)
        account.reclaimed -= returned
        account.allocated += amount - returned

    def borrow(self, name: str, amount: Amount) -> None:
        """Move budget from the run's pool, which must bear an overdraft even if it is empty."""
        account, _ = self._with_parent(name)
        _require(self.run.name, self.run.free.combine(max, account.overdraft), amount)
        self.run.free -= amount
        account.free += amount
        for each in account.lineage():
            if each.parent:
                each.borrowed += amount

    def reclaim(self, name: str, amount: Amount, *, to_pool: bool = False) -> None:
        """Return free budget to the parent, or straight to the run's pool."""
        account, parent = self._with_parent(name)
        if amount != account.free:  # Journals of format 1 hand an overrun back with the rest.
            _require(name, account.free, amount)
        receiver = self.run if to_pool else parent
        account.free -= amount
        receiver.free += amount
        for each in account.lineage():
            if each is receiver:
                break
            # Straight to the pool it first repays loans, or each round trip would count afresh.
            repaid = amount.within(each.borrowed) if to_pool else NOTHING
            each.borrowed -= repaid
            each.reclaimed += amount - repaid

    def hold(self, name: str, hold: int, amount: Amount) -> None:
        if hold in self.holds:
            raise LedgerError(f"hold {hold} is open already")
        account = self[name]
        self._require_room(amount)
        self.holds[hold] = account, amount
        for each in account.lineage():
            each.held += amount

    def settle(self, hold: int, cost: Amount, unconfirmed: int = 0) -> None:
        """Close a hold, once, at what the call really cost."""
        if hold not in self.holds:
            raise LedgerError(f"hold {hold} is not open")
        account, held = self.holds.pop(hold)
        account.free -= cost
        for each in account.lineage():
            each.held -= held
            each.spent += cost
            each.unconfirmed += unconfirmed

    def spend(self, name: str, cost: Amount) -> None:
        """Charge something whose cost is known beforehand."""
        account = self[name]
        self._require_room(cost)
        account.free -= cost
        for each in account.lineage():
            each.spent += cost

    def _require_room(self, amount: Amount) -> None:
        _require(self.run.name, self.run.unspent - self.run.held, amount)

    def _with_parent(self, name: str) -> tuple[Account, Account]:
        account = self[name]
        if account.parent is None:
            raise LedgerError("the run has no parent")
        return account, account.parent


def _require(owner: str, there: Amount, amount: Amount) -> None:
    if min(amount.parts()) < 0:
        raise LedgerError(f"a negative amount: {amount}")
    if part := there.lacks(amount):
        raise LedgerError(f"{owner} is short of {part}")
