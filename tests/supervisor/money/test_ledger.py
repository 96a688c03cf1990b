import copy
import functools

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outlay.money.ledger import RUN, Ledger, LedgerError
from outlay_protocol.budget import NOTHING, Amount
from support.programs import EXAMPLES

LIMIT = Amount(1_000, 1_000, 100, 100)
amounts = st.builds(Amount, *(st.integers(0, part // 2) for part in LIMIT.parts()))
fractions = st.floats(0, 1)
picks = st.integers(0, 1_000)


def books(ledger):
    return {name: (a.free, a.spent, a.held, a.limit) for name, a in ledger.accounts.items()}


@seed(2026)
@settings(max_examples=EXAMPLES, stateful_step_count=60, deadline=None, database=None)
class AnyOrder(RuleBasedStateMachine):
    """Spending is tallied here too, so that the ledger isn't checked against itself alone."""

    def __init__(self):
        super().__init__()
        self.ledger, self.limit = Ledger(LIMIT), LIMIT
        self.paid, self.holds, self.serial = [], {}, 0
        self.ledger.open("first")

    def worker(self, pick):
        names = list(self.ledger.accounts)[1:]
        return names[pick % len(names)]

    def attempt(self, operation, *arguments):
        before = copy.deepcopy(books(self.ledger))
        try:
            operation(*arguments)
        except LedgerError:
            assert books(self.ledger) == before
            return False
        return True

    @rule(pick=picks, top=st.booleans())
    def hire(self, pick, top):
        self.ledger.open(f"w{len(self.ledger.accounts)}", RUN if top else self.worker(pick))

    @rule(pick=picks, amount=amounts)
    def allocate(self, pick, amount):
        self.attempt(self.ledger.allocate, self.worker(pick), amount)

    @rule(pick=picks, share=fractions)
    def borrow(self, pick, share):
        self.attempt(
            self.ledger.borrow, self.worker(pick), self.ledger.run.free.scaled(share * 1.2)
        )

    @rule(pick=picks, share=fractions)
    def hold(self, pick, share):
        name, self.serial = self.worker(pick), self.serial + 1
        amount = self.ledger.run.unspent.scaled(share * 1.2)
        if self.attempt(self.ledger.hold, name, self.serial, amount):
            self.holds[self.serial] = name, amount

    @precondition(lambda self: self.holds)
    @rule(pick=picks, share=fractions)
    def settle(self, pick, share):
        self.close(list(self.holds)[pick % len(self.holds)], share)

    @rule(pick=picks)
    def call_a_tool(self, pick):
        if self.attempt(self.ledger.spend, name := self.worker(pick), Amount(tool_calls=1)):
            self.paid.append((name, Amount(tool_calls=1)))

    @rule(pick=picks, share=fractions, to_pool=st.booleans())
    def reclaim(self, pick, share, to_pool):
        name = self.worker(pick)
        amount = self.ledger[name].free.beyond(NOTHING).scaled(share * 1.2)
        self.attempt(functools.partial(self.ledger.reclaim, to_pool=to_pool), name, amount)

    @rule(pick=picks)
    def cover_an_overdraft(self, pick):
        self.ledger.borrow(name := self.worker(pick), self.ledger[name].overdraft)
        assert not self.ledger[name].overdraft

    @rule(pick=picks)
    def kill(self, pick):
        self.end(self.worker(pick))

    @rule(limit=amounts, more=st.booleans())
    def set_a_new_total(self, limit, more):
        limit = self.limit + limit if more else limit
        if self.attempt(self.ledger.set_limit, limit):
            self.limit = limit

    def close(self, hold, share):
        name, held = self.holds.pop(hold)
        self.ledger.settle(hold, held.scaled(share))
        self.paid.append((name, held.scaled(share)))
        assert not self.attempt(self.ledger.settle, hold, held)

    def end(self, name):
        for hold in [hold for hold, (holder, _) in self.holds.items() if holder == name]:
            self.close(hold, 1)
        self.ledger.borrow(name, self.ledger[name].overdraft)
        self.ledger.reclaim(name, self.ledger[name].free)

    def below(self, account, entries):
        within = (amount for name, amount in entries if account in self.ledger[name].lineage())
        return sum(within, NOTHING)

    @invariant()
    def spent_and_held_are_within_the_runs_limit(self):
        run = self.ledger.run
        assert run.limit == self.limit
        assert not (run.spent + run.held).beyond(self.limit)
        for account in self.ledger.accounts.values():
            assert account.spent == self.below(account, self.paid)
            assert account.held == self.below(account, self.holds.values())

    @invariant()
    def nothing_is_made_or_lost(self):
        frees = [(name, account.free) for name, account in self.ledger.accounts.items()]
        for account in self.ledger.accounts.values():
            assert self.below(account, frees) + account.spent == account.limit

    def teardown(self):
        for name in reversed(list(self.ledger.accounts)[1:]):
            self.end(name)
        assert not self.ledger.holds
        assert not any(account.held for account in self.ledger.accounts.values())
        assert self.ledger.run.free + self.ledger.run.spent == self.limit


TestAnyOrder = AnyOrder.TestCase


def test_a_negative_amount_is_refused():
    ledger = Ledger(LIMIT)
    ledger.open("a")
    with pytest.raises(LedgerError, match="negative"):
        ledger.allocate("a", Amount(nano_usd=-1))


def test_an_overrun_is_recorded_as_it_was():
    ledger = Ledger(Amount(100))
    ledger.hold(RUN, 1, Amount(100))
    ledger.settle(1, Amount(130))
    assert ledger.run.spent == Amount(130)
    with pytest.raises(LedgerError, match="short of usd"):
        ledger.hold(RUN, 2, Amount(1))
