"""Finds runs, and says how each stands."""

import math
import sys
import time
from collections.abc import Iterable
from typing import Any, Literal, get_args

import msgspec

from outlay.spec.commands import Cancel
from outlay.store.owners import Owners
from outlay.store.sql import Connection
from outlay_protocol.budget import NANO
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Status, StopReason

_ANSWERED = (
    "id IN (SELECT run FROM approvals WHERE decided = 1 OR expires <= :now"
    " UNION ALL SELECT run FROM inbox WHERE command = :cancel)"
)
_CANCEL = msgspec.json.encode(Cancel())
# Once it has its answer, a service's run waits only for that service to have room.
_STANDING = (
    f"CASE WHEN status = 'waiting' AND service IS NOT NULL AND {_ANSWERED}"
    " THEN 'queued' ELSE status END"
)
_COLUMNS = (
    "idempotency_key, owner, limit_nano_usd, spent_nano_usd, status, id, tenant,"
    " CASE WHEN length(task) > :longest THEN substr(task, 1, :longest) ELSE task END,"
    f" created, {_STANDING}, stop_reason, service, unconfirmed_in(result)"
)
_WHOLE = 10**9

RESUMABLE = (
    "status IN ('parked', 'interrupted', 'waiting') AND coalesce(owner, '') = ''"
    f" AND (status <> 'waiting' OR {_ANSWERED})"
)
"""It was cut short, or its wait for a person is over."""

Standing = Status | Literal["queued", "running", "interrupted"]
STANDINGS: tuple[Standing, ...] = tuple(s for kind in get_args(Standing) for s in get_args(kind))
UNDER_WAY = ("queued", "running")
"""A run with one of these goes on with no more help from anyone."""


class RunRecord(msgspec.Struct, frozen=True):
    run_id: str
    tenant: str
    task: str
    created: float
    status: Standing
    """`queued`, `running`, `parked` by a shutdown, `interrupted` by a crash, or its result's."""
    stop_reason: StopReason | None
    budget_usd: float
    spent_usd: float
    service: str | None
    unconfirmed_usd: float | None
    """The part of `spent_usd` that is a worst case, once the run has a result."""


def as_of_now() -> dict[str, object]:
    """The values that `RESUMABLE` needs."""
    return {"now": time.time(), "cancel": _CANCEL}


class Records:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners

    async def where(
        self, condition: str, longest_task: int | None = None, **values: object
    ) -> list[RunRecord]:
        return [record for _, record in await self._keyed(condition, longest_task, values)]

    async def newest(
        self,
        tenant: str | None,
        limit: int,
        before: float | None,
        status: Iterable[str] | str | None,
        search: str | None,
        longest_task: int | None,
    ) -> list[RunRecord]:
        statuses = sorted({status} if isinstance(status, str) else set(status or ()))
        if unknown := [each for each in statuses if each not in STANDINGS]:
            raise UsageError(f"A status is one of {', '.join(STANDINGS)}, not {unknown[0]!r:.80}.")
        if limit < 0:
            raise UsageError(f"limit must be 0 or more, not {limit}.")
        condition = "tenant = coalesce(:tenant, tenant) AND created < :before"
        if statuses:
            condition += f" AND {_STANDING} IN ({', '.join(map(repr, statuses))})"
        if search:
            condition += " AND has_words(id, task, :words)"
        return await self.where(
            f"{condition} ORDER BY rowid DESC LIMIT :most",
            longest_task,
            tenant=tenant,
            before=math.inf if before is None else before,
            words=" ".join((search or "").split()),
            most=limit,
        )

    async def with_keys_from(self, tenant: str, start: str) -> dict[str, RunRecord]:
        condition = "tenant = :tenant AND idempotency_key BETWEEN :first AND :last"
        values = {"tenant": tenant, "first": start, "last": start + chr(sys.maxunicode)}
        return dict(await self._keyed(condition, None, values))

    async def _keyed(
        self, condition: str, longest_task: int | None, values: dict[str, Any]
    ) -> list[tuple[str, RunRecord]]:
        # A character may be stored as two.
        longest = _WHOLE if longest_task is None else min(2 * longest_task, _WHOLE)

        def select(connection: Connection) -> list[tuple[str, RunRecord]]:
            query = f"SELECT {_COLUMNS} FROM runs WHERE {condition}"
            rows = connection.execute(query, values | as_of_now() | {"longest": longest})
            return [(key, self._record(longest_task, *row)) for key, *row in rows]

        return await self._owners.after_burying(select)

    def _record(self, longest_task: int | None, owner: str | None, *row: Any) -> RunRecord:
        limit, spent, stored, run, tenant, task, created, status, reason, *rest = row
        if stored in UNDER_WAY and not (owner and self._owners.seems_alive(owner)):
            status = "interrupted"  # There was no room to say so.
        reason = None if status == "queued" else reason
        money = limit / NANO, spent / NANO
        return RunRecord(run, tenant, task[:longest_task], created, status, reason, *money, *rest)
