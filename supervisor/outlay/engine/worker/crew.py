"""A run's workers. This puts each one together from its parts, and sees it to its end."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import anyio

from outlay import events
from outlay.engine.books.controls import Controls
from outlay.engine.books.ending import end_worker
from outlay.engine.books.meter import Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside.program import Guest
from outlay.engine.outside.tabs import Tabs
from outlay.engine.worker.approval import Approvals
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Attempts
from outlay.engine.worker.cache_renewal import CacheRenewal
from outlay.engine.worker.commands import run_command
from outlay.engine.worker.delegation import Delegation
from outlay.engine.worker.fallback import Fallback
from outlay.engine.worker.fees import Fees
from outlay.engine.worker.history import History
from outlay.engine.worker.loop import Review, WorkerLoop
from outlay.engine.worker.model_turn import ModelTurn
from outlay.engine.worker.process_slot import ProcessSlot
from outlay.engine.worker.program_loop import ProgramLoop
from outlay.engine.worker.retries import Retries
from outlay.engine.worker.slot import Slot
from outlay.engine.worker.summaries import Summaries
from outlay.engine.worker.tool_gate import ToolGate
from outlay.engine.worker.tool_turn import ToolTurn
from outlay.engine.worker.toolkit import Toolkit
from outlay.money import policy
from outlay.pool.pool import ProcessSource
from outlay.state.worker import WorkerState
from outlay_protocol.budget import Amount
from outlay_protocol.messages import ToolSpec
from outlay_workers.toolbox import Toolbox

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway


class Crew:
    def __init__(
        self,
        gateway: "Gateway",
        processes_for: Callable[[Iterable[ToolSpec]], ProcessSource],
        toolkit: Toolkit,
        approvals: Approvals,
        history: History,
        tabs: Tabs,
        meter: Meter,
        treasury: Treasury,
        controls: Controls,
        recorder: Recorder,
    ) -> None:
        self._gateway, self._processes_for, self._tabs = gateway, processes_for, tabs
        self._toolkit, self._approvals, self._history = toolkit, approvals, history
        self._meter, self._treasury, self._controls = meter, treasury, controls
        self._recorder, self._state = recorder, recorder.state
        self._slots = anyio.Semaphore(self._state.settings.workers, fast_acquire=True)
        seconds_left = max(self._state.limits.seconds - recorder.clock.now(), 0)
        self._reserve_time = policy.reserve_time(seconds_left)

    async def oversee(
        self, worker: WorkerState, review: Review | None = None, guest: Guest | None = None
    ) -> events.WorkerEnded:
        """Take a worker from wherever its events leave it to its end. A `guest` does its work."""
        if not worker.outcome:
            stop: Stop | None = Stop("cancelled")
            if not worker.cancel_asked:
                with self._controls.cancellable(worker.id):
                    stop = await self._loop_for(worker, guest).run(review)
            end_worker(self._recorder, worker, stop)
            self._treasury.review()
        assert worker.outcome
        return worker.outcome

    def hire(self, job: events.Job, brief: str) -> None:
        self._recorder.emit(events.Hired(job))
        self._recorder.emit(events.Briefed(job.id, brief))

    async def consult(
        self, job: events.Job, brief: str, share: Amount, review: Review | None = None
    ) -> events.WorkerEnded:
        """Hire a worker for one job and oversee it, unless that was done before a resume."""
        if job.id not in self._state.workers:
            self.hire(job, brief)
        worker = self._state.workers[job.id]
        if not worker.outcome:
            self._treasury.allocate({job.id: share})
        return await self.oversee(worker, review)

    def _loop_for(self, worker: WorkerState, guest: Guest | None) -> WorkerLoop | ProgramLoop:
        meter, treasury, controls = self._meter, self._treasury, self._controls
        recorder, clock, toolkit = self._recorder, self._recorder.clock, self._toolkit
        tools, hosted = toolkit.given_to(worker)
        tariffs = self._gateway.tariffs(self._state.settings.price_of)
        terms = Assignment(worker, tools, self._state, clock, treasury, tariffs, self._reserve_time)
        place, tabs = Slot(self._slots), self._tabs
        if worker.is_program:
            guest = guest or functools.partial(run_command, worker, recorder, tabs.proxy)
            return ProgramLoop(terms, guest, tabs, place, self._history, controls, recorder)

        slot = ProcessSlot(terms, recorder, self._processes_for(tools.values()), place, toolkit)
        attempts = Attempts(terms, self._gateway, meter, treasury, recorder)
        fallback = Fallback(terms, self._gateway, recorder)
        retries = Retries(terms, attempts, fallback, slot, treasury, controls, recorder)
        summaries = Summaries(terms, retries, attempts, meter, recorder)
        model_turn = ModelTurn(terms, retries, attempts, summaries, fallback, recorder)
        renewal = CacheRenewal(terms, attempts, controls, clock)

        gate = ToolGate(terms, toolkit, self._approvals, recorder)
        tool_turn = ToolTurn(
            terms,
            slot,
            Toolbox(hosted, toolkit.context_for(worker)),
            gate,
            self._approvals,
            self._history,
            Fees(terms, meter, treasury, recorder),
            tabs,
            meter,
            treasury,
            controls,
            recorder,
        )
        delegation = Delegation(terms, tool_turn, toolkit, treasury, recorder, self.oversee)
        return WorkerLoop(
            terms, model_turn, tool_turn, delegation, summaries, renewal, slot, recorder
        )
