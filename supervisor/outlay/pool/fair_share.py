"""A limited number of places, given first to the tenant, then the run, that holds fewest."""

from collections import Counter
from typing import NamedTuple

import anyio


class Holder(NamedTuple):
    tenant: str
    run: str


class FairShare:
    def __init__(self, places: int) -> None:
        self.size = self._free = places
        self._tenants: Counter[str] = Counter()
        self._runs: Counter[str] = Counter()
        self._waiting: dict[anyio.Event, Holder] = {}

    @property
    def in_use(self) -> int:
        return self.size - self._free

    async def acquire(self, holder: Holder) -> None:
        if self._free:
            self._count(holder, 1)
            return
        turn = anyio.Event()
        self._waiting[turn] = holder
        try:
            await turn.wait()
        except BaseException:
            if self._waiting.pop(turn, None) is None:
                self.release(holder)
            raise

    def release(self, holder: Holder) -> None:
        self._count(holder, -1)
        if self._waiting:
            turn = min(self._waiting, key=lambda turn: self._held_by(self._waiting[turn]))
            self._count(self._waiting.pop(turn), 1)
            turn.set()

    def owed_by(self, holder: Holder) -> bool:
        """Whether someone waits who would still hold no more than `holder`, given its place."""
        tenant, run = self._held_by(holder)
        return any(
            self._runs[other.run] + 1 < run
            if other.tenant == holder.tenant
            else self._tenants[other.tenant] + 1 < tenant
            for other in self._waiting.values()
        )

    def _held_by(self, holder: Holder) -> tuple[int, int]:
        return self._tenants[holder.tenant], self._runs[holder.run]

    def _count(self, holder: Holder, change: int) -> None:
        self._free -= change
        for counts, name in ((self._tenants, holder.tenant), (self._runs, holder.run)):
            counts[name] += change
            if not counts[name]:
                del counts[name]
