"""A handle on a run that this process is running."""

from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

import anyio

from outlay.engine.run.conductor import Conductor
from outlay.engine.run.outcome import with_output
from outlay.engine.run.place import Place
from outlay.errors import Conflict
from outlay.events import AnyEvent
from outlay.runtime.control import check_steerable
from outlay.spec.commands import Cancel, Steer, check_command
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay.store.pages import PageReader
from outlay_protocol.result import Output, Result

T = TypeVar("T")


class Run(Generic[Output]):
    def __init__(
        self, conductor: Conductor, journal: Journal, output: Any, start_after: float
    ) -> None:
        self._conductor, self._journal = conductor, journal
        self._recorder, self._controls = conductor.recorder, conductor.controls
        self._output, self._start_after = output, start_after
        self._result: Result[Output] | None = None
        self._ended = anyio.Event()

    @property
    def id(self) -> str:
        return self.state.id

    @property
    def trace_id(self) -> str:
        return self.state.started.trace_id

    @property
    def state(self) -> RunState:
        """The fold over its events so far. For display: its shape is not a stable interface."""
        return self._recorder.state

    @property
    def elapsed(self) -> float:
        """Seconds of running time."""
        return self._recorder.clock.now()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    async def result(self) -> Result[Output]:
        """Wait for the run to end. Cancelling the wait leaves the run going."""
        await self._ended.wait()
        assert self._result
        return self._result

    async def events(self, after: int = 0) -> AsyncIterator[AnyEvent]:
        """Every event whose `seq` is above `after`, until the run ends.

        They are read from the journal, so a slow reader misses none and holds nothing up.
        """
        while page := await self.next_page(after, list[AnyEvent]):
            for event in page:
                if event.seq > self._recorder.log.stored:  # It belongs to a later resume.
                    break
                yield event
                after = event.seq

    async def next_page(self, after: int, read: PageReader[T]) -> T | None:
        """As `Journal.read_page`, once there is one. None if the run ends first.

        For Outlay's own service. It is not a stable interface.
        """
        log = self._recorder.log
        await self._recorder.committed.until(lambda: after < log.stored or self.done)
        if after >= log.stored:
            return None
        if latest := log.just_stored(after):
            return read(iter(latest))
        return await self._journal.read_page(self.id, after, read)

    def text(self) -> AsyncIterator[str]:
        """The answer as it is written, until the run ends. A `Withdrawn` takes back all the text
        before it, and the pieces after the last one add up to the result's `answer`.
        """
        return self._recorder.draft.read()

    async def see_through(self) -> Result[Output]:
        """As `result`, but cancelling the wait cancels the run."""
        try:
            return await self.result()
        except anyio.get_cancelled_exc_class():
            self.cancel()
            with anyio.CancelScope(shield=True):
                await self.result()
            raise

    def cancel(self, worker: str | None = None) -> None:
        """Stop the run, or one worker, whose budget then goes to the others."""
        if not self.state.ended:
            self._controls.obey(check_command(Cancel(worker), self.state.unfinished))
            if worker is None:
                self._recorder.log.stop_waiting()

    def steer(self, text: str, *, worker: str | None = None, interrupt: bool = False) -> None:
        """Tell every worker, or one, at its next turn. `interrupt` first stops its tool calls."""
        check_steerable(self.state.started)
        if self.state.ended or self._controls.finishing:
            raise Conflict(f"Run {self.id} has ended.", self.id)
        self._controls.obey(check_command(Steer(text, worker, interrupt), self.state.unfinished))

    def pause(self) -> None:
        """Start no more model or tool calls, and stop the clock, until `unpause`."""
        self._controls.set_paused(True)

    def unpause(self) -> None:
        self._controls.set_paused(False)

    async def _conduct(self, place: Place) -> Result:
        return await self._conductor.conduct(place, self._start_after)

    def _end(self, result: Result) -> None:
        self._result = with_output(result, self._output)
        self._recorder.draft.settle(result.answer)
        self._ended.set()
        self._recorder.committed.send()
