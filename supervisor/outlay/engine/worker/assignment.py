"""The terms on which one worker works: its model, tools, deadline, and claim on the budget."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from outlay import events
from outlay.engine.books.clock import Clock
from outlay.engine.books.treasury import Treasury
from outlay.engine.worker import prompts
from outlay.model.request import Preamble
from outlay.money import policy
from outlay.money.prices import Tariff, Tariffs, Usage
from outlay.money.quote import Need
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.messages import ToolSpec

_USUAL_TOKENS_A_SECOND = 50
_PATIENCE = 0.2
"""The share of its time that a worker waits for others, who may be in a slow tool."""


class Assignment:
    def __init__(
        self,
        worker: WorkerState,
        tools: dict[str, ToolSpec],
        state: RunState,
        clock: Clock,
        treasury: Treasury,
        tariffs: Tariffs,
        reserve_time: float,
    ) -> None:
        """`reserve_time` is the seconds that are kept for the run's end."""
        self.worker, self.tools, self._state = worker, tools, state
        self._clock, self._treasury, self.tariffs = clock, treasury, tariffs
        self._reserve_time = reserve_time
        job, agent = worker.job, worker.agent
        self.account = state.ledger[worker.id]
        self.depth = sum(1 for _ in self.account.lineage()) - 2
        self._preamble = prompts.preamble(worker, tools.values(), state)

        self._keeps_to_share = agent.draws_on == "share"
        self._uses_reserve = agent.draws_on == "reserve" and not job.parent
        one_of_many = job.id in state.subtasks and len(state.plan) > 1
        self.writes_the_answer = not (agent.ends_by or job.parent or one_of_many)
        self._speaks_last = agent.last_words and self.writes_the_answer
        """No closing call will follow its last words."""
        self.deadline = self.latest = self.wrap_up_by = self.submit_by = 0.0
        self._set_times()

    @property
    def tariff(self) -> Tariff:
        return self.tariffs(self.worker.model)

    @property
    def preamble(self) -> Preamble:
        if self._preamble.model != self.worker.model:
            self._preamble = prompts.preamble(self.worker, self.tools.values(), self._state)
        return self._preamble

    @property
    def context_window(self) -> int | None:
        return self._state.settings.context_window or self.tariff.context_window

    def purse(self, purpose: events.Purpose = "work") -> policy.Purse:
        return self._treasury.purse(self.worker.id, self._reserve(purpose))

    def available(self) -> Amount:
        """What it has, and could borrow if it is meant to."""
        if self._keeps_to_share:
            return self.account.allocated.beyond(self._used)
        return self.purse().spendable

    async def wait_for_budget(self, need: Need, meanwhile: Callable[[], Awaitable[None]]) -> None:
        """Wait until it is this worker's turn, or raise `Stop` if it never will be."""
        worker, reserve = self.worker.id, self._reserve("work")
        while True:
            patience = max(_PATIENCE * self.seconds_left(), 1)
            with self._clock.move_on_at(self._clock.now() + patience):
                return await self._treasury.wait_for_turn(worker, need, reserve, meanwhile)
            if self._treasury.lend_out_of_turn(worker, need, reserve):
                return None

    def seconds_left(self) -> float:
        return self.deadline - self._clock.now()

    @property
    def unix_deadline(self) -> float:
        return self._clock.unix_time_of(self.deadline)

    @property
    def short_of_time(self) -> bool:
        """A stated deadline would come before the money ran out, if workers took turns."""
        if not self._state.budget.deadline:
            return False
        run, now, end = self._state.ledger.run, self._clock.now(), self._state.limits.seconds
        writing = Usage(output=int(_USUAL_TOKENS_A_SECOND * (end - now)))
        too_slow_so_far = now / end > run.spent.nano_usd / run.limit.nano_usd
        return too_slow_so_far or self.tariff.cost(writing) < run.unspent.nano_usd

    def _set_times(self) -> None:
        """Each level stops a little before the one above it, which needs its last words."""
        end, reserve, now = self._state.limits.seconds, self._reserve_time, self._clock.now()
        self.deadline = end if self._uses_reserve else end - reserve * (1 + self.depth / 4)
        grace = reserve / (4 if self.depth else 2)
        self.wrap_up_by = end if self._speaks_last else self.deadline + grace
        self.latest = self.deadline
        """One that keeps to its share has a sooner deadline, unless an outage holds it up."""
        self.submit_by = now + 0.75 * (self.deadline - now)
        if self._keeps_to_share:
            # Cutting a call short costs its worst case, so it is asked well before it is stopped.
            self.submit_by = now + policy.PLANNER_SHARE * (end - now)
            self.deadline = min(self.deadline, now + 2 * (self.submit_by - now))

    @contextmanager
    def held_up(self) -> Iterator[None]:
        """An outage doesn't use up its share of the time, though it does use up the run's."""
        self.deadline = self.latest
        try:
            yield
        finally:
            if self._keeps_to_share:
                self._set_times()
                self._clock.ring()

    def _reserve(self, purpose: events.Purpose) -> Amount:
        """What it must leave for those who come after."""
        reserve = self._treasury.reserve
        if self._keeps_to_share:
            return policy.kept_from_planner(self._state.ledger.run.unspent + self._used)
        if self._uses_reserve or (purpose == "wrap_up" and self._speaks_last):
            return NOTHING
        return reserve.kept_from_last_words if purpose == "wrap_up" else reserve.whole

    @property
    def _used(self) -> Amount:
        """What was lost to an outage is the whole run's loss, and doesn't count against it."""
        return self.account.spent - Amount(self.account.unconfirmed)
