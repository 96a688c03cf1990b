"""Caps on what a tenant's runs may spend between them, and on how many it may start."""

import re
import sqlite3
import time
from typing import Literal, NamedTuple

import msgspec

from outlay.errors import Busy
from outlay.store import holds
from outlay.store.database import Database
from outlay.store.owners import Owners
from outlay_protocol.budget import LARGEST_COUNT, LARGEST_USD, NANO, nano_dollars, require_positive
from outlay_protocol.errors import UsageError

WARN_AT = 0.8
Period = Literal["day", "month"]

# It also names the tenant's workspace, so it must be safe as a folder's name.
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


class Tenant(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    usd: float | None
    """The cap, if it has one."""
    per: Period
    runs_per_minute: int | None
    runs_at_once: int | None
    spent_usd: float
    """In the current UTC day or month."""
    held_usd: float


class Grant(NamedTuple):
    nano_usd: int | None
    """None if there is no room."""
    may_free_up: bool = False
    """Other calls' holds are in the way."""
    unspent: int | None = None
    """What is left of the cap, if there is one."""


def share_of(room: int, held: int, least: int, most: int) -> Grant:
    """What one call may hold of a cap's `room`, leaving most of it for the tenant's others."""
    if room < least:
        return Grant(None, room + held >= least, room + held)
    return Grant(min(most, least + (room - least) // 4), unspent=room + held)


def check_cap(name: str, usd: float | None, per: Period | None) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(f"A tenant's name is up to 64 of a-z, 0-9, _, . and -, not {name!r}.")
    if per not in (None, "day", "month"):
        raise UsageError(f"per must be day or month, not {per!r}.")
    if usd is not None and usd != 0:
        require_positive("usd", usd, (int, float), LARGEST_USD)


class Tenants:
    def __init__(self, database: Database, owners: Owners) -> None:
        self._database, self._owners = database, owners

    async def set(
        self,
        name: str,
        *,
        usd: float | None = None,
        per: Period | None = None,
        runs_per_minute: int | None = None,
        runs_at_once: int | None = None,
    ) -> Tenant:
        """Create a tenant, or change the limits that are given and keep the others."""
        check_cap(name, usd, per)
        counts = {"runs_per_minute": runs_per_minute, "runs_at_once": runs_at_once}
        for limit, count in counts.items():
            if count is not None:
                require_positive(limit, count, (int,), LARGEST_COUNT)

        def save(connection: sqlite3.Connection) -> Tenant:
            connection.execute("INSERT OR IGNORE INTO tenants (name) VALUES (?)", (name,))
            connection.execute(
                "UPDATE tenants SET nano_usd = coalesce(?, nano_usd), per = coalesce(?, per),"
                " runs_per_minute = coalesce(?, runs_per_minute),"
                " runs_at_once = coalesce(?, runs_at_once), warned_in = NULL WHERE name = ?",
                (None if usd is None else nano_dollars(usd), per, *counts.values(), name),
            )
            return _tenant(connection, name)

        return await self._database.write(save)

    async def get(self, name: str) -> Tenant:
        def find(connection: sqlite3.Connection) -> Tenant:
            self._owners.bury_dead(connection)
            return _tenant(connection, name)

        return await self._database.write(find, durable=False)

    async def list(self) -> list[Tenant]:
        def find(connection: sqlite3.Connection) -> list[Tenant]:
            self._owners.bury_dead(connection)
            names = connection.execute("SELECT name FROM tenants ORDER BY name").fetchall()
            return [_tenant(connection, name) for (name,) in names]

        return await self._database.write(find, durable=False)

    async def adopt(self, name: str, shared_at: str | None) -> None:
        """Make a place here for a tenant of a NATS server, and note if its cap is kept there."""
        query = (
            "INSERT INTO tenants (name, shared_at) VALUES (?, ?)"
            " ON CONFLICT DO UPDATE SET shared_at = coalesce(excluded.shared_at, shared_at)"
        )
        await self._database.write(lambda c: c.execute(query, (name, shared_at)).close())

    async def is_shared(self, name: str) -> bool:
        return bool(await self._database.read(lambda connection: _shared_at(connection, name)))

    def admit(
        self, connection: sqlite3.Connection, name: str, *, new: bool, sharing: bool = False
    ) -> None:
        """Refuse one more run if the tenant is unknown or at a limit, or would escape its cap."""
        tenant, now = _tenant(connection, name), time.time()
        if tenant.usd is None and not sharing and (server := _shared_at(connection, name)):
            raise UsageError(
                f"The cap of {name} is kept at {server}: give --nats, or give it a cap on this"
                f" machine with `outlay tenant set {name} --usd DOLLARS`."
            )
        if new and tenant.runs_per_minute:
            count, oldest = connection.execute(
                "SELECT count(*), min(created) FROM runs WHERE tenant = ? AND created > ?",
                (name, now - 60),
            ).fetchone()
            if count >= tenant.runs_per_minute:
                message = f"{name} may start {tenant.runs_per_minute} runs a minute: try later."
                raise Busy(message, oldest + 60 - now)
        if tenant.runs_at_once:
            self._owners.bury_dead(connection)
            (count,) = connection.execute(
                "SELECT count(*) FROM runs WHERE owner IS NOT NULL AND +tenant = ?", (name,)
            ).fetchone()
            if count >= tenant.runs_at_once:
                raise Busy(f"{name} may have {tenant.runs_at_once} runs at once: try later.", 5)

    def reserve(
        self,
        connection: sqlite3.Connection,
        name: str,
        run: str,
        worker: str,
        least: int,
        most: int,
    ) -> Grant:
        cap, per = _cap(connection, name)
        if cap is None:
            return Grant(most)
        spent, held = holds.totals(connection, name, per)
        if held and cap - spent - held < least:
            self._owners.bury_dead(connection)
            spent, held = holds.totals(connection, name, per)
        grant = share_of(cap - spent - held, held, least, most)
        if grant.nano_usd is not None:
            holds.place(connection, name, run, worker, grant.nano_usd, sent=False)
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
        {"now": holds.period(per), "name": name},
    ).rowcount
    warning = f"Tenant {name} has spent ${spent / NANO:.2f} of ${cap / NANO:.2f} a {per}."
    return True, warning if first else None


def _shared_at(connection: sqlite3.Connection, name: str) -> str | None:
    row = connection.execute("SELECT shared_at FROM tenants WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def _cap(connection: sqlite3.Connection, name: str) -> tuple[int | None, str]:
    cap, per = connection.execute(
        "SELECT nano_usd, per FROM tenants WHERE name = ?", (name,)
    ).fetchone()
    return cap, per


def _tenant(connection: sqlite3.Connection, name: str) -> Tenant:
    row = connection.execute(
        "SELECT nano_usd, per, runs_per_minute, runs_at_once FROM tenants WHERE name = ?", (name,)
    ).fetchone()
    if not row:
        raise UsageError(f"There is no tenant {name!r}: create it with `outlay tenant set`.")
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
