"""A run's place among those that its supervisor has under way."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from outlay.concurrency import task_group
from outlay.engine.books.controls import Controls
from outlay.pool.fair_share import FairShare, Holder


@asynccontextmanager
async def place_in(queue: FairShare, holder: Holder, controls: Controls) -> AsyncIterator[None]:
    """It goes to another run for as long as only a person could move this one on."""
    held = False

    async def take() -> None:
        nonlocal held
        await queue.acquire(holder)
        held = True
        controls.set_queued(False)

    async def give_up_while_stalled() -> None:
        nonlocal held
        while True:
            await controls.stall_changed.until(lambda: controls.stalled)
            queue.release(holder)
            held = False
            controls.set_queued(True)
            await controls.stall_changed.until(lambda: not controls.stalled)
            await take()

    await take()
    try:
        async with task_group() as watching:
            if controls.attended:
                watching.start_soon(give_up_while_stalled)
            yield
            watching.cancel_scope.cancel()
    finally:
        if held:
            queue.release(holder)
