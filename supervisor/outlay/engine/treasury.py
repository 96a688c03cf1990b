"""Moves a run's budget to where it is needed, and decides when waiting has become pointless."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import anyio

from outlay import events
from outlay.engine.ending import reclaim
from outlay.engine.recorder import Recorder
from outlay.money import policy
from outlay.money.ledger import Account
from outlay.worker_state import WorkerState
from outlay_protocol.budget import NOTHING, Amount, Part


@dataclass
class _Waiter:
    need: Amount
    refund: int
    answered: anyio.Event
    lacking: Part | None = None


class Treasury:
    def __init__(self, recorder: Recorder, on_stall: Callable[[bool], None]) -> None:
        """`on_stall` hears whether only a person can now move the run on."""
        self._emit, self._state, self._on_stall = recorder.emit, recorder.state, on_stall
        self._recorder, self._ledger = recorder, recorder.state.ledger
        self._waiters: dict[str, _Waiter] = {}
        self.reserve = NOTHING
        self._backed: set[str] = set()

    def pool(self, *, with_reserve: bool = False) -> Amount:
        return self._ledger.run.free.beyond(NOTHING if with_reserve else self.reserve)

    def allocate(self, shares: Mapping[str, Amount]) -> None:
        for worker, amount in shares.items():
            self._emit(events.Allocated(worker, amount))

    def top_up(self, worker: str, need: Amount, *, with_reserve: bool = False) -> Part | None:
        """See that the worker has `need` free, borrowing if it must, or say what is lacking."""
        free = self._ledger[worker].free
        if not free.lacks(need):
            return None
        shortfall, pool = need.beyond(free), self.pool(with_reserve=with_reserve)
        if lacking := pool.lacks(shortfall):
            return lacking
        borrowers = sum(not each.outcome for each in self._state.workers.values())
        self._emit(events.Borrowed(worker, policy.loan(shortfall, pool, borrowers)))
        return None

    def back_with_reserve(self, worker: str, need: Amount, refund: int) -> bool:
        """As a last resort, lend the reserve for the part of a hold that is likely to come back."""
        shortfall = need.beyond(self._ledger[worker].free)
        kept = self.reserve.beyond(Amount(refund))
        if self._ledger.run.free.beyond(kept).lacks(shortfall):
            return False
        self._emit(events.Borrowed(worker, shortfall))
        self._backed.add(worker)
        return True

    def restore_reserve(self, worker: str) -> None:
        if worker in self._backed:
            self._backed.remove(worker)
            reclaim(self._recorder, self._state.workers[worker], to_pool=True)

    def worth_waiting(self, worker: str) -> bool:
        return any(not w.outcome and w.id != worker for w in self._state.workers.values())

    async def wait_for(self, worker: str, need: Amount, refund: int) -> Part | None:
        """As `top_up`, but wait as long as another worker might leave enough."""
        waiter = self._waiters[worker] = _Waiter(need, refund, anyio.Event())
        self._emit(events.Waiting(worker, "budget"))
        try:
            self.review()
            await waiter.answered.wait()
        finally:
            self._waiters.pop(worker, None)
        return waiter.lacking

    def review(self) -> None:
        """Call this whenever a worker ends, or starts or stops waiting."""
        for worker in self._least_borrowed_first():
            if not self.top_up(worker, self._waiters[worker].need):
                self._wake(worker)
        if self._waiters and not self._anyone_can_move():
            self._pool_and_feed()
        self._on_stall(bool(self._awaiting_a_person()) and not self._anyone_can_move())

    def _pool_and_feed(self) -> None:
        needs = [(worker, self._waiters[worker].need) for worker in self._least_borrowed_first()]
        for worker, _ in needs:
            reclaim(self._recorder, self._state.workers[worker], to_pool=True)
        pool = self.pool()
        shares = policy.feed(pool, needs)
        for worker, need in [] if shares else needs:
            if self.back_with_reserve(worker, need, self._waiters[worker].refund):
                return self._wake(worker)
        if not shares and not self._awaiting_a_person():
            # None can go on, so each gets an equal part for its last words.
            shares = policy.split(pool, dict.fromkeys(self._waiters, 1.0))
            for waiter in self._waiters.values():
                waiter.lacking = pool.lacks(waiter.need)
        for worker, amount in shares.items():
            if amount:
                self._emit(events.Borrowed(worker, amount))
            self._wake(worker)
        return None

    def _wake(self, worker: str) -> None:
        self._waiters.pop(worker).answered.set()

    def _least_borrowed_first(self) -> list[str]:
        def debt(account: Account) -> int:
            return (account.limit - account.allocated).nano_usd

        return sorted(self._waiters, key=lambda worker: debt(self._ledger[worker]))

    def _awaiting_a_person(self) -> list[str]:
        askers = (request.worker for request in self._state.approvals.values())
        return [worker for worker in askers if not self._state.workers[worker].outcome]

    def _anyone_can_move(self) -> bool:
        unfinished = {w.id: w for w in self._state.workers.values() if not w.outcome}
        blocked = {
            *self._waiters,
            *self._awaiting_a_person(),
            *(worker.job.parent for worker in unfinished.values()),
        }

        def can_move(worker: WorkerState) -> bool:
            return worker.id not in blocked and not unfinished.keys() & worker.job.after

        return any(map(can_move, unfinished.values()))
