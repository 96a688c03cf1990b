"""Holds a tenant to its limits, inside the transaction that would pass them."""

import shlex
import time
from collections.abc import Callable

from outlay.errors import Busy
from outlay.money.caps import SHARED_ACCOUNT, WARN_AT, Grant, Tenant, period, share_of
from outlay.store import holds
from outlay.store.owners import Owners
from outlay.store.sql import Connection, Rows
from outlay_protocol.budget import NANO
from outlay_protocol.errors import UsageError

_COUNTS = f"coalesce(service, '') <> '{SHARED_ACCOUNT}'"
_SPENT, _HELD = (
    f"(SELECT coalesce(sum({table}.nano_usd), 0) FROM {table}"
    " WHERE tenant = :name AND day >= CASE per WHEN 'day' THEN :day ELSE :month END)"
    for table in ("spend", "holds")
)


def admit(
    connection: Connection,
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
        # The tenant is written so that its index, which has every run it ever had, isn't used.
        (count,) = connection.execute(
            f"SELECT count(*) FROM runs WHERE owner IS NOT NULL AND tenant || '' = ? AND {_COUNTS}",
            (name,),
        ).fetchone()
        if count >= tenant.runs_at_once:
            raise Busy(f"{name} is at its limit of runs at once ({tenant.runs_at_once}).", 5)
    return tenant


def reserve(
    connection: Connection,
    owners: Owners,
    name: str,
    run: str,
    hold: str,
    least: int,
    most: int,
) -> Grant:
    """Set aside as much of `most` as the cap has room for, if that is at least `least`."""
    cap, spent, held = _room(connection, name)
    if cap is None:
        return Grant(most)
    if held and cap - spent - held < least:
        owners.bury_dead(connection)
        _, spent, held = _room(connection, name)
    grant = share_of(cap - spent - held, held, least, most)
    if grant.nano_usd is not None:
        holds.place(connection, name, run, hold, grant.nano_usd, sent=False)
    return grant


def standing(connection: Connection, name: str, hear: Callable[[bool, str | None], None]) -> None:
    """Whether the tenant is capped, and a warning the first time in a period that it is near."""
    spent_if_capped = f"CASE WHEN nano_usd IS NOT NULL THEN {_SPENT} END"
    rows = _select(connection, f"nano_usd, per, warned_in, {spent_if_capped}", name)

    def look() -> None:
        cap, per, warned_in, spent = rows.fetchone()
        if cap is None or spent < WARN_AT * cap or warned_in == period(per):
            return hear(cap is not None, None)
        first = connection.execute(
            "UPDATE tenants SET warned_in = :now"
            " WHERE name = :name AND coalesce(warned_in, '') <> :now",
            {"now": period(per), "name": name},
        ).rowcount
        warning = f"Tenant {name} has spent ${spent / NANO:.4f} of ${cap / NANO:.4f} a {per}."
        return hear(True, warning if first else None)

    connection.later(look)


def shared_at(connection: Connection, name: str) -> str | None:
    row = connection.execute("SELECT shared_at FROM tenants WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def find(connection: Connection, name: str) -> Tenant:
    columns = f"nano_usd, per, runs_per_minute, runs_at_once, {_SPENT}, {_HELD}"
    if not (row := _select(connection, columns, name).fetchone()):
        raise UsageError(f"There is no tenant {name!r:.80}: create it with `outlay tenant set`.")
    cap, per, runs_per_minute, runs_at_once, spent, held = row
    return Tenant(
        name=name,
        usd=None if cap is None else cap / NANO,
        per=per,
        runs_per_minute=runs_per_minute,
        runs_at_once=runs_at_once,
        spent_usd=spent / NANO,
        held_usd=held / NANO,
    )


def _room(connection: Connection, name: str) -> tuple[int | None, int, int]:
    cap, spent, held = _select(connection, f"nano_usd, {_SPENT}, {_HELD}", name).fetchone()
    return cap, spent, held


def _select(connection: Connection, columns: str, name: str) -> Rows:
    values = {"name": name, "day": period("day"), "month": period("month")}
    return connection.execute(f"SELECT {columns} FROM tenants WHERE name = :name", values)
