"""A limited number of places, given first to the tenant, then the run, that holds fewest.

One tenant may take them all. They can't be taken back in the middle of a call, so another that
then comes is lent places beyond the limit, and the first gets no more until those are made up for.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import anyio


class Holder(NamedTuple):
    tenant: str
    run: str


def has_room(size: int, held: Mapping[str, int], tenant: str) -> bool:
    """Whether `tenant` may have one more, given what each has. The total stays within 2 * size."""
    in_use, own = sum(held.values()), held.get(tenant, 0)
    if in_use < size:
        return True
    share = max(size // (len(held) + (tenant not in held)), 1)
    most = max(held.values(), default=0)
    # Nobody is lent more than it leaves, so that there is some for the next tenant too.
    return (most > share or most == size) and own < min(share, 2 * size - in_use)


class FairShare:
    def __init__(self, places: int) -> None:
        self.size = self._free = places  # `_free` is below zero while places are lent.
        self._tenants: Counter[str] = Counter()
        self._runs: Counter[str] = Counter()
        self._waiting: dict[str, dict[anyio.Event, Holder]] = {}
        """By tenant, with the one that was served last at the end."""

    @property
    def in_use(self) -> int:
        return self.size - self._free

    def has_room(self, tenant: str) -> bool:
        return self._free > 0 or has_room(self.size, self._tenants, tenant)

    def join(self, holder: Holder) -> anyio.Event:
        """Its turn, which is set once it has a place, perhaps at once. `leave` must follow."""
        turn = anyio.Event()
        self._waiting.setdefault(holder.tenant, {})[turn] = holder
        self._hand_out()
        return turn

    def leave(self, holder: Holder, turn: anyio.Event) -> None:
        if turn.is_set():
            return self.release(holder)
        del self._waiting[holder.tenant][turn]
        if not self._waiting[holder.tenant]:
            del self._waiting[holder.tenant]
        return None

    async def acquire(self, holder: Holder) -> None:
        if not (turn := self.join(holder)).is_set():
            try:
                await turn.wait()
            except BaseException:
                self.leave(holder, turn)
                raise

    def release(self, holder: Holder) -> None:
        self._count(holder, -1)
        self._hand_out()

    def owed_by(self, holder: Holder) -> bool:
        """Whether someone waits who would still hold no more than `holder`, given its place."""
        tenant, run = self.held_by(holder)
        neighbours = self._waiting.get(holder.tenant, {}).values()
        return any(self._tenants[other] + 1 < tenant for other in self._waiting) or any(
            self._runs[other.run] + 1 < run for other in neighbours
        )

    def held_by(self, holder: Holder) -> tuple[int, int]:
        """By its tenant, and by its run."""
        return self._tenants[holder.tenant], self._runs[holder.run]

    def _hand_out(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._tenants.__getitem__)
            if not self.has_room(tenant):
                return
            line = self._waiting.pop(tenant)
            turn, holder = min(line.items(), key=lambda waiter: self._runs[waiter[1].run])
            del line[turn]
            if line:
                self._waiting[tenant] = line
            self._count(holder, 1)
            turn.set()

    def _count(self, holder: Holder, change: int) -> None:
        self._free -= change
        for counts, name in ((self._tenants, holder.tenant), (self._runs, holder.run)):
            counts[name] += change
            if not counts[name]:
                del counts[name]
