"""The top of the ledger, shared by every process: each tenant's holds, and its spend by UTC day.

A hold counts towards the day on which it was taken. Its name is in the column `worker`, as in
format 1, so that a process of that format can finish its runs during an upgrade.
"""

import sqlite3

from outlay.money.caps import period, today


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


def settle(connection: sqlite3.Connection, run: str, name: str, cost: int) -> None:
    """Does nothing if the hold is gone, so that a crash and its resume charge once between them."""
    key = (run, name)
    hold = connection.execute(
        "SELECT tenant, day FROM holds WHERE run = ? AND worker = ?", key
    ).fetchone()
    if hold:
        connection.execute("DELETE FROM holds WHERE run = ? AND worker = ?", key)
        connection.execute(
            "INSERT INTO spend VALUES (?, ?, ?)"
            " ON CONFLICT DO UPDATE SET nano_usd = nano_usd + excluded.nano_usd",
            (*hold, cost),
        )
        connection.execute(
            "UPDATE runs SET spent_nano_usd = spent_nano_usd + ? WHERE id = ?", (cost, run)
        )


def abandon(connection: sqlite3.Connection, run: str) -> None:
    """Charge the worst case for each request that may have left."""
    rows = connection.execute("SELECT worker, nano_usd * sent FROM holds WHERE run = ?", (run,))
    for name, cost in rows.fetchall():
        settle(connection, run, name, cost)
