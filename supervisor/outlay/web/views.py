"""What a run looks like now, and what has happened in it since the reader last asked."""

import time
from collections.abc import Callable

import anyio.to_thread
import msgspec

from outlay.events import AnyEvent, Event, RunEnded
from outlay.store.journal import Journal
from outlay.store.records import Standing
from outlay.web.entries import AnyEntry, entries_of
from outlay_protocol.messages import Effect


class Question(msgspec.Struct):
    """A call that awaits a decision."""

    id: str
    worker: str
    tool: str
    effect: Effect
    description: str
    """The exact arguments or diff, which is never shortened."""
    expires: float
    each_time: bool


class View(msgspec.Struct, kw_only=True):
    run_id: str
    tenant: str
    created: float
    status: Standing
    service: str | None
    """The supervisor that takes it up again by itself, if any."""
    elapsed: float
    """Running time, at the last event."""
    since: float
    """Seconds since the last event, if the run is running."""
    questions: list[Question]
    entries: list[AnyEntry]
    seq: int
    """Ask with this as `after` to get what follows."""
    more: bool
    """What follows is there already."""


async def view(
    journal: Journal,
    run_id: str,
    after: int = 0,
    reworded: Callable[[AnyEvent], AnyEvent] = lambda event: event,
) -> View:
    """Reads one page of events at most, so its cost doesn't grow with the run."""
    # The status comes first, so that the entries are never older than it.
    record = await journal.record(run_id)
    # From one event back, which tells the time when nothing is new.
    page = await journal.page(run_id, max(after - 1, 0))
    last = page[-1] if page else Event(seq=after, at=time.time())
    more = await journal.page(run_id, last.seq, most=1)
    return View(
        run_id=run_id,
        tenant=record.tenant,
        created=record.created,
        status=record.status,
        service=record.service,
        elapsed=last.elapsed,
        since=max(time.time() - last.at, 0) if record.status == "running" and not more else 0,
        questions=[
            Question(q.id, q.worker, q.tool, q.effect, q.description, q.expires, q.each_time)
            for q in reversed(await journal.mail.approvals(run_id=run_id))
        ],
        entries=await _entries([reworded(event) for event in page if event.seq > after]),
        seq=last.seq,
        more=bool(more),
    )


async def _entries(new: list[AnyEvent]) -> list[AnyEntry]:
    entries = (entry for event in new for entry in entries_of(event))
    if any(isinstance(event, RunEnded) for event in new):  # A long answer is slow to parse.
        return await anyio.to_thread.run_sync(lambda: list(entries))
    return list(entries)
