"""The course of an account: a run whose one worker is an outside program, with all the budget."""

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside.program import Guest
from outlay.engine.run.outcome import Ending
from outlay.engine.run.planning import WHOLE_TASK
from outlay.engine.worker.crew import Crew


async def host(
    guest: Guest, crew: Crew, treasury: Treasury, recorder: Recorder, ending: Ending
) -> None:
    state = recorder.state
    recorder.emit(events.Planned([events.Job(id=WHOLE_TASK, role="program", goal=state.task)]))
    treasury.allocate({WHOLE_TASK: treasury.pool})
    recorder.emit(events.Briefed(WHOLE_TASK, state.task))
    ended = await crew.oversee(state.workers[WHOLE_TASK], guest=guest)
    if ended.status != "completed":
        ending.stop = Stop(ended.stop_reason, ended.error)
