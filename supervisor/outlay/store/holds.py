"""The top of the ledger, shared by every process: each tenant's holds, and its spend by UTC day.

A worker has at most one hold. It counts towards the day on which it was taken.
"""

import sqlite3
import time


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(time.time()))


def period(per: str) -> str:
    """The prefix that the days of the current day or month share."""
    return today() if per == "day" else today()[:7]


def totals(connection: sqlite3.Connection, tenant: str, per: str) -> tuple[int, int]:
    """What is spent, and what is held."""
    query = "SELECT coalesce(sum(nano_usd), 0) FROM {} WHERE tenant = ? AND day >= ?"
    spent, held = (
        connection.execute(query.format(table), (tenant, period(per))).fetchone()[0]
        for table in ("spend", "holds")
    )
    return spent, held


def place(
    connection: sqlite3.Connection, tenant: str, run: str, worker: str, amount: int, *, sent: bool
) -> None:
    connection.execute(
        "INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO UPDATE SET nano_usd = excluded.nano_usd, sent = excluded.sent",
        (run, worker, tenant, today(), amount, sent),
    )


def settle(connection: sqlite3.Connection, run: str, worker: str, cost: int) -> None:
    """Does nothing if the hold is gone, so that a crash and its resume charge once between them."""
    key = (run, worker)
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
    for worker, cost in rows.fetchall():
        settle(connection, run, worker, cost)
