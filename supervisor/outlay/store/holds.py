"""The top of the ledger, shared by every process: each tenant's holds, and its spend by UTC day.

A hold counts towards the day on which it was taken. Its name is in the column `worker`, as in
format 1, so that a process of that format can finish its runs during an upgrade.
"""

from contextlib import closing

from outlay import events
from outlay.money.caps import today
from outlay.store import charges
from outlay.store.sql import Connection

ADDING = "ON CONFLICT (tenant, day) DO UPDATE SET nano_usd = spend.nano_usd + excluded.nano_usd"

_THE_HOLD = "FROM holds WHERE run = :run AND worker = :name"
# None is read, so a turn's writes cross a network together.
_CLOSING = (
    f"INSERT INTO spend SELECT tenant, day, :cost {_THE_HOLD} {ADDING}",
    f"INSERT INTO charges SELECT tenant, day, :kind, :model, :cost, :unconfirmed {_THE_HOLD}"
    f" {charges.ADDING}",
    "UPDATE runs SET spent_nano_usd = spent_nano_usd + :cost"
    f" WHERE id = :run AND EXISTS (SELECT 1 {_THE_HOLD})",
    f"DELETE {_THE_HOLD}",
)


def place(connection: Connection, tenant: str, run: str, hold: str, amount: int) -> None:
    """For a call that may now leave."""
    row = run, hold, tenant, today(), amount
    connection.execute("INSERT INTO holds VALUES (?, ?, ?, ?, ?, 1)", row)


def take_up(connection: Connection, run: str, reserved: str, hold: str, amount: int) -> None:
    """Turn what was set aside into the hold of a call that may now leave."""
    connection.execute(
        "UPDATE holds SET worker = ?, nano_usd = ?, sent = 1 WHERE run = ? AND worker = ?",
        (hold, amount, run, reserved),
    )


def release(connection: Connection, run: str, reserved: str) -> None:
    connection.execute("DELETE FROM holds WHERE run = ? AND worker = ?", (run, reserved))


def settle(
    connection: Connection, run: str, reply: events.Settled, call: events.Held | None
) -> None:
    """Does nothing if the hold is gone, so that a crash and its resume charge once between them."""
    _close(connection, run, str(reply.hold), call, reply.cost.nano_usd, reply.unconfirmed)


def abandon(connection: Connection, run: str) -> None:
    """Charge the worst case for each request that may have left."""
    query = "SELECT worker, nano_usd * sent FROM holds WHERE run = ?"
    for name, cost in connection.execute(query, (run,)).fetchall():
        if cost:
            _close(connection, run, name, _call_that_held(connection, run, name, cost), cost, cost)
        else:
            release(connection, run, name)


def _close(
    connection: Connection,
    run: str,
    name: str,
    call: events.Held | None,
    cost: int,
    unconfirmed: int,
) -> None:
    kind, model = charges.subject_of(call)
    values: dict[str, object] = {"run": run, "name": name, "kind": kind, "model": model}
    values |= {"cost": cost, "unconfirmed": unconfirmed}
    for statement in _CLOSING:
        connection.execute(statement, values)


def _call_that_held(connection: Connection, run: str, name: str, amount: int) -> events.Held | None:
    """It may have to be searched for, since format 1 named a hold after its worker."""
    seq = int(name) if name.isdecimal() and len(name) < 10 else 0
    for which in ("seq = ?", "seq <> ?"):
        query = f"SELECT CAST(body AS BLOB) FROM events WHERE run = ? AND {which} ORDER BY seq DESC"
        with closing(connection.execute(query, (run, seq))) as latest_first:
            for (body,) in latest_first:
                call = _call_in(body)
                if call and name in (str(call.seq), call.worker) and call.held.nano_usd == amount:
                    return call
    return None


def _call_in(body: bytes | None) -> events.Held | None:
    event = charges.money_event(body)
    return event if isinstance(event, events.Held) else None
