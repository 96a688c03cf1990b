"""Gives up on a stream that has gone quiet. For asyncio."""

import asyncio
from types import TracebackType
from typing import Self

import anyio

_SECOND_LOOK = 0.1


class Silence:
    """Raises `TimeoutError` from its block after `seconds` in which nothing came.

    It looks twice. When a stopped process wakes, timers fire before what has come is read.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._loop = seconds, asyncio.get_running_loop()
        self._heard = self._loop.time()
        self._has_fallen = False
        self.scope = anyio.CancelScope()
        """Cancelling it leaves the block with no error."""

    def __enter__(self) -> Self:
        self.scope.__enter__()
        self._timer = self._loop.call_later(self._seconds, self._look, False)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        self._timer.cancel()
        was_cancelled = self.scope.__exit__(kind, error, trace)
        if was_cancelled and self._has_fallen:
            raise TimeoutError
        return was_cancelled

    def hear(self) -> None:
        self._heard = self._loop.time()

    def _look(self, again: bool) -> None:
        left = self._heard + self._seconds - self._loop.time()
        if left <= 0 and again:
            self._has_fallen = True
            self.scope.cancel()
        else:
            self._timer = self._loop.call_later(max(left, _SECOND_LOOK), self._look, left <= 0)
