"""Adds a file's tenants and tokens to the target's."""

from typing import Any

from outlay.store.sql import Connection

_TENANTS = "name, nano_usd, per, runs_per_minute, runs_at_once, warned_in, shared_at"
_TOKENS = "hash, tenant, created, revoked"

_Rows = list[tuple[Any, ...]]


def read(connection: Connection) -> tuple[_Rows, _Rows]:
    tenants = connection.execute(f"SELECT {_TENANTS} FROM tenants").fetchall()
    return tenants, connection.execute(f"SELECT {_TOKENS} FROM tokens").fetchall()


def add(connection: Connection, tenants: _Rows, tokens: _Rows) -> list[str]:
    """A limit that the target has already stays as it is. Returns a note of each such cap."""
    limits = "nano_usd", "runs_per_minute", "runs_at_once", "warned_in", "shared_at"
    kept = (f"{limit} = coalesce(tenants.{limit}, excluded.{limit})" for limit in limits)
    connection.executemany(
        f"INSERT INTO tenants ({_TENANTS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        f" ON CONFLICT (name) DO UPDATE SET {', '.join(kept)},"
        " per = CASE WHEN tenants.nano_usd IS NULL THEN excluded.per ELSE tenants.per END",
        tenants,
    )
    connection.executemany(
        f"INSERT INTO tokens ({_TOKENS}) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (hash) DO UPDATE SET revoked = greatest(tokens.revoked, excluded.revoked)",
        tokens,
    )
    caps = {
        row[0]: row[1:] for row in connection.execute("SELECT name, nano_usd, per FROM tenants")
    }
    return [
        f"The tenant {name} keeps the cap that it had in Postgres, which differs."
        for name, cap, per, *_ in tenants
        if cap is not None and caps[name] != (cap, per)
    ]
