"""Takes up a named supervisor's runs that nobody is running, and that can go on."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from outlay.errors import Busy, Conflict, JournalAway, RunLost
from outlay.store.journal import Journal
from outlay.store.records import RunRecord
from outlay_protocol.errors import OutlayError

_HEAD_START = 2.0
"""Seconds for which a full replica leaves a run to one that has a place for it."""
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 600.0
_log = logging.getLogger("outlay")


@dataclass
class _Sighting:
    first: float
    next_try: float = 0.0
    pause: float = _FIRST_PAUSE


class Resumer:
    def __init__(
        self,
        journal: Journal,
        name: str | None,
        has_a_place: Callable[[str], bool],
        resume: Callable[[RunRecord], Awaitable[None]],
    ) -> None:
        self._journal, self._name = journal, name
        self._has_a_place, self._resume = has_a_place, resume
        self._seen: dict[str, _Sighting] = {}
        self.lacked_room = False

    async def resume_own(self) -> None:
        self.lacked_room = False
        records = await self._journal.resumable(self._name) if self._name else []
        now = anyio.current_time()
        self._seen = {r.run_id: self._seen.get(r.run_id) or _Sighting(now, now) for r in records}
        for record in records:
            seen = self._seen[record.run_id]
            others_first = self._journal.is_shared and now < seen.first + _HEAD_START
            if now >= seen.next_try and (not others_first or self._has_a_place(record.tenant)):
                await self._try(record, seen)

    async def _try(self, record: RunRecord, seen: _Sighting) -> None:
        try:
            await self._resume(record)
        except Busy:
            self.lacked_room = True
        except (Conflict, JournalAway, RunLost):
            pass
        except OutlayError as error:  # What it lacks, such as its folder, may yet come back.
            if seen.pause == _FIRST_PAUSE:
                _log.error("Run %s can't be resumed: %s", record.run_id, error)
            seen.next_try = anyio.current_time() + seen.pause
            seen.pause = min(2 * seen.pause, _LONGEST_PAUSE)
