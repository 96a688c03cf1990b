"""The tenants, with the limits on what each may spend and on how many runs it may start."""

from outlay.money.caps import Period, Tenant, check_cap
from outlay.store import tenant_limits
from outlay.store.database import Database
from outlay.store.owners import Owners
from outlay.store.sql import Connection
from outlay_protocol.budget import LARGEST_COUNT, nano_dollars, require_positive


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

        def save(connection: Connection) -> Tenant:
            connection.execute(
                "INSERT INTO tenants (name) VALUES (?) ON CONFLICT DO NOTHING", (name,)
            )
            connection.execute(
                "UPDATE tenants SET nano_usd = coalesce(?, nano_usd), per = coalesce(?, per),"
                " runs_per_minute = coalesce(?, runs_per_minute),"
                " runs_at_once = coalesce(?, runs_at_once), warned_in = NULL WHERE name = ?",
                (None if usd is None else nano_dollars(usd), per, *counts.values(), name),
            )
            return tenant_limits.find(connection, name)

        return await self._database.write(save)

    async def get(self, name: str) -> Tenant:
        return await self._owners.after_burying(lambda c: tenant_limits.find(c, name))

    async def list(self) -> list[Tenant]:
        def find(connection: Connection) -> list[Tenant]:
            names = connection.execute("SELECT name FROM tenants ORDER BY name").fetchall()
            return [tenant_limits.find(connection, name) for (name,) in names]

        return await self._owners.after_burying(find)

    async def adopt(self, name: str, shared_at: str | None) -> None:
        """Make a place here for a tenant of a NATS server, and note if its cap is kept there."""
        query = (
            "INSERT INTO tenants (name, shared_at) VALUES (?, ?)"
            " ON CONFLICT (name)"
            " DO UPDATE SET shared_at = coalesce(excluded.shared_at, tenants.shared_at)"
        )
        await self._database.write(lambda c: c.execute(query, (name, shared_at)).close())

    async def is_shared(self, name: str) -> bool:
        return bool(await self._database.read(lambda c: tenant_limits.shared_at(c, name)))
