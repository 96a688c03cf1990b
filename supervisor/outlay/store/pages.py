"""Reads a run's events a page at a time, and says so if they are damaged."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from outlay.errors import JournalError
from outlay.events import AnyEvent, decode
from outlay.store.sql import Connection, Rows, T
from outlay_protocol.text import one_line

PAGE_EVENTS = 500
PAGE_BYTES = 128 * 1024
_FEWEST = 2
"""Or a reader that starts one event back could get no further."""
_PAGE = "SELECT {} FROM events WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"

PageReader = Callable[[Iterator[AnyEvent]], T]


def read(connection: Connection, run_id: str, after: int, most: int, reader: PageReader[T]) -> T:
    if most > _FEWEST and not connection.streams:
        sizes = connection.execute(_PAGE.format("length(body)"), (run_id, after, most))
        totals = list(itertools.accumulate(size for (size,) in sizes))
        if not totals:
            return reader(iter(()))
        most = max(_FEWEST, min(bisect.bisect_left(totals, PAGE_BYTES) + 1, len(totals)))
    query = _PAGE.format("seq, CAST(body AS BLOB)")
    with closing(connection.execute(query, (run_id, after, most))) as rows:
        return reader(_decoded(rows, run_id, after + 1))


def _decoded(rows: Rows, run_id: str, first: int) -> Iterator[AnyEvent]:
    size = 0
    for due, (seq, body) in enumerate(rows, first):
        with intact(run_id, f"Event {due}"):
            event = decode(body)
        if not due == seq == event.seq:
            raise damaged(run_id, f"Event {due}", "it is missing")
        yield event
        size += len(body)
        if size >= PAGE_BYTES and due - first + 1 >= _FEWEST:
            return


def damaged(run_id: str, what: str, cause: str) -> JournalError:
    return JournalError(
        f"{what} of run {run_id} is damaged ({one_line(cause, 200)}), so that run can't be read."
        " Restore the journal from a backup, or start the task again."
    )


@contextmanager
def intact(run_id: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage can trip the decoder or the fold anywhere.
        raise damaged(run_id, what, repr(error)) from error
