"""The bill: what tenants have spent, and the ways to ask for it."""

from collections.abc import Iterable
from datetime import date
from typing import Literal, get_args

import msgspec
from msgspec import UNSET, UnsetType

from outlay_protocol.errors import UsageError

Grouping = Literal["tenant", "model", "day", "month"]
Kind = Literal["model", "tools", "unknown"]
"""What was paid for: a model's calls, paid tools' fees, or something that no event tells."""

GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
USUAL_GROUPINGS: tuple[Grouping, ...] = ("tenant", "model", "day")
AMOUNTS = ("confirmed_usd", "unconfirmed_usd", "usd")


class UsageRow(msgspec.Struct, frozen=True, kw_only=True):
    """It has only the labels that it is grouped by. `usd` is the sum of the other two amounts."""

    tenant: str | UnsetType = UNSET
    kind: Kind | UnsetType = UNSET
    model: str | UnsetType | None = UNSET
    """None unless `kind` is `model`."""
    day: str | UnsetType = UNSET
    month: str | UnsetType = UNSET
    confirmed_usd: float
    unconfirmed_usd: float
    usd: float


def groupings(by: str | Iterable[str]) -> list[Grouping]:
    """Each once, in the order given. With none, the usual ones."""
    names = [by] if isinstance(by, str) else list(by)
    for name in names:
        if name not in GROUPINGS:
            raise UsageError(f"by must be tenant, model, day or month, not {name!r:.80}.")
    return msgspec.convert(list(dict.fromkeys(names or USUAL_GROUPINGS)), list[Grouping])


def labels(by: Iterable[Grouping]) -> list[str]:
    """The fields that tell the rows apart."""
    return [label for name in by for label in (["kind", name] if name == "model" else [name])]


def first_day(since: date | str | None) -> date:
    try:
        return date.min if since is None else msgspec.convert(since, date)
    except msgspec.ValidationError as error:
        raise UsageError(f"since must be a date such as 2027-01-31, not {since!r:.80}.") from error
