"""What can be done to a run from outside while it goes: halt, pause, cancel, steer and decide."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import anyio
import anyio.lowlevel

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.spec.commands import Cancel, Command, Decide, Steer
from outlay_protocol.pulse import Pulse

_Scopes = dict[str, anyio.CancelScope]


class Controls:
    def __init__(self, recorder: Recorder, *, attended: bool) -> None:
        """A run that is not `attended` has nobody to ask, and parks when it needs a person."""
        self._recorder, self._state, self.attended = recorder, recorder.state, attended
        self.scope = anyio.CancelScope()
        """Around all of the run's work."""
        self.halted: Stop | None = None
        self.parked = self.paused = self.stalled = False
        self.stall_changed = Pulse()
        self.left_for_later: set[str] = set()
        """The requests that the approver will not answer."""
        self._queued = False
        self.finishing = False
        """Its answer is settled, so an instruction would be too late."""
        self.collect_mail: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint
        """Obeys the commands that wait in the journal, without waiting for the next poll."""
        self._workers: _Scopes = {}
        self._tool_turns: _Scopes = {}

    def halt(self, stop: Stop, *, parked: bool = False) -> None:
        """End the run now, with no more model calls."""
        # A person's cancel also ends a run that was only about to park.
        if not self.halted or stop.reason == "cancelled":
            self.halted, self.parked = stop, parked
            self.scope.cancel()

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._recorder.clock.set_stopped("paused", paused)
        self._recorder.changed.send()

    def set_queued(self, queued: bool) -> None:
        self._queued = queued
        self._recorder.clock.set_stopped("queued", queued)
        self._recorder.changed.send()

    @property
    def held_back(self) -> bool:
        return self.paused or self._queued

    async def until_let_go(self) -> None:
        await self._recorder.changed.until(lambda: not self.held_back)

    def set_stalled(self, stalled: bool) -> None:
        """It is stalled when only a person can move it on."""
        self._recorder.clock.set_stopped("person", stalled)
        self.stalled = stalled
        self.stall_changed.send()
        if stalled and not self._expects_a_decision:
            self.halt(Stop("approval"))

    @property
    def _expects_a_decision(self) -> bool:
        state = self._state
        awaited = {
            name for name, e in state.approvals.items() if not state.workers[e.worker].outcome
        }
        return self.attended and bool(awaited - self.left_for_later)

    def hears(self, command: Command) -> bool:
        """If not, the command stays in the journal until the run is resumed."""
        if self._state.ended:
            return False
        return command == Cancel() or not (self.halted or self.finishing)

    def obey(self, command: Command) -> None:
        emit = self._recorder.emit
        match command:
            case Cancel(None):
                self.halt(Stop("cancelled"))
            case Cancel(str(worker)) if worker in self._state.unfinished:
                emit(events.CancelAsked(worker))
                if scope := self._workers.get(worker):
                    scope.cancel()
            case Steer(text, worker, interrupt):
                emit(events.Steered(text, worker))
                for name, scope in self._tool_turns.items():
                    if interrupt and worker in (None, name):
                        scope.cancel()
            case Decide(approval, decision) if approval in self._state.approvals:
                asked = self._state.approvals[approval]
                emit(events.ApprovalDecided(asked.worker, approval, decision))
                # A denial's reason is in the call's result.
                if decision.approved and (reason := decision.reason.strip()):
                    said = f"A person approved your {asked.request.tool} call, and said: {reason}"
                    emit(events.Noted(asked.worker, said, "nudge"))
                self.set_stalled(False)

    def cancellable(self, worker: str) -> AbstractContextManager[anyio.CancelScope]:
        """A scope that a cancel of this worker ends."""
        return _scope(self._workers, worker)

    def interruptible(self, worker: str) -> AbstractContextManager[anyio.CancelScope]:
        """A scope that an instruction with `interrupt` ends."""
        return _scope(self._tool_turns, worker)


@contextmanager
def _scope(scopes: _Scopes, worker: str) -> Iterator[anyio.CancelScope]:
    with anyio.CancelScope() as scopes[worker]:
        try:
            yield scopes[worker]
        finally:
            del scopes[worker]
