"""The supervisor's loop for one run: survey, plan, work, close, verify.

Each step first looks at what the run's events say has been done, so a resume is the same walk.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import anyio
import anyio.to_thread

from outlay.concurrency import task_group
from outlay.engine.books.controls import Controls
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop
from outlay.engine.run.closing import Closing
from outlay.engine.run.outcome import Ending, finish
from outlay.engine.run.place import Place
from outlay.engine.run.planning import Planning
from outlay.engine.run.subtasks import Subtasks
from outlay.engine.run.survey import Survey
from outlay.engine.worker.history import History
from outlay.errors import JournalAway, JournalError
from outlay.state.run import RunState
from outlay_protocol.result import Result
from outlay_workers.sandbox.scratch import discard_scratch

_log = logging.getLogger("outlay")

E = TypeVar("E", bound=BaseException)


@dataclass(frozen=True)
class Course:
    survey: Survey
    planning: Planning
    subtasks: Subtasks
    closing: Closing
    controls: Controls
    state: RunState

    async def perform(self, ending: Ending) -> None:
        state = self.state
        await self.survey.make()
        if not state.plans:
            await self.planning.make_plan()
        if state.settings.plan_only:
            self.subtasks.hand_out_shares()
            ending.answer = self.planning.as_file()
            return
        await self.subtasks.run()
        while await self.planning.replan():
            await self.subtasks.run()
        ending.stop = self.subtasks.why_short()
        if not (ending.stop and state.stands_still):
            await self.closing.write_answer(ending)
        if not ending.stop:
            await self.closing.verify_and_repair(ending, self.controls)


@dataclass(frozen=True)
class Conductor:
    perform: Callable[[Ending], Awaitable[None]]
    history: History
    controls: Controls
    recorder: Recorder

    async def conduct(self, place: Place, start_after: float = 0.0) -> Result:
        """Always returns a result, whatever goes wrong."""
        ending, controls, recorder = Ending(), self.controls, self.recorder
        is_account = recorder.state.settings.account
        try:
            with controls.scope:
                async with task_group() as group:
                    group.start_soon(recorder.clock.keep_time)
                    await anyio.sleep(start_after)
                    async with place.taken(), self.history:
                        await self.perform(ending)
                        ending.reached = controls.finishing = True
                    group.cancel_scope.cancel()
            if controls.scope.cancelled_caught or not ending.reached:
                ending.stop = controls.halted
        except* Stop as stops:
            ending.stop = _first(stops)
        except* (Fatal, JournalError) as errors:
            stopped_waiting = controls.halted if errors.subgroup(JournalAway) else None
            ending.stop = stopped_waiting or Stop("error", str(_first(errors)))
        except* Exception as errors:
            _log.exception("Run %s failed", recorder.state.id)
            ending.stop = Stop("error", f"Outlay failed: {_first(errors)!r}")
        finally:
            place.leave()
        parked = controls.parked and ending.stop is controls.halted and not is_account
        waits = ending.stop and ending.stop.reason == "approval"
        goes_on_later = parked or waits or recorder.log.is_lost
        if recorder.state.sandboxed and not goes_on_later:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(discard_scratch, recorder.state.id)
        return await finish(recorder, ending, parked=parked)


def _first(errors: BaseExceptionGroup[E]) -> E:
    first = errors.exceptions[0]
    return _first(first) if isinstance(first, BaseExceptionGroup) else first
