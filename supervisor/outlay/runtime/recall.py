"""Finds a tenant's latest proxied calls in the journal, which another process may have made."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from outlay import events
from outlay.errors import JournalError
from outlay.money.caps import SHARED_ACCOUNT
from outlay.recent import Recent
from outlay.store.journal import Journal

_MOST_RUNS, _MOST_BOOKMARKS = 50, 10_000


@dataclass
class _Bookmark:
    seq: int = 0
    spent_usd: float = 0.0
    unanswered: dict[int, events.ModelCalled] = field(default_factory=dict)


class Recall:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._bookmarks = journal, Recent[str, _Bookmark](_MOST_BOOKMARKS)

    async def proxied_calls(
        self, tenant: str
    ) -> AsyncIterator[tuple[events.ModelCalled, events.ModelReplied]]:
        """Those that it has not given before."""
        journal = self._journal
        latest = await journal.runs(tenant=tenant, limit=_MOST_RUNS, longest_task=0)
        for record in latest + await journal.of_service(SHARED_ACCOUNT, tenant, _MOST_RUNS):
            self._bookmarks[record.run_id] = mark = self._bookmarks.get(record.run_id, _Bookmark())
            if mark.spent_usd == record.spent_usd:
                continue
            with contextlib.suppress(JournalError):  # Its damage is no concern of another run.
                async for event in journal.events(record.run_id, mark.seq):
                    mark.seq = max(mark.seq, event.seq)
                    if isinstance(event, events.ModelCalled) and event.is_proxied:
                        mark.unanswered[event.seq] = event
                    elif isinstance(event, events.ModelReplied) and event.hold in mark.unanswered:
                        yield mark.unanswered.pop(event.hold), event
            mark.spent_usd = record.spent_usd
