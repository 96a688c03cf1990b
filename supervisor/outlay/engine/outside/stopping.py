"""Whether a program must stop, and when its time to do so by itself is up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from outlay.engine.books.stops import Stop
from outlay_protocol.pulse import Pulse

_AFTER_REFUSAL, _AFTER_WRAP_UP, _AWAITING_WRAP_UP = 2.0, 10.0, 300.0


class Stopping:
    def __init__(self) -> None:
        self.stop: Stop | None = None
        """Once its main conversation is due a wrap-up, nothing more may start."""
        self.has_wrapped_up = False
        self.is_shared = False
        """Many programs make the calls, so one's wrap-up doesn't stop the others."""
        self._setback: Stop | None = None
        """A refusal or a cut reply, which counts only until a later call gets through."""
        self._kill_at = math.inf
        self._in_flight = 0
        self._changed = Pulse()

    @property
    def why_short(self) -> Stop | None:
        return self.stop or self._setback

    @contextmanager
    def during_call(self) -> Iterator[None]:
        self._in_flight += 1
        if not self.stop:
            self._setback, self._kill_at = None, math.inf
        try:
            yield
        finally:
            self._in_flight -= 1
            self._kill_at = max(self._kill_at, anyio.current_time() + _AFTER_REFUSAL)
            self._changed.send()

    def wrapping_up(self, stop: Stop) -> None:
        if not self.is_shared:
            self.stop = self.stop or stop

    def wrapped_up(self) -> None:
        self.has_wrapped_up = not self.is_shared
        self._kill_within(_AFTER_WRAP_UP)

    def cut(self, stop: Stop) -> None:
        self._setback = stop

    def refused(self, stop: Stop, *, has_more_to_say: bool) -> None:
        self._setback = stop
        self._kill_within(_AWAITING_WRAP_UP if has_more_to_say else _AFTER_REFUSAL)

    async def until_up(self) -> None:
        """Never while a paid call is in flight."""
        while self._in_flight or anyio.current_time() < self._kill_at:
            with anyio.CancelScope(deadline=math.inf if self._in_flight else self._kill_at):
                await self._changed.next().wait()

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, anyio.current_time() + seconds)
        self._changed.send()
