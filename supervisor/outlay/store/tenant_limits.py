"""Holds a tenant to its limits, inside the transaction that would pass them."""

import shlex
import sqlite3
import time

from outlay.errors import Busy
from outlay.money.caps import SHARED_ACCOUNT, WARN_AT, Grant, Tenant, period, share_of
from outlay.store import holds
from outlay.store.owners import Owners
from outlay_protocol.budget import NANO
from outlay_protocol.errors import UsageError

_COUNTS = f"service IS NOT '{SHARED_ACCOUNT}'"


def admit(
    connection: sqlite3.Connection,
    owners: Owners,
    name: str,
    *,
    new: bool,
    sharing: bool = False,
    service: str | None = None,
) -> Tenant:
    """Refuse one more run if the tenant is unknown or at a limit, or would escape its cap."""
    tenant, now = find(connection, name), time.time()
    if tenant.usd is None and not sharing and (server := shared_at(connection, name)):
        raise UsageError(
            f"The cap of {name} is kept at {server}: give --nats, or give it a cap on this"
            f" machine with `outlay tenant set {shlex.quote(name)} --usd DOLLARS`."
        )
    if service == SHARED_ACCOUNT:
        return tenant
    if new and tenant.runs_per_minute:
        count, oldest = connection.execute(
            "SELECT count(*), min(created) FROM runs"
            f" WHERE tenant = ? AND created > ? AND {_COUNTS}",
            (name, now - 60),
        ).fetchone()
        if count >= tenant.runs_per_minute:
            message = f"{name} is at its limit of new runs a minute ({tenant.runs_per_minute})."
            raise Busy(message, oldest + 60 - now)
    if tenant.runs_at_once:
        owners.bury_dead(connection)
        (count,) = connection.execute(
            f"SELECT count(*) FROM runs WHERE owner IS NOT NULL AND +tenant = ? AND {_COUNTS}",
            (name,),
        ).fetchone()
        if count >= tenant.runs_at_once:
            raise Busy(f"{name} is at its limit of runs at once ({tenant.runs_at_once}).", 5)
    return tenant


def reserve(
    connection: sqlite3.Connection,
    owners: Owners,
    name: str,
    run: str,
    hold: str,
    least: int,
    most: int,
) -> Grant:
    """Set aside as much of `most` as the cap has room for, if that is at least `least`."""
    cap, per = _cap(connection, name)
    if cap is None:
        return Grant(most)
    spent, held = holds.totals(connection, name, per)
    if held and cap - spent - held < least:
        owners.bury_dead(connection)
        spent, held = holds.totals(connection, name, per)
    grant = share_of(cap - spent - held, held, least, most)
    if grant.nano_usd is not None:
        holds.place(connection, name, run, hold, grant.nano_usd, sent=False)
    return grant


def standing(connection: sqlite3.Connection, name: str) -> tuple[bool, str | None]:
    """Whether the tenant is capped, and a warning the first time in a period that it is near."""
    cap, per = _cap(connection, name)
    if cap is None:
        return False, None
    spent, _ = holds.totals(connection, name, per)
    if spent < WARN_AT * cap:
        return True, None
    first = connection.execute(
        "UPDATE tenants SET warned_in = :now WHERE name = :name AND warned_in IS NOT :now",
        {"now": period(per), "name": name},
    ).rowcount
    warning = f"Tenant {name} has spent ${spent / NANO:.4f} of ${cap / NANO:.4f} a {per}."
    return True, warning if first else None


def shared_at(connection: sqlite3.Connection, name: str) -> str | None:
    row = connection.execute("SELECT shared_at FROM tenants WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def _cap(connection: sqlite3.Connection, name: str) -> tuple[int | None, str]:
    cap, per = connection.execute(
        "SELECT nano_usd, per FROM tenants WHERE name = ?", (name,)
    ).fetchone()
    return cap, per


def find(connection: sqlite3.Connection, name: str) -> Tenant:
    row = connection.execute(
        "SELECT nano_usd, per, runs_per_minute, runs_at_once FROM tenants WHERE name = ?", (name,)
    ).fetchone()
    if not row:
        raise UsageError(f"There is no tenant {name!r:.80}: create it with `outlay tenant set`.")
    spent, held = holds.totals(connection, name, row[1])
    return Tenant(
        name=name,
        usd=None if row[0] is None else row[0] / NANO,
        per=row[1],
        runs_per_minute=row[2],
        runs_at_once=row[3],
        spent_usd=spent / NANO,
        held_usd=held / NANO,
    )
