"""The meter alone: an account that is no worker's, with many holds open at once."""

import random
from contextlib import asynccontextmanager

import anyio
import pytest

from outlay import Budget, Journal, events
from outlay.engine.books.clock import Clock
from outlay.engine.books.meter import Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal
from outlay.money.ledger import RUN
from outlay.spec.settings import Settings
from outlay.state.run import RunState
from outlay_protocol.budget import NANO, NOTHING, Amount

pytestmark = pytest.mark.virtual_time

CENT = NANO // 100


@asynccontextmanager
async def metering(journal):
    async with journal.new_owner() as owner:
        terms = "run", "Do it.", "default", Budget(usd=100), Settings(), [], "1", "1"
        started, log = await journal.create(events.RunStarted(*terms, seq=1), owner, None, None)
        yield Meter(Recorder(RunState(started), log, journal.redactor, Clock(0)))


async def pay(meter, worst, cost, seconds=1):
    """Whether the call left. With no `cost`, it is never settled."""
    with meter.open(Amount(worst)) as hold:
        if (await hold.reserve(worst, worst)).nano_usd is None:
            return False
        call = events.ModelCalled(RUN, 1, "work", "any", 1, Amount(worst))
        assert await hold.place(call)
        await anyio.sleep(seconds)
        if cost is not None:
            hold.settle(events.ModelReplied(RUN, call.seq, Amount(cost)))
    return True


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("seed", range(5))
async def test_the_books_agree_however_many_holds_overlap_and_end(seed, cap):
    dice, most_open = random.Random(seed), 0

    async def one_call():
        await anyio.sleep(dice.uniform(0, 3))
        worst = dice.randint(1, 20) * CENT
        with anyio.move_on_after(dice.choice([0, 0.5, 9, 9])):
            await pay(meter, worst, dice.choice([None, 0, worst // 3]), dice.uniform(0, 2))

    async with Journal(":memory:") as journal:
        await journal.tenants.set("default", usd=cap)
        async with metering(journal) as meter, anyio.create_task_group() as calls:
            ledger = meter.recorder.state.ledger
            for _ in range(40):
                calls.start_soon(one_call)
            for _ in range(60):
                await anyio.sleep(0.1)
                most_open = max(most_open, len(ledger.holds))
                await meter.recorder.commit()
                tenant = await journal.tenants.get("default")
                assert tenant.spent_usd + tenant.held_usd <= (cap or 100) + 1e-9
            assert (tenant.spent_usd, tenant.held_usd) == (ledger.run.spent.usd, 0)
        assert (await journal.state("run")).ledger.run.spent == ledger.run.spent
    assert (most_open >= 3, meter.promised, ledger.holds) == (True, NOTHING, {})


async def test_each_hold_that_a_crash_leaves_open_is_charged_in_full():
    async with Journal(":memory:") as journal:
        async with metering(journal) as meter, anyio.create_task_group() as calls:
            for cents in (1, 2, 4):
                calls.start_soon(pay, meter, cents * CENT, 0, 100)
            await anyio.sleep(1)
            assert (await journal.tenants.get("default")).held_usd == 0.07
            calls.cancel_scope.cancel()  # Nothing more is committed.
        tenant = await journal.tenants.get("default")
    assert (tenant.spent_usd, tenant.held_usd) == (0.07, 0)


async def test_a_cost_above_the_hold_is_recorded_and_ends_the_spending():
    async with Journal(":memory:") as journal, metering(journal) as meter:
        with pytest.raises(Fatal, match="reported more usd"):
            await pay(meter, CENT, 2 * CENT)
    assert meter.recorder.state.ledger.run.spent == Amount(2 * CENT)


async def test_so_does_one_for_a_call_that_was_cancelled():
    async with Journal(":memory:") as journal, metering(journal) as meter:
        with anyio.CancelScope() as call, meter.open(Amount(CENT)) as hold:
            await hold.place(events.ModelCalled(RUN, 1, "work", "any", 1, Amount(CENT)))
            hold.settle(events.ModelReplied(RUN, meter.recorder.state.seq, Amount(2 * CENT)))
            call.cancel()
            await anyio.sleep(1)
        with pytest.raises(Fatal, match="reported more usd"):
            await pay(meter, CENT, CENT)
    assert meter.recorder.state.ledger.run.spent == Amount(2 * CENT)
