"""Small things that anyio lacks."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises a lone error as itself, so that callers can catch it by type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        if any(type(error) is not type(first) for error in errors.exceptions):
            raise
        raise first from first.__cause__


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
