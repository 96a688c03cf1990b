"""The top of the ledger, shared by every process: each tenant's holds, and its spend by UTC day.

A hold counts towards the day on which it was taken. Its name is in the column `worker`, as in
format 1, so that a process of that format can finish its runs during an upgrade.
"""

import sqlite3
from contextlib import closing

from outlay import events
from outlay.money.caps import period, today
from outlay.store import charges


def totals(connection: sqlite3.Connection, tenant: str, per: str) -> tuple[int, int]:
    """What is spent, and what is held."""
    query = "SELECT coalesce(sum(nano_usd), 0) FROM {} WHERE tenant = ? AND day >= ?"
    spent, held = (
        connection.execute(query.format(table), (tenant, period(per))).fetchone()[0]
        for table in ("spend", "holds")
    )
    return spent, held


def place(
    connection: sqlite3.Connection, tenant: str, run: str, hold: str, amount: int, *, sent: bool
) -> None:
    row = run, hold, tenant, today(), amount, sent
    connection.execute("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?)", row)


def take_up(
    connection: sqlite3.Connection, run: str, reserved: str, hold: str, amount: int
) -> None:
    """Turn what was set aside into the hold of a call that may now leave."""
    connection.execute(
        "UPDATE holds SET worker = ?, nano_usd = ?, sent = 1 WHERE run = ? AND worker = ?",
        (hold, amount, run, reserved),
    )


def release(connection: sqlite3.Connection, run: str, reserved: str) -> None:
    connection.execute("DELETE FROM holds WHERE run = ? AND worker = ?", (run, reserved))


def settle(connection: sqlite3.Connection, run: str, reply: events.Settled) -> None:
    """Does nothing if the hold is gone, so that a crash and its resume charge once between them."""
    closed = connection.execute(
        "DELETE FROM holds WHERE run = :run AND worker = :name RETURNING tenant, day,"
        " (SELECT CAST(body AS BLOB) FROM events WHERE events.run = :run AND seq = :seq)",
        {"run": run, "name": str(reply.hold), "seq": reply.hold},
    )
    for tenant, day, body in closed.fetchall():
        call, cost = _call_in(body), reply.cost.nano_usd
        _spend(connection, run, charges.charge_for(call, tenant, day, cost, reply.unconfirmed))


def abandon(connection: sqlite3.Connection, run: str) -> None:
    """Charge the worst case for each request that may have left."""
    closed = connection.execute(
        "DELETE FROM holds WHERE run = ? RETURNING worker, tenant, day, nano_usd * sent", (run,)
    )
    for name, tenant, day, cost in closed.fetchall():
        if cost:
            call = _call_that_held(connection, run, name, cost)
            _spend(connection, run, charges.charge_for(call, tenant, day, cost, cost))


def _spend(connection: sqlite3.Connection, run: str, charge: charges.Charge) -> None:
    connection.execute(
        "INSERT INTO spend VALUES (?, ?, ?)"
        " ON CONFLICT (tenant, day) DO UPDATE SET nano_usd = spend.nano_usd + excluded.nano_usd",
        (charge.tenant, charge.day, charge.nano_usd),
    )
    charges.add(connection, charge)
    connection.execute(
        "UPDATE runs SET spent_nano_usd = spent_nano_usd + ? WHERE id = ?", (charge.nano_usd, run)
    )


def _call_that_held(
    connection: sqlite3.Connection, run: str, name: str, amount: int
) -> events.Held | None:
    """Searched for, since format 1 named a hold after its worker and not its event."""
    query = "SELECT CAST(body AS BLOB) FROM events WHERE run = ? ORDER BY seq DESC"
    with closing(connection.execute(query, (run,))) as latest_first:
        for (body,) in latest_first:
            call = _call_in(body)
            if call and name in (str(call.seq), call.worker) and call.held.nano_usd == amount:
                return call
    return None


def _call_in(body: bytes | None) -> events.Held | None:
    event = charges.money_event(body)
    return event if isinstance(event, events.Held) else None
