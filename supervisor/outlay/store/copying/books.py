"""Adds a journal's tenants, tokens and spend to another's."""

import hashlib
import secrets
from typing import Any, NamedTuple

from outlay.store import charges, holds
from outlay.store.sql import Connection

_TENANTS = "name, nano_usd, per, runs_per_minute, runs_at_once, warned_in, shared_at"
_TOKENS = "hash, tenant, created, revoked"
# `spend` is noted as if it were one more kind of charge.
_SUMS = (
    "SELECT tenant, day, kind, model, nano_usd, unconfirmed FROM charges"
    " UNION ALL SELECT tenant, day, '', '', nano_usd, 0 FROM spend ORDER BY 1, 2, 3, 4"
)

_Rows = list[tuple[Any, ...]]


class Books(NamedTuple):
    tenants: _Rows
    tokens: _Rows
    sums: _Rows


def read(connection: Connection) -> Books:
    tenants, tokens = f"SELECT {_TENANTS} FROM tenants", f"SELECT {_TOKENS} FROM tokens"
    return Books(*(connection.execute(query).fetchall() for query in (tenants, tokens, _SUMS)))


def add(
    connection: Connection, books: Books, newest_run: str | None, known_as: str | None
) -> tuple[str, list[str]]:
    """Returns the source's name, and notes on what was not taken as it was."""
    # One whose runs were all pruned can be known only by its spend.
    digest = hashlib.sha256(repr(books.sums).encode()).hexdigest()
    query = "SELECT source FROM copied WHERE item = ?"
    found = connection.execute(query, (newest_run or digest,)).fetchone()
    name = known_as or (found[0] if found else secrets.token_hex(8))
    connection.executemany(
        "INSERT INTO copied (item, source) VALUES (?, ?) ON CONFLICT DO NOTHING",
        [(item, name) for item in (newest_run, digest) if item],
    )
    notes = _add_tenants(connection, books.tenants)
    connection.executemany(
        f"INSERT INTO tokens ({_TOKENS}) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (hash) DO UPDATE SET revoked = greatest(tokens.revoked, excluded.revoked)",
        books.tokens,
    )
    _add_spend(connection, name, books.sums)
    return name, notes


def _add_tenants(connection: Connection, tenants: _Rows) -> list[str]:
    """A limit that the target has already stays as it is."""
    limits = "nano_usd", "runs_per_minute", "runs_at_once", "warned_in", "shared_at"
    kept = (f"{limit} = coalesce(tenants.{limit}, excluded.{limit})" for limit in limits)
    connection.executemany(
        f"INSERT INTO tenants ({_TENANTS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        f" ON CONFLICT (name) DO UPDATE SET {', '.join(kept)},"
        " per = CASE WHEN tenants.nano_usd IS NULL THEN excluded.per ELSE tenants.per END",
        tenants,
    )
    caps = {
        row[0]: row[1:] for row in connection.execute("SELECT name, nano_usd, per FROM tenants")
    }
    return [
        f"The tenant {name} keeps the cap that it had in Postgres, which differs."
        for name, cap, per, *_ in tenants
        if cap is not None and caps[name] != (cap, per)
    ]


def _add_spend(connection: Connection, name: str, sums: _Rows) -> None:
    noted = connection.execute("SELECT * FROM copied_spend WHERE source = ?", (name,))
    had = {row[1:5]: row[5:] for row in noted}
    grown, more = [], []
    for row in sums:
        cost, unconfirmed = had.get(row[:4], (0, 0))
        if row[4] > cost:
            grown.append((name, *row))
            more.append(charges.Charge._make((*row[:4], row[4] - cost, row[5] - unconfirmed)))
    connection.executemany(
        "INSERT INTO copied_spend VALUES (?, ?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (source, tenant, day, kind, model)"
        " DO UPDATE SET nano_usd = excluded.nano_usd, unconfirmed = excluded.unconfirmed",
        grown,
    )
    charges.add(connection, *(each for each in more if each.kind))
    connection.executemany(
        f"INSERT INTO spend VALUES (?, ?, ?) {holds.ADDING}",
        [(each.tenant, each.day, each.nano_usd) for each in more if not each.kind],
    )
