"""Stores the events that nothing has had to wait for, for all of a supervisor's runs."""

import contextlib
from collections.abc import Callable

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from outlay.engine.books.recorder import Recorder
from outlay.errors import JournalError
from outlay.events import AnyEvent
from outlay_protocol.pulse import Pulse

_DELAY = 0.008
"""A reply whose reads end within this is stored with the next call's hold, which saves a commit."""
_TRIPS_A_TURN = 5
"""Round the event loop. When it is busy, these outlast the delay however quick the reads are."""


class Flusher:
    def __init__(self, watcher: Callable[[Recorder, AnyEvent], None] | None = None) -> None:
        """`watcher` hears each event, with the recorder that can tell it when that is stored."""
        self._watcher = watcher
        self._changed: set[Recorder] = set()
        self._noted = Pulse()

    def note(self, recorder: Recorder, event: AnyEvent) -> None:
        self._changed.add(recorder)
        self._noted.send()
        if self._watcher:
            self._watcher(recorder, event)

    async def keep_flushing(self, commits: TaskGroup) -> None:
        while True:
            await self._noted.until(lambda: self._changed)
            due = [(recorder, recorder.log.appended) for recorder in self._changed]
            self._changed.clear()
            await anyio.sleep(_DELAY)
            for _ in range(_TRIPS_A_TURN):
                if due := [(each, seq) for each, seq in due if each.log.submitted < seq]:
                    await anyio.lowlevel.checkpoint()
            for recorder, _ in due:
                commits.start_soon(_commit, recorder)


async def _commit(recorder: Recorder) -> None:
    with contextlib.suppress(JournalError):  # The run hears of it before it next spends or acts.
        await recorder.commit(durable=False)
