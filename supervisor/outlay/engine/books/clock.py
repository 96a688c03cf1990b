"""A run's running time. It stands still while only a person could move the run on, and while
the process is suspended.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import anyio.lowlevel

_PRECISION = 1e-6


class Clock:
    def __init__(self, elapsed: float, suspended: Callable[[], float] = lambda: 0.0) -> None:
        """It starts stopped, for the reason "queued". `suspended` is a running total of seconds."""
        self.suspended = suspended
        # Looked up once, since every event reads the clock.
        self._loop_time = anyio.lowlevel.current_token().backend_class.current_time
        self._elapsed = elapsed
        self._zero: float | None = None
        """While it runs, the waking time at which it would have read 0."""
        self._reasons = {"queued"}
        self._alarms: dict[anyio.CancelScope, Callable[[], float]] = {}
        self._until_next_alarm = anyio.CancelScope()

    def now(self) -> float:
        if self._zero is not None:
            self._elapsed = max(self._elapsed, self._waking_time() - self._zero)
        return self._elapsed

    def unix_time_of(self, elapsed: float) -> float:
        return time.time() + elapsed - self.now()

    def set_stopped(self, reason: str, stopped: bool) -> None:
        if stopped != (reason in self._reasons):
            now = self.now()
            self._reasons ^= {reason}
            self._zero = None if self._reasons else self._waking_time() - now
            self.ring()

    @contextmanager
    def stopped(self, reason: str) -> Iterator[None]:
        self.set_stopped(reason, True)
        try:
            yield
        finally:
            self.set_stopped(reason, False)

    @contextmanager
    def move_on_at(self, elapsed: float | Callable[[], float]) -> Iterator[anyio.CancelScope]:
        """It needs `keep_time` to be running. Call `ring` if a function's time comes closer."""
        with anyio.CancelScope() as scope:
            self._alarms[scope] = elapsed if callable(elapsed) else lambda: elapsed
            self.ring()
            try:
                yield scope
            finally:
                del self._alarms[scope]

    async def keep_time(self) -> None:
        # A scope's own deadline would fire on waking, before the suspension could be allowed for.
        while True:
            with anyio.CancelScope() as self._until_next_alarm:
                self.ring()
                await anyio.sleep_forever()

    def ring(self) -> None:
        """Cancel the scopes whose time has come, and wait for the next."""
        now, soonest = self.now(), math.inf
        for scope, due in self._alarms.items() if self._zero is not None else ():
            if (elapsed := due()) - now < _PRECISION:
                self._elapsed = max(self._elapsed, elapsed)
                scope.cancel()
            else:
                soonest = min(soonest, elapsed)
        self._until_next_alarm.deadline = self._loop_time() + soonest - now

    def _waking_time(self) -> float:
        return self._loop_time() - self.suspended()
