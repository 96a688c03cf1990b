"""A run's running time, which stands still while only a person could move the run on."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class Clock:
    def __init__(self, elapsed: float) -> None:
        """It starts stopped, for the reason "queued"."""
        self._elapsed = elapsed
        self._running_since: float | None = None
        self._reasons = {"queued"}
        self._alarms: dict[anyio.CancelScope, float] = {}

    def now(self) -> float:
        if self._running_since is None:
            return self._elapsed
        return self._elapsed + anyio.current_time() - self._running_since

    def unix_time_of(self, elapsed: float) -> float:
        return time.time() + elapsed - self.now()

    def set_stopped(self, reason: str, stopped: bool) -> None:
        if stopped == (reason in self._reasons):
            return
        self._elapsed = self.now()
        self._reasons ^= {reason}
        self._running_since = None if self._reasons else anyio.current_time()
        for scope, elapsed in self._alarms.items():
            scope.deadline = self._deadline(elapsed)

    @contextmanager
    def stopped(self, reason: str) -> Iterator[None]:
        self.set_stopped(reason, True)
        try:
            yield
        finally:
            self.set_stopped(reason, False)

    @contextmanager
    def move_on_at(self, elapsed: float) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope(deadline=self._deadline(elapsed)) as scope:
            self._alarms[scope] = elapsed
            try:
                yield scope
            finally:
                del self._alarms[scope]

    def _deadline(self, elapsed: float) -> float:
        if self._running_since is None:
            return math.inf
        return self._running_since + elapsed - self._elapsed
