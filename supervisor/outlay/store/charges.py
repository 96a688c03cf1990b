"""What each tenant's spend of a day was for.

`spend`, which caps count, stays the authority. Whatever of it `charges` doesn't explain is of the
kind `unknown`, so the bill adds up even while an older process writes to `spend` alone.
"""

from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple

import msgspec

from outlay import events
from outlay.money.bill import Grouping, Kind, UsageRow, labels
from outlay.store.sql import Connection
from outlay_protocol.budget import NANO

_decode: Callable[[bytes], events.Held | events.Settled] = msgspec.json.Decoder(
    events.Held | events.Settled
).decode

_LONGEST_MODEL = 500
"""An outside program may name any, and an index has only so much room."""

ADDING = (
    "ON CONFLICT (tenant, day, kind, model) DO UPDATE SET"
    " nano_usd = charges.nano_usd + excluded.nano_usd,"
    " unconfirmed = charges.unconfirmed + excluded.unconfirmed"
)

_BILL = """
    SELECT {labels}, sum(nano_usd), sum(unconfirmed) FROM (
        SELECT *, substr(day, 1, 7) AS month FROM (
            SELECT tenant, day, kind, model, nano_usd, unconfirmed FROM charges WHERE {wanted}
            UNION ALL SELECT tenant, day, 'unknown', '', nano_usd, 0 FROM spend WHERE {wanted}
            UNION ALL SELECT tenant, day, 'unknown', '', -nano_usd, 0 FROM charges WHERE {wanted}
        ) AS parts
    ) AS dated GROUP BY {labels} HAVING sum(nano_usd) <> 0 ORDER BY {labels}
"""


class Charge(NamedTuple):
    tenant: str
    day: str
    kind: Kind
    model: str
    nano_usd: int
    unconfirmed: int


def charge_for(
    call: events.Held | None, tenant: str, day: str, cost: int, unconfirmed: int
) -> Charge:
    return Charge(tenant, day, *subject_of(call), cost, unconfirmed)


def subject_of(call: events.Held | None) -> tuple[Kind, str]:
    if isinstance(call, events.ModelCalled):
        return "model", call.model[:_LONGEST_MODEL]
    return "tools" if call else "unknown", ""


def money_event(body: bytes | None) -> events.Held | events.Settled | None:
    """None for any other event, and for one that is damaged or missing."""
    try:
        return _decode(body or b"")
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def add(connection: Connection, *charges: Charge) -> None:
    connection.executemany(f"INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?) {ADDING}", charges)


def bill(
    connection: Connection, by: list[Grouping], since: date, tenant: str | None
) -> list[UsageRow]:
    names = labels(by)
    wanted = "day >= :since" if tenant is None else "tenant = :tenant AND day >= :since"
    query = _BILL.format(labels=", ".join(names), wanted=wanted)
    rows = connection.execute(query, {"since": since.isoformat(), "tenant": tenant})
    return [_row(names, *row) for row in rows]


def _row(names: list[str], *columns: Any) -> UsageRow:
    *values, total, unconfirmed = columns
    named: dict[str, Any] = {name: value or None for name, value in zip(names, values, strict=True)}
    return UsageRow(
        **named,
        confirmed_usd=(total - unconfirmed) / NANO,
        unconfirmed_usd=unconfirmed / NANO,
        usd=total / NANO,
    )
