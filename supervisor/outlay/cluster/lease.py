"""How long a worker on another machine may go on without word from its supervisor.

A host counts from when it sent a packet that was then acknowledged. A supervisor counts from when
it received one, which is later, and adds time for the kill. So the worker is dead before its work
is given to another, whatever the two clocks read.
"""

from collections.abc import Callable

import anyio

from outlay.cluster.warden import now

_BEATS = 5


class Lease:
    def __init__(self, seconds: float, since: float, margin: float = 0) -> None:
        self.seconds = seconds
        self.beat = seconds / _BEATS
        self.longest = seconds + margin
        self.until = since + self.longest
        self.on_renewal: Callable[[], object] = lambda: None

    @classmethod
    def granted(cls, seconds: float) -> "Lease":
        """The supervisor's side."""
        return cls(seconds, now(), margin=max(1, seconds / _BEATS))

    @property
    def held(self) -> bool:
        return now() < self.until

    def renew(self, since: float) -> None:
        """One that has lapsed stays so."""
        if self.held:
            self.until = since + self.longest
            self.on_renewal()

    async def lapse(self) -> None:
        while self.held:
            await anyio.sleep(min(self.until - now(), self.beat))
