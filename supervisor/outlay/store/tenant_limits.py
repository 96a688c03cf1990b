"""Holds a tenant to its limits, inside the transaction that would pass them."""

import shlex
import time
from collections.abc import Callable

from outlay.errors import Busy
from outlay.money.caps import PARTS_OF_THE_ROOM, SHARED_ACCOUNT, WARN_AT, Grant, Tenant, period
from outlay.store.owners import Owners
from outlay.store.sql import Connection
from outlay_protocol.budget import NANO
from outlay_protocol.errors import UsageError

_COUNTS = f"coalesce(service, '') <> '{SHARED_ACCOUNT}'"
_THE_TENANT = "FROM tenants WHERE name = :name"
_PERIOD = "CASE per WHEN 'day' THEN :day ELSE :month END"
_SPENT, _HELD = (
    f"(SELECT CAST(coalesce(sum({table}.nano_usd), 0) AS BIGINT) FROM {table}"
    f" WHERE tenant = :name AND day >= {_PERIOD})"
    for table in ("spend", "holds")
)
_SHARE = f":least + (room - :least) / {PARTS_OF_THE_ROOM}"
_RESERVING = f"""
    INSERT INTO holds
    SELECT :run, :hold, :name, :day, CASE WHEN {_SHARE} < :most THEN {_SHARE} ELSE :most END, 0
    FROM (SELECT nano_usd - {_SPENT} - {_HELD} AS room {_THE_TENANT} LIMIT 1) AS cap
    WHERE room >= :least
"""


def admit(
    connection: Connection,
    owners: Owners,
    name: str,
    *,
    new: bool,
    sharing: bool = False,
    service: str | None = None,
    has_replicas: bool = False,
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
        if has_replicas:  # The runs that one has dropped keep their places for the next.
            (dropped,) = connection.execute(
                "SELECT count(*) FROM runs WHERE service = ? AND tenant = ?"
                " AND status IN ('parked', 'interrupted') AND owner IS NULL",
                (service, name),
            ).fetchone()
            count += dropped
        if count >= tenant.runs_at_once:
            raise Busy(f"{name} is at its limit of runs at once ({tenant.runs_at_once}).", 5)
    return tenant


def reserve(
    connection: Connection,
    name: str,
    run: str,
    hold: str,
    least: int,
    most: int,
    hear: Callable[[Grant], None],
) -> None:
    """Set aside what `caps.share_of` would, with no need to read the cap first."""
    values = _of(name) | {"run": run, "hold": hold, "least": least, "most": most}
    connection.execute(_RESERVING, values)

    def look(row: tuple[int | None, int | None]) -> None:
        unspent, granted = row
        if unspent is None:
            return hear(Grant(most))
        return hear(Grant(granted, granted is None and unspent >= least, unspent))

    granted = "(SELECT nano_usd FROM holds WHERE run = :run AND worker = :hold)"
    connection.later(f"SELECT nano_usd - {_SPENT}, {granted} {_THE_TENANT}", values, look)


def standing(connection: Connection, name: str, hear: Callable[[bool, str | None], None]) -> None:
    """Whether the tenant is capped, and a warning if it is near and has had none this period."""

    def look(row: tuple[int | None, str, str | None, int]) -> None:
        cap, per, warned_in, spent = row
        if cap is None or spent < WARN_AT * cap or warned_in == period(per):
            return hear(cap is not None, None)
        return hear(
            True, f"Tenant {name} has spent ${spent / NANO:.4f} of ${cap / NANO:.4f} a {per}."
        )

    spent = f"CASE WHEN nano_usd IS NOT NULL THEN {_SPENT} END"
    connection.later(f"SELECT nano_usd, per, warned_in, {spent} {_THE_TENANT}", _of(name), look)


def note_warning(connection: Connection, name: str) -> bool:
    """Whether it is the first of this period."""
    query = f"UPDATE tenants SET warned_in = {_PERIOD} WHERE name = :name"
    query += f" AND coalesce(warned_in, '') <> {_PERIOD}"
    return bool(connection.execute(query, _of(name)).rowcount)


def shared_at(connection: Connection, name: str) -> str | None:
    row = connection.execute("SELECT shared_at FROM tenants WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def find(connection: Connection, name: str) -> Tenant:
    columns = f"nano_usd, per, runs_per_minute, runs_at_once, {_SPENT}, {_HELD}"
    if not (row := connection.execute(f"SELECT {columns} {_THE_TENANT}", _of(name)).fetchone()):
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


def _of(name: str) -> dict[str, object]:
    return {"name": name, "day": period("day"), "month": period("month")}
