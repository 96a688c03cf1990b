"""One worker's claim on one of its run's `workers` places."""

import anyio


class Slot:
    def __init__(self, slots: anyio.Semaphore) -> None:
        self._slots, self._taken = slots, False

    async def take(self) -> None:
        if not self._taken:
            await self._slots.acquire()
            self._taken = True

    def leave(self) -> None:
        if self._taken:
            self._taken = False
            self._slots.release()
