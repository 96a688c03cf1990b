"""Whether a program must stop, and when its time to do so by itself is up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from outlay.engine.books.stops import Stop
from outlay.engine.outside.request import OutsideRequest
from outlay_protocol.pulse import Pulse

_AFTER_REFUSAL, _AFTER_WRAP_UP, _WHILE_OTHERS_GO_ON = 2.0, 10.0, 300.0


class Stopping:
    def __init__(self) -> None:
        self.stop: Stop | None = None
        """Once its last conversation has been wrapped up, nothing more may start."""
        self.is_shared = False
        """Many programs make the calls, so no conversation is the last."""
        self._setback: Stop | None = None
        """A wrap-up, a refusal or a cut reply, which counts only until the work goes on."""
        self._sub_agents: set[tuple[str, ...]] = set()
        self._kill_at = math.inf
        self._in_flight = 0
        self._changed = Pulse()

    @property
    def why_short(self) -> Stop | None:
        return self.stop or self._setback

    @contextmanager
    def during_call(self, request: OutsideRequest, last_because: Stop | None) -> Iterator[None]:
        self._in_flight += 1
        if not self.stop:
            self._kill_at = math.inf
        if request.sub_agent:
            self._sub_agents.add(request.sub_agent)
        else:
            self._setback = last_because
        try:
            yield
        finally:
            self._in_flight -= 1
            self._kill_at = max(self._kill_at, anyio.current_time() + _AFTER_REFUSAL)
            self._changed.send()

    def wrapped_up(self, stop: Stop, *, alone: bool, too_large: bool) -> None:
        """A main conversation has been. If its first request was `too_large`, another may fit."""
        if self._sub_agents:  # Each that worked in the background may yet wake it with its news.
            self._sub_agents.pop()
        elif alone and not (too_large or self.is_shared):
            self.stop = self.stop or stop
        self._kill_within(_AFTER_WRAP_UP if alone else _WHILE_OTHERS_GO_ON)

    def cut(self, stop: Stop) -> None:
        self._setback = stop

    def refused(self, stop: Stop, *, alone: bool) -> None:
        self._setback = stop
        self._kill_within(_AFTER_REFUSAL if alone or self.stop else _WHILE_OTHERS_GO_ON)

    async def until_up(self) -> None:
        """Never while a paid call is in flight."""
        while self._in_flight or anyio.current_time() < self._kill_at:
            with anyio.CancelScope(deadline=math.inf if self._in_flight else self._kill_at):
                await self._changed.next().wait()

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, anyio.current_time() + seconds)
        self._changed.send()
