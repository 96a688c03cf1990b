"""A run's place among those that its supervisor has under way."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from outlay.concurrency import task_group
from outlay.engine.books.controls import Controls
from outlay.engine.books.recorder import Recorder
from outlay.pool.fair_share import FairShare, Holder


class Place:
    """It joins the queue as it is made, so that the run's status is known at once."""

    def __init__(self, queue: FairShare, recorder: Recorder, controls: Controls) -> None:
        state = recorder.state
        # An account uses no process, so it never queues.
        self._queue = FairShare(1) if state.settings.account else queue
        self._holder = Holder(state.tenant, state.id)
        self._log, self._controls = recorder.log, controls
        self._turn: anyio.Event | None = None
        self._join()

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        """It goes to another run for as long as only a person could move this one on."""
        await self._wait_for_turn()
        if not self._controls.attended:
            yield
            return
        async with task_group() as watching:
            watching.start_soon(self._give_up_while_stalled)
            yield
            watching.cancel_scope.cancel()

    def leave(self) -> None:
        if turn := self._turn:
            self._turn = None
            self._queue.leave(self._holder, turn)

    def _join(self) -> None:
        self._turn = self._queue.join(self._holder)
        self._log.queued = not self._turn.is_set()

    async def _wait_for_turn(self) -> None:
        assert self._turn
        if self._log.queued:
            await self._log.store_status()
            await self._turn.wait()
            self._log.queued = False
            await self._log.store_status()
        self._controls.set_queued(False)

    async def _give_up_while_stalled(self) -> None:
        controls = self._controls
        while True:
            await controls.stall_changed.until(lambda: controls.stalled)
            self.leave()
            controls.set_queued(True)
            await controls.stall_changed.until(lambda: not controls.stalled)
            self._join()
            await self._wait_for_turn()
