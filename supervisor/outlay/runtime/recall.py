"""Finds a tenant's latest proxied calls in the journal."""

import contextlib
from collections.abc import AsyncIterator

from outlay import events
from outlay.errors import JournalError
from outlay.store.journal import Journal

_MOST_RUNS = 50


async def proxied_calls(
    journal: Journal, tenant: str
) -> AsyncIterator[tuple[events.ModelCalled, events.ModelReplied]]:
    for record in await journal.runs(tenant=tenant, limit=_MOST_RUNS):
        calls: dict[int, events.ModelCalled] = {}
        with contextlib.suppress(JournalError):  # Another run's damage is no concern of this one.
            async for event in journal.events(record.run_id):
                if isinstance(event, events.ModelCalled) and event.is_proxied:
                    calls[event.seq] = event
                elif isinstance(event, events.ModelReplied) and event.hold in calls:
                    yield calls.pop(event.hold), event
