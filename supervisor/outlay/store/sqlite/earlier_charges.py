"""Works out, from the events that are left, what an older journal spent its money on."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime

from outlay import events
from outlay.store.charges import Charge, charge_for, money_event
from outlay.store.sql import Connection


def recover(connection: Connection) -> list[Charge]:
    """Never more than `spend` has for that tenant and day."""
    sums: dict[Charge, tuple[int, int]] = {}
    for _, charge in by_call(connection):
        cost, unconfirmed = sums.get(subject := charge._replace(nano_usd=0, unconfirmed=0), (0, 0))
        sums[subject] = cost + charge.nano_usd, unconfirmed + charge.unconfirmed
    return [
        subject._replace(nano_usd=cost, unconfirmed=unconfirmed)
        for subject, (cost, unconfirmed) in sums.items()
    ]


def by_call(connection: Connection) -> Iterator[tuple[str, Charge]]:
    """Each with a name for its *stretch*: its run, from a start or a resume until the next."""
    spend = connection.execute("SELECT tenant, day, nano_usd FROM spend")
    unexplained = {(tenant, day): spent for tenant, day, spent in spend}
    runs = connection.execute("SELECT id, tenant, spent_nano_usd FROM runs").fetchall()
    for run, tenant, spent in runs:
        for stretch, call, cost, unconfirmed in _paid_calls(connection, run, spent):
            day = _day_of(call)
            # It may not fit if it is damaged, or if its hold was stored across midnight.
            if 0 <= unconfirmed <= cost <= unexplained.get((tenant, day), 0) and cost:
                unexplained[tenant, day] -= cost
                yield stretch, charge_for(call, tenant, day, cost, unconfirmed)


def _paid_calls(
    connection: Connection, run: str, spent: int
) -> Iterator[tuple[str, events.Held, int, int]]:
    """Each with its stretch, its cost, and the part of that which is unconfirmed."""
    unanswered: dict[int, events.Held] = {}
    stretch, stretches = run, dict[int, str]()
    query = "SELECT seq, CAST(body AS BLOB) FROM events WHERE run = ? ORDER BY seq"
    with contextlib.suppress(sqlite3.DatabaseError):  # A damaged page hides the run's later events.
        for seq, body in connection.execute(query, (run,)):
            event = money_event(body)
            if body and body.startswith(b'{"type":"run_resumed"'):
                stretch = f"{run} {hashlib.sha256(body).hexdigest()[:12]}"
            elif isinstance(event, events.Held):
                unanswered[seq], stretches[seq] = event, stretch
            elif event and (call := unanswered.pop(event.hold, None)):
                spent -= event.cost.nano_usd
                yield stretches[event.hold], call, event.cost.nano_usd, event.unconfirmed
    # Then a crash abandoned them. Otherwise they are still held, or their replies are damaged.
    if spent == sum(call.held.nano_usd for call in unanswered.values()):
        for seq, call in unanswered.items():
            yield stretches[seq], call, call.held.nano_usd, call.held.nano_usd


def _day_of(call: events.Held) -> str:
    try:
        return datetime.fromtimestamp(call.at, UTC).date().isoformat()
    except (OverflowError, OSError, ValueError):
        return ""
