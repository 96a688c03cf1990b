"""Reads a run's events a page at a time, and says so if they are damaged."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from outlay.errors import JournalError
from outlay.events import AnyEvent, decode
from outlay.store.database import T
from outlay_protocol.text import one_line

PAGE_EVENTS = 500
PAGE_BYTES = 128 * 1024

PageReader = Callable[[Iterator[AnyEvent]], T]


def read(
    connection: sqlite3.Connection, run_id: str, after: int, most: int, reader: PageReader[T]
) -> T:
    query = (
        "SELECT seq, CAST(body AS BLOB) FROM events WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
    )
    with closing(connection.execute(query, (run_id, after, most))) as rows:
        return reader(_decoded(rows, run_id, after + 1))


def _decoded(rows: sqlite3.Cursor, run_id: str, first: int) -> Iterator[AnyEvent]:
    size = 0
    for due, (seq, body) in enumerate(rows, first):
        with intact(run_id, f"Event {due}"):
            event = decode(body)
        if not due == seq == event.seq:
            raise damaged(run_id, f"Event {due}", "it is missing")
        yield event
        size += len(body)
        # Never at the first, or a reader that starts one event back could get no further.
        if size >= PAGE_BYTES and due > first:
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
