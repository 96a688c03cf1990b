"""Holds a subtask's claim back for a little, in case others come that can share its verifier."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from outlay.engine.books.recorder import Recorder
from outlay.engine.books.treasury import Treasury
from outlay.state.phases import Phase
from outlay.state.worker import WorkerState

_FOR_ANY, _FOR_AWAITED = 1.0, 30.0
"""In seconds. The longer wait is for one without which nothing could start anyway."""


class Gathering:
    def __init__(self, treasury: Treasury, recorder: Recorder) -> None:
        self._treasury, self._state = treasury, recorder.state
        self._clock, self._changed = recorder.clock, recorder.changed
        self.present: list[WorkerState] = []

    @contextmanager
    def joined(self, worker: WorkerState) -> Iterator[None]:
        self.present.append(worker)
        try:
            yield
        finally:
            self.present.remove(worker)

    async def until_complete(self, worker: WorkerState, taken: Callable[[], object]) -> None:
        """Or until the claim is `taken` by another's verifier."""
        plan, began = self._state.plan, self._clock.now()
        inputs = [{*other.job.after} for other in plan if other.job.after]
        own = [each for each in inputs if worker.id in each]
        waits: list[tuple[float, Callable[[], bool]]] = [
            (_FOR_ANY, lambda: not any(map(self._has_one_coming, inputs))),
            (_FOR_AWAITED, lambda: not all(map(self._has_one_coming, own))),
        ]
        for seconds, complete in waits:
            # Not once half of the run's time is gone.
            with self._clock.move_on_at(min(began + seconds, self._state.limits.seconds / 2)):
                while not (complete() or taken()):
                    await self._changed.next().wait()

    def _has_one_coming(self, subtasks: set[str]) -> bool:
        workers = (self._state.workers[name] for name in subtasks)
        working = (w for w in workers if w.phase in (Phase.READY, Phase.THINKING, Phase.ACTING))
        return any(not self._treasury.holds_up(worker.id) for worker in working)
