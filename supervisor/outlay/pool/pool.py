"""Starts processes as they are needed, keeps them for reuse, and shares them between runs."""

import os
from collections.abc import Callable
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from outlay.pool.fair_share import FairShare, Holder
from outlay.pool.link import Link, Transport, WorkerUnavailable
from outlay_protocol.pulse import Pulse

_SPARES = 1
"""With one always warm, a killed process's successor is at work at once."""
_MOST_SPARES = 4
_SPARE_DELAY = 0.5
"""A program that is over sooner has no use for a spare, which would only compete with it."""
_STARTING_AT_ONCE = max(os.cpu_count() or 0, 2)
"""With more, none of a burst would be ready until nearly all were."""


class ProcessSource(Protocol):
    """Where a run gets its processes: a `Pool` on this machine, or hosts on others."""

    places: FairShare

    async def acquire(self, holder: Holder, workspace: str, waiting: Callable[[], None]) -> Link:
        """`waiting` is called if no host takes the work at once. Raises `WorkerUnavailable`."""

    def release(self, holder: Holder, link: Link | None) -> None: ...


class Pool:
    def __init__(self, transport: Transport, size: int, group: TaskGroup) -> None:
        self.places = FairShare(size)
        self._transport, self._group = transport, group
        self._idle: list[Link] = []
        self._starting: set[anyio.CancelScope] = set()
        self._delays: list[anyio.CancelScope] = []
        self._wanting: list[Holder] = []
        self._cores = anyio.Semaphore(_STARTING_AT_ONCE)
        self._failure: WorkerUnavailable | None = None
        self._changed = Pulse()

    @property
    def _wanted(self) -> int:
        return len(self._wanting)

    def warm_up(self) -> None:
        self._start_until(self._wanted + _SPARES)

    async def until_warm(self) -> None:
        """Raises `WorkerUnavailable` if the processes that `warm_up` began couldn't start."""
        await self._changed.until(lambda: not self._starting)
        if self._failure:
            raise self._failure

    async def acquire(
        self, holder: Holder, workspace: str = "", waiting: Callable[[], None] | None = None
    ) -> Link:
        await self.places.acquire(holder)
        self._wanting.append(holder)
        earlier = self._failure
        try:
            self._start_until(self._wanted)
            self._warm_up_later()
            while not self._has_one_for(holder):
                await self._changed.next().wait()
                if self._failure and self._failure is not earlier and not self._idle:
                    raise WorkerUnavailable(str(self._failure))
            return self._idle.pop()
        except BaseException:
            self.places.release(holder)
            raise
        finally:
            self._wanting.remove(holder)
            if self._idle and self._wanting:
                self._changed.send()

    def release(self, holder: Holder, link: Link | None) -> None:
        """Give a place back, with its process if that is fit for another assignment."""
        if link:
            self._idle.append(link)
            self._changed.send()
        self.places.release(holder)
        if len(self._idle) > self.places.size + _SPARES + 1:  # Some were for places that were lent.
            self._group.start_soon(self._idle.pop(0).kill)

    async def aclose(self) -> None:
        for scope in (*self._starting, *self._delays):
            scope.cancel()
        await self._changed.until(lambda: not self._starting)
        async with anyio.create_task_group() as killing:
            while self._idle:
                killing.start_soon(self._idle.pop().kill)

    def _has_one_for(self, holder: Holder) -> bool:
        """A tenant's one run doesn't wait for all the processes of another's burst to start."""
        held = self.places.held_by
        ahead = sum(held(other)[0] < held(holder)[0] for other in self._wanting)
        return len(self._idle) > ahead

    def _spares(self) -> int:
        if self.places.in_use >= self.places.size:  # For the tenants that will be lent places.
            return max(_SPARES, min(self.places.size // 8, _MOST_SPARES))
        # If the work is over, the next will take the process that it used.
        return _SPARES + (not self.places.in_use)

    def _start_until(self, count: int) -> None:
        while len(self._idle) + len(self._starting) < count:
            scope = anyio.CancelScope()
            self._starting.add(scope)
            self._group.start_soon(self._start, scope)

    def _warm_up_later(self) -> None:
        async def wait(delay: anyio.CancelScope) -> None:
            with delay:
                await anyio.sleep(_SPARE_DELAY)
                self._start_until(self._wanted + self._spares())
            self._delays.clear()

        if not self._delays:
            self._delays.append(anyio.CancelScope())
            self._group.start_soon(wait, self._delays[0])

    async def _start(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                async with self._cores:
                    # At the far end, so that processes whose tools are already warm go first.
                    self._idle.insert(0, await self._transport.start())
        except WorkerUnavailable as failure:
            self._failure = failure
        finally:
            self._starting.remove(scope)
            self._changed.send()
