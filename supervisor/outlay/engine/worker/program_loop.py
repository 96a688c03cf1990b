"""The loop of a worker whose work is done by an outside program: run it, and review its output."""

from dataclasses import dataclass

from outlay import events
from outlay.engine.books.controls import Controls
from outlay.engine.books.ending import dismiss
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.outside.program import Guest
from outlay.engine.outside.tabs import Tabs
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.history import History
from outlay.engine.worker.loop import Review
from outlay.engine.worker.slot import Slot
from outlay.money.quote import Need
from outlay.state.phases import Phase


@dataclass(frozen=True)
class ProgramLoop:
    assignment: Assignment
    guest: Guest
    tabs: Tabs
    slot: Slot
    history: History
    controls: Controls
    recorder: Recorder

    async def run(self, review: Review | None) -> Stop | None:
        """Returns why it stopped, or None if its claim was accepted."""
        worker = self.assignment.worker
        try:
            with self.recorder.clock.move_on_at(self.assignment.wrap_up_by):
                while True:
                    if worker.phase is not Phase.CLAIMING:
                        dismiss(self.recorder, worker.verifier_name)
                        await self._run_once()
                    elif review and (objection := await review(worker)):
                        self.recorder.emit(events.Noted(worker.id, objection, "rejected"))
                    elif worker.phase is Phase.CLAIMING:  # If not, it has just been steered.
                        return None
            return Stop("deadline")
        except Stop as stop:
            return stop

    async def _run_once(self) -> None:
        """A program can't be told anything while it runs, so it is run again to hear it."""
        worker, settings = self.assignment.worker, self.recorder.state.settings
        try:
            await self.slot.take()
            await self.controls.until_let_go()
            # An account may be open for hours, and must not keep other accounts out.
            around = self.history.around_program(worker.id, alone=not settings.account)
            with self.controls.interruptible(worker.id) as interruption:
                async with around, self.tabs.open(self.assignment, self._wait_for_turn) as tab:
                    await self.recorder.commit()
                    sent, ended = list(worker.notes), await self.guest(tab)
        finally:
            self.slot.leave()
        if interruption.cancel_called:
            return
        stop = tab.stopping.why_short
        if not stop and ended.failure:
            cause = f" Its last request failed: {tab.last_failure}" * bool(tab.last_failure)
            stop = Stop("error", ended.failure + cause)
        self.recorder.emit(
            events.ProgramEnded(worker.id, ended.status, ended.output, not stop, sent)
        )
        if stop:
            raise stop

    async def _wait_for_turn(self, need: Need) -> None:
        async def leave() -> None:
            self.slot.leave()

        await self.assignment.wait_for_budget(need, leave)
        await self.slot.take()
