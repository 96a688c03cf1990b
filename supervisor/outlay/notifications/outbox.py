"""The notices that have yet to be delivered: which goes next, when, and which to give up."""

import logging
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import get_args

import anyio

from outlay.notifications.notices import Kind, Notice
from outlay.notifications.webhook import Failure
from outlay_protocol.pulse import Pulse

MOST_NOTICES = 1_000
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_LIFE = 0.25, 600.0, 24 * 3_600.0
_RANKS = {kind: rank for rank, kind in enumerate(get_args(Kind))}
"""The most urgent is first."""
_log = logging.getLogger("outlay.notifications")


@dataclass(eq=False)
class _Parcel:
    notice: Notice
    expires: float
    due: float = -math.inf
    delay: float = _FIRST_DELAY

    @property
    def rank(self) -> int:
        return _RANKS[self.notice.kind]


class Outbox:
    def __init__(self, post: Callable[[str, bytes], Awaitable[Failure | None]]) -> None:
        self._post = post
        self._parcels: list[_Parcel] = []
        """Oldest first, and so first among equals."""
        self._changed = Pulse()
        self._paused_until = -math.inf
        self._overflowed = False
        self._last_failure: Failure | None = None

    def add(self, notice: Notice) -> None:
        self._parcels.append(_Parcel(notice, anyio.current_time() + _LONGEST_LIFE))
        if len(self._parcels) > MOST_NOTICES:
            self._parcels.remove(max(self._parcels, key=lambda parcel: parcel.rank))
            if not self._overflowed:
                _log.error("Too many notifications are waiting, so the least urgent are dropped.")
            self._overflowed = True
        self._changed.send()

    async def keep_sending(self) -> None:
        """One at a time, so that they come in order, and Slack's limit on rate is soon heeded."""
        while True:
            now = anyio.current_time()
            if (due := self._next_due()) > now:
                with anyio.move_on_at(due):
                    await self._changed.next().wait()
            else:
                ready = (parcel for parcel in self._parcels if parcel.due <= now)
                await self._attempt(min(ready, key=lambda parcel: parcel.rank))
                self._changed.send()

    async def flush(self, deadline: float) -> None:
        """Try each again now, and wait for as long as there is hope of one before `deadline`."""
        for parcel in self._parcels:
            parcel.due, parcel.delay = -math.inf, _FIRST_DELAY
        self._changed.send()
        with anyio.move_on_at(deadline):
            await self._changed.until(lambda: self._next_due() >= deadline)
        if self._parcels:
            cause = self._last_failure.cause if self._last_failure else "no answer in time"
            _log.error("Notifications left undelivered: %d (%s).", len(self._parcels), cause)

    def _next_due(self) -> float:
        soonest = min((parcel.due for parcel in self._parcels), default=math.inf)
        return max(soonest, self._paused_until)

    async def _attempt(self, parcel: _Parcel) -> None:
        notice, was_failing = parcel.notice, self._last_failure
        self._last_failure = failure = await self._post(notice.id, notice.body)
        now = anyio.current_time()
        if failure and failure.may_pass and now < parcel.expires:
            if not was_failing:
                _log.warning("A notification failed (%s), and will be retried.", failure.cause)
            self._paused_until = now + min(failure.retry_after, _LONGEST_DELAY)
            parcel.due = now + parcel.delay * random.uniform(0.8, 1)
            parcel.delay = min(2 * parcel.delay, _LONGEST_DELAY)
            return
        if failure:
            _log.error("A notification (%s) was given up: %s.", notice.kind, failure.cause)
        if parcel in self._parcels:  # It may have been crowded out meanwhile.
            self._parcels.remove(parcel)
        self._overflowed &= bool(self._parcels)
