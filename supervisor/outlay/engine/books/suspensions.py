"""Measures the time in which this process could do nothing: stopped, frozen or asleep."""

import threading
import time
from typing import Self

_BEAT = 0.25
_SHORTEST = 1.0


class Suspensions:
    """A thread takes the time again and again. A gap that no work explains is a suspension."""

    def __init__(self) -> None:
        self._beat = time.monotonic(), time.process_time(), 0.0
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def seconds(self) -> float:
        """In all, with one that has just ended and that the thread has yet to see."""
        return self._seconds_at(time.monotonic())

    def _seconds_at(self, now: float) -> float:
        then, worked, total = self._beat
        if now - then < _SHORTEST:
            return total
        idle = now - then - (time.process_time() - worked)
        return total + idle if idle >= _SHORTEST else total

    def _watch(self) -> None:
        while not self._closed.wait(_BEAT):
            now = time.monotonic()
            self._beat = now, time.process_time(), self._seconds_at(now)
