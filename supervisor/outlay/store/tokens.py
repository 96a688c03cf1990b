"""The bearer tokens of the HTTP service. Each belongs to one tenant, and only its hash is kept."""

import hashlib
import secrets
import time

import msgspec

from outlay.store.absence import never
from outlay.store.database import Database
from outlay.store.sql import Connection
from outlay_protocol.errors import UsageError

_ID_LENGTH = 12


class TokenRecord(msgspec.Struct, frozen=True):
    id: str
    """The start of its SHA-256, in hex."""
    tenant: str
    created: float
    revoked: bool


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, tenant: str) -> str:
        """Make a token. It can't be had again."""
        return await self._database.write(lambda connection: _insert(connection, tenant))

    async def create_first(self, tenant: str) -> str | None:
        """None if the tenant has ever had one, so that of several servers only one makes it."""

        def insert(connection: Connection) -> str | None:
            had = connection.execute("SELECT 1 FROM tokens WHERE tenant = ? LIMIT 1", (tenant,))
            return None if had.fetchall() else _insert(connection, tenant)

        return await self._database.write(insert)

    async def tenant_of(self, token: str) -> str | None:
        """None if the token is unknown or revoked. No request waits here for an absent database."""
        self._database.absence.refuse()
        query = "SELECT tenant FROM tokens WHERE hash = ? AND revoked = 0"
        row = await self._database.read(
            lambda connection: connection.execute(query, (_hash(token),)).fetchone(), patient=never
        )
        return row[0] if row else None

    async def revoke(self, token_or_id: str) -> None:
        def mark(connection: Connection) -> None:
            if not connection.execute(
                "UPDATE tokens SET revoked = 1 WHERE hash = ? OR substr(hash, 1, ?) = ?",
                (_hash(token_or_id), _ID_LENGTH, token_or_id),
            ).rowcount:
                raise UsageError("There is no such token: see `outlay token list`.")

        await self._database.write(mark)

    async def list(self, tenant: str | None = None) -> list[TokenRecord]:
        """Newest first, the revoked among them."""
        rows = await self._database.read(
            lambda connection: connection.execute(
                "SELECT hash, tenant, created, revoked FROM tokens"
                " WHERE tenant = coalesce(?, tenant) ORDER BY rowid DESC",
                (tenant,),
            ).fetchall()
        )
        return [
            TokenRecord(digest[:_ID_LENGTH], owner, created, bool(revoked))
            for digest, owner, created, revoked in rows
        ]


def _insert(connection: Connection, tenant: str) -> str:
    if not connection.execute("SELECT 1 FROM tenants WHERE name = ?", (tenant,)).fetchone():
        raise UsageError(f"There is no tenant {tenant!r}: create it with `outlay tenant set`.")
    token = f"outlay_{secrets.token_urlsafe(32)}"
    connection.execute(
        "INSERT INTO tokens (hash, tenant, created) VALUES (?, ?, ?)",
        (_hash(token), tenant, time.time()),
    )
    return token


def _hash(token: str) -> str:
    # With 256 random bits there is nothing to guess, so no salt or slow hash is needed.
    return hashlib.sha256(token.encode()).hexdigest()
