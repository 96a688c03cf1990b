"""A condition to wait on, with no lock."""

from collections.abc import Callable

import anyio


class Pulse:
    """Wakes those who wait for a condition, each time that it may have changed."""

    def __init__(self) -> None:
        self._next: anyio.Event | None = None

    def send(self) -> None:
        if self._next:
            self._next.set()
            self._next = None

    def next(self) -> anyio.Event:
        self._next = self._next or anyio.Event()
        return self._next

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self.next().wait()
