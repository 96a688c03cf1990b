"""Works through a plan: each subtask gets a share, and starts when its inputs are ready."""

from operator import attrgetter

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.ending import end_worker
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import NotStarted, Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.run import follow_up, reopening
from outlay.engine.run.reserve import reserve_for
from outlay.engine.run.verification import Verification
from outlay.engine.worker import prompts
from outlay.engine.worker.crew import Crew
from outlay.engine.worker.loop import Review
from outlay.engine.worker.toolkit import Toolkit, limited_to
from outlay.money import policy
from outlay.money.prices import Tariffs
from outlay.state.worker import WorkerState
from outlay_protocol.result import LIMITS

_seq = attrgetter("seq")


class Subtasks:
    def __init__(
        self,
        crew: Crew,
        toolkit: Toolkit,
        verification: Verification,
        tariffs: Tariffs,
        treasury: Treasury,
        recorder: Recorder,
    ) -> None:
        self._crew, self._toolkit, self._verification = crew, toolkit, verification
        self._tariffs, self._treasury = tariffs, treasury
        self._recorder, self._state, self._emit = recorder, recorder.state, recorder.emit

    async def run(self) -> None:
        """Run the unfinished subtasks. What they leave then goes to those that ran short."""
        run, spent = self._state.ledger.run, None
        while True:
            async with task_group() as subtasks:
                for worker in self.hand_out_shares():
                    subtasks.start_soon(self._run_one, worker)
            again = reopening.with_what_is_left(self._state, self._treasury.pool)
            if not again or run.spent == spent:
                return
            spent = run.spent
            self._emit(events.Reopened([worker.id for worker in again]))

    def hand_out_shares(self) -> list[WorkerState]:
        """Set the reserve, and split the rest among the unfinished subtasks, which it returns."""
        unfinished = [worker for worker in self._state.plan if not worker.outcome]
        self._keep_reserve()
        weights = {worker.id: worker.job.weight for worker in unfinished}
        self._treasury.allocate(policy.split(self._treasury.pool, weights))
        return unfinished

    def why_short(self) -> Stop | None:
        """Why the plan fell short. A limit comes first, since raising it is the remedy."""
        plan, pool = self._state.plan, self._treasury.pool
        short = [w.outcome for w in plan if w.outcome and w.outcome.status != "completed"]
        # An earlier one may only have been keeping off the others' floors.
        if last := max((e for e in short if e.stop_reason in LIMITS), key=_seq, default=None):
            return Stop(reopening.still_lacking(last, pool) or last.stop_reason, last.error)
        first = min(short, key=_seq, default=None)
        return Stop(first.stop_reason, first.error) if first else None

    async def _run_one(self, worker: WorkerState) -> None:
        state = self._state
        inputs = [state.workers[name] for name in worker.job.after]
        await self._recorder.changed.until(
            lambda: all(each.outcome for each in inputs) or worker.cancel_asked
        )
        if not worker.cancel_asked:
            for outcome in (each.outcome for each in inputs):
                if outcome and outcome.status in ("failed", "cancelled"):
                    why = f"It was not started, because {outcome.worker} did not finish."
                    end_worker(self._recorder, worker, NotStarted(outcome.stop_reason, why))
                    return self._treasury.review()
            await self._brief(worker, inputs)
        await self._crew.oversee(worker, self._review_for(worker))
        return self._keep_reserve()

    async def _brief(self, worker: WorkerState, inputs: list[WorkerState]) -> None:
        given = prompts.fingerprint(inputs)
        # Finished work is not done again for a result that is still partial.
        whole = {each.id for each in inputs}.isdisjoint(self._state.unfinished)
        if worker.brief is None:
            files = await self._toolkit.listing(limited_to(worker))
            roster = prompts.roster(self._state, self._tariffs, worker)
            brief = prompts.worker_brief(worker.job, self._state, files, roster)
            if carried_on := follow_up.carrying_on(worker, self._toolkit, self._state):
                self._emit(events.Briefed(worker.id, brief, given))
                self._emit(carried_on)
            else:
                self._emit(events.Briefed(worker.id, prompts.recapped(brief, self._state), given))
        elif given != worker.inputs and (whole or not worker.claim):
            self._emit(events.Briefed(worker.id, prompts.changed_inputs(inputs), given))

    def _review_for(self, worker: WorkerState) -> Review | None:
        plan = self._state.plan
        if len(plan) == 1:
            return self._verification.review_output
        if self._state.settings.verify and any(worker.id in other.job.after for other in plan):
            return self._verification.review_subtask
        return None

    def _keep_reserve(self) -> None:
        results = [w.outcome.answer if w.outcome else None for w in self._state.plan]
        self._treasury.reserve = reserve_for(self._state, self._tariffs, results)
