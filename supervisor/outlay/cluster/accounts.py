"""Tenants' accounts in JetStream's key-value store, changed only by compare-and-set."""

import base64
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec
from nats.js import JetStreamContext
from nats.js.errors import BucketNotFoundError, KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from outlay.cluster.account import Account
from outlay.cluster.connection import Connection, Unreachable
from outlay.money.caps import PLAIN_NAME

BUCKET = "outlay_tenants"
_LONGEST_BACKOFF = 0.02
_ENCODED = "_"
"""No plain name starts with this."""


class Accounts:
    """Its methods raise `Unreachable`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._bucket: KeyValue | None = None

    async def change(self, tenant: str, edit: Callable[[Account | None], Account | None]) -> None:
        """`edit` may be called many times, and returns what to store, if anything."""
        key = _key_of(tenant)
        while True:
            async with self._opened() as bucket:
                account, revision = await _read(bucket, key)
                if (edited := edit(account)) is None:
                    return
                try:
                    await bucket.update(key, msgspec.json.encode(edited), revision)
                except KeyWrongLastSequenceError:
                    await anyio.sleep(random.uniform(0, _LONGEST_BACKOFF))
                else:
                    return

    async def names(self) -> list[str]:
        async with self._opened():
            prefix = f"$KV.{BUCKET}."
            info = await self._connection.jetstream.stream_info(f"KV_{BUCKET}", f"{prefix}>")
        return sorted(_name_of(s.removeprefix(prefix)) for s in info.state.subjects or ())

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[KeyValue]:
        try:
            with self._connection.reaching():
                jetstream = self._connection.jetstream  # It fails at once if the server is away.
                self._bucket = self._bucket or await _open(jetstream)
                yield self._bucket
        except Unreachable:
            self._bucket = None
            raise


def _key_of(tenant: str) -> str:
    """A key has few characters to choose from, and can't end with a dot."""
    if PLAIN_NAME.fullmatch(tenant):
        return tenant.replace(".", "=")
    return _ENCODED + base64.urlsafe_b64encode(tenant.encode()).decode()


def _name_of(key: str) -> str:
    if key.startswith(_ENCODED):
        with suppress(ValueError):  # Someone else put it there.
            return base64.urlsafe_b64decode(key.removeprefix(_ENCODED)).decode()
    return key.replace("=", ".")


async def _open(jetstream: JetStreamContext) -> KeyValue:
    try:
        return await jetstream.key_value(BUCKET)
    except BucketNotFoundError:
        return await jetstream.create_key_value(bucket=BUCKET)


async def _read(bucket: KeyValue, key: str) -> tuple[Account | None, int]:
    try:
        entry = await bucket.get(key)
    except KeyNotFoundError as missing:
        return None, missing.entry.revision if missing.entry else 0
    try:
        return msgspec.json.decode(entry.value or b"", type=Account), entry.revision or 0
    except (ValueError, RecursionError) as error:
        raise Unreachable(f"the entry {key} is malformed: {error}") from error
