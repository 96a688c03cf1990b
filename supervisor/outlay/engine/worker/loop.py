"""One worker's loop: a turn with the model, a turn with the tools, and so on to a verdict."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from outlay import events
from outlay.engine.books.ending import dismiss, tie_up
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import EXPLANATIONS, Stop
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.cache_renewal import CacheRenewal
from outlay.engine.worker.delegation import Delegation
from outlay.engine.worker.model_turn import ModelTurn
from outlay.engine.worker.process_slot import ProcessSlot
from outlay.engine.worker.summaries import Summaries
from outlay.engine.worker.tool_turn import ToolTurn
from outlay.state.phases import Phase
from outlay.state.worker import WorkerState
from outlay_protocol.result import LIMITS

Review = Callable[[WorkerState], Awaitable[str | None]]
"""Judges a worker's claim. Returns what to tell the worker if it is not accepted."""


@dataclass(frozen=True)
class WorkerLoop:
    assignment: Assignment
    model_turn: ModelTurn
    tool_turn: ToolTurn
    delegation: Delegation
    summaries: Summaries
    renewal: CacheRenewal
    slot: ProcessSlot
    recorder: Recorder

    async def run(self, review: Review | None) -> Stop | None:
        """Returns why it stopped, or None if its claim was accepted."""
        while True:
            async with self.renewal:
                stop = await self._work_until_stopped(review)
            if stop:
                await self._wrap_up(stop)
            if stop or self._worker.phase is Phase.CLAIMING:  # If not, it has just been steered.
                return stop

    async def _work(self, review: Review | None) -> None:
        while True:
            match self._worker.phase:
                case Phase.ACTING if self.tool_turn.delegations:
                    await self.slot.leave()
                    await self.delegation.run_children()
                case Phase.ACTING:
                    await self.tool_turn.take()
                case Phase.CLAIMING:
                    await self.slot.leave()
                    if review and (objection := await review(self._worker)):
                        self.recorder.emit(events.Noted(self._worker.id, objection, "rejected"))
                    if self._worker.phase is Phase.CLAIMING:
                        return
                case _:
                    dismiss(self.recorder, self._worker.verifier_name)
                    await self.model_turn.take()

    async def _work_until_stopped(self, review: Review | None) -> Stop | None:
        try:
            with self.recorder.clock.move_on_at(lambda: self.assignment.deadline):
                await self._work(review)
                return None
            return Stop("deadline")
        except Stop as stop:
            return stop
        finally:
            await self.slot.leave()

    async def _wrap_up(self, stop: Stop) -> None:
        worker = self._worker
        tie_up(self.recorder, worker, EXPLANATIONS[stop.reason])
        has_more_to_say = worker.exchanges and not (worker.last_words or worker.claim)
        state = self.recorder.state
        is_pointless = state.stands_still or state.lacks_only_a_slice(stop.reason)
        worth_asking = stop.reason in (*LIMITS, "stuck") and not is_pointless
        if worker.agent.last_words and has_more_to_say and worth_asking:
            with self.recorder.clock.move_on_at(self.assignment.wrap_up_by):
                await self.summaries.wrap_up(stop)

    @property
    def _worker(self) -> WorkerState:
        return self.assignment.worker
