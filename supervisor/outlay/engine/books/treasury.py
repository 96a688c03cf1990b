"""Applies the money policy to one run: who may go, who lends, and when waiting is pointless."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import anyio

from outlay import events
from outlay.engine.books.meter import Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.money import policy
from outlay.money.policy import Purse
from outlay.money.quote import Need
from outlay.state.worker import WorkerState
from outlay_protocol.budget import NOTHING, Amount


@dataclass
class _Waiter:
    need: Need
    reserve: Amount
    answered: anyio.Event = field(default_factory=anyio.Event)
    refusal: Stop | None = None


def refusal(need: Need, purse: Purse) -> Stop | None:
    if part := policy.lacking(need, purse):
        return Stop(part, needed=need.worst if purse.unspent.lacks(need.worst) else need.likely)
    return None


class Treasury:
    def __init__(self, recorder: Recorder, meter: Meter, on_stall: Callable[[bool], None]) -> None:
        """`on_stall` hears whether only a person can now move the run on."""
        self._emit, self._state, self._on_stall = recorder.emit, recorder.state, on_stall
        self._ledger, self._meter = recorder.state.ledger, meter
        self.reserve = policy.Reserve()
        self._waiters: dict[str, _Waiter] = {}
        self._line = anyio.Lock(fast_acquire=True)

    @property
    def pool(self) -> Amount:
        return self._ledger.run.free.beyond(self.reserve.whole)

    @property
    def has_line(self) -> bool:
        """Someone is waiting for room, and a newcomer goes behind."""
        return self._line.locked()

    def purse(self, worker: str, reserve: Amount) -> Purse:
        """`reserve` is what this worker must leave for the run's end."""
        run, others = self._ledger.run, self._unfinished(but=worker)
        kept, own = reserve, self._ledger[worker].free + run.free.beyond(reserve)
        rivals = 1
        if others:
            kept = sum(map(self._floor, others), kept)
            own = sum(map(self._spare, self._waiting_for(worker)), own)
            rivals = max(1, min(len(self._movers()), self._state.settings.workers))
        unspent, held = run.unspent, run.held
        if promised := self._meter.promised:
            # A tool call that is promised will be spent in full, unlike a hold.
            calls = Amount(tool_calls=promised.tool_calls)
            unspent, held = unspent - calls, held + promised - calls
        return Purse(unspent, held, kept, own, rivals, run.unconfirmed)

    def holds_up(self, worker: str) -> bool:
        """It waits for money or for a person."""
        return worker in self._waiters or worker in self._awaiting_a_person()

    def allocate(self, shares: Mapping[str, Amount]) -> None:
        for worker, amount in shares.items():
            self._emit(events.Allocated(worker, amount))

    def settle_up(self, worker: str) -> None:
        """Call this whenever the worker has been charged."""
        self._lend(worker, NOTHING)
        self._meter.changed.send()

    async def wait_for_room(self, worker: str, has_room: Callable[[], bool]) -> None:
        """In order of arrival, or one that needs much would never get it."""
        self._emit(events.Waiting(worker, "room"))
        async with self._line:
            await self._meter.changed.until(has_room)

    async def wait_for_turn(
        self, worker: str, need: Need, reserve: Amount, meanwhile: Callable[[], Awaitable[None]]
    ) -> None:
        """Wait as long as another worker might leave enough. Raises `Stop` once none can."""
        waiter = self._waiters[worker] = _Waiter(need, reserve)
        try:
            self.review()
            if not waiter.answered.is_set():
                self._emit(events.Waiting(worker, "budget"))
                await meanwhile()
            await waiter.answered.wait()
        finally:
            self._waiters.pop(worker, None)
        if waiter.refusal:
            raise waiter.refusal

    def lend_out_of_turn(self, worker: str, need: Need, reserve: Amount) -> bool:
        """Have all lend to it, if they can without touching their floors."""
        if possible := not policy.lacking(need, self.purse(worker, reserve)):
            self._lend(worker, need.likely)
        return possible

    def review(self) -> None:
        """Call this whenever a worker ends, or starts or stops waiting."""
        for worker in self._least_borrowed_first():
            waiter = self._waiters[worker]
            purse = self.purse(worker, waiter.reserve)
            if policy.may_go(waiter.need, purse) or purse.unspent.lacks(waiter.need.worst):
                self._wake(worker, refusal(waiter.need, purse))
        if self._waiters and not self._movers():
            self._break_the_stall()
        self._on_stall(bool(self._awaiting_a_person()) and not self._movers())

    def _break_the_stall(self) -> None:
        """Nobody has a share left to work with, so all lend to one. Failing that, one stops."""
        refusals = {}
        for worker in self._least_borrowed_first():
            waiter = self._waiters[worker]
            refusals[worker] = refusal(waiter.need, self.purse(worker, waiter.reserve))
            if not refusals[worker]:
                self._lend(worker, waiter.need.likely)
                return self._wake(worker, None)
        if not self._awaiting_a_person():
            self._wake(*next(iter(refusals.items())))
        return None

    def _lend(self, worker: str, need: Amount) -> None:
        """See that it has `need` free: from the pool, then those who wait for it, then the rest."""
        account = self._ledger[worker]
        if not (shortfall := need.beyond(account.free)):
            return
        loan = policy.loan(shortfall, self.pool)
        lenders = sorted(self._unfinished(but=worker), key=lambda w: -self._spare(w).nano_usd)
        for lender in dict.fromkeys([*self._waiting_for(worker), *lenders]):
            if lent := policy.loan(shortfall.beyond(loan), self._spare(lender)):
                self._emit(events.Reclaimed(lender.id, lent, to_pool=True))
                loan += lent
        loan = loan.within(self._ledger.run.free).combine(max, account.overdraft)
        self._emit(events.Borrowed(worker, loan))

    def _wake(self, worker: str, refused: Stop | None) -> None:
        waiter = self._waiters.pop(worker)
        waiter.refusal = refused
        waiter.answered.set()

    def _least_borrowed_first(self) -> list[str]:
        def debt(worker: str) -> int:
            return (self._ledger[worker].spent - self._ledger[worker].allocated).nano_usd

        return sorted(self._waiters, key=debt)

    def _floor(self, worker: WorkerState) -> Amount:
        account = self._ledger[worker.id]
        if worker.id in self._waiters:  # What it has is too little to be of use to it.
            return NOTHING
        if worker.id in self._awaiting_a_person():
            return account.free.beyond(NOTHING)
        return policy.floor(account.allocated, account.free)

    def _spare(self, worker: WorkerState) -> Amount:
        return self._ledger[worker.id].free.beyond(self._floor(worker))

    def _unfinished(self, *, but: str | None = None) -> list[WorkerState]:
        return [w for w in self._state.workers.values() if not w.outcome and w.id != but]

    def _waiting_for(self, worker: str) -> list[WorkerState]:
        """Its parents, and the subtasks that come after it or them."""
        awaited = {account.name for account in self._ledger[worker].lineage()}
        others = self._unfinished(but=worker)
        while more := {w.id for w in others if not awaited.isdisjoint(w.job.after)} - awaited:
            awaited |= more
        return [other for other in others if other.id in awaited]

    def _awaiting_a_person(self) -> list[str]:
        askers = (request.worker for request in self._state.approvals.values())
        return [worker for worker in askers if not self._state.workers[worker].outcome]

    def _movers(self) -> list[WorkerState]:
        unfinished = {worker.id: worker for worker in self._unfinished()}
        blocked = {
            *self._waiters,
            *self._awaiting_a_person(),
            *(worker.job.parent for worker in unfinished.values()),
            *(subtask for worker in unfinished.values() for subtask in worker.job.judges),
        }
        # After a resume, one that awaits its inputs again may have children, which wait with it.
        held_up = {w.id for w in unfinished.values() if unfinished.keys() & w.job.after}
        return [
            worker
            for worker in unfinished.values()
            if worker.id not in blocked
            and held_up.isdisjoint(each.name for each in self._ledger[worker.id].lineage())
        ]
