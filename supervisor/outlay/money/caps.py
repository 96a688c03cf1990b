"""A tenant's cap: what its runs may spend between them in a UTC day or month."""

import functools
import re
import time
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import msgspec

from outlay_protocol.budget import LARGEST_USD, require_positive
from outlay_protocol.errors import UsageError

WARN_AT = 0.8
PARTS_OF_THE_ROOM = 4
Period = Literal["day", "month"]
SHARED_ACCOUNT = "(shared account)"
"""The service of a run that only gathers a tenant's calls, and so doesn't count as one of its."""

PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
"""Such a name serves as it is for a folder or a key. Any other is encoded for those."""
_LONGEST_NAME = 254
_DAY = 86_400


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
    return Grant(min(most, least + (room - least) // PARTS_OF_THE_ROOM), unspent=room + held)


def check_cap(name: str, usd: float | None, per: Period | None) -> None:
    is_text = isinstance(name, str) and name.isprintable()
    if not (is_text and name.strip() and len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"A tenant's name is 1 to {_LONGEST_NAME} printable characters, and not blank,"
            f" unlike {name!r:.80}."
        )
    # An application's tools may well put the name in a path of their own.
    if name.startswith(".") or "/" in name or "\\" in name:
        raise UsageError(f"A tenant's name has no slash, and no dot first, unlike {name!r:.80}.")
    if per not in (None, "day", "month"):
        raise UsageError(f"per must be day or month, not {per!r}.")
    if usd is not None and usd != 0:
        require_positive("usd", usd, (int, float), LARGEST_USD)


def today() -> str:
    return _date_of(int(time.time() // _DAY))


@functools.lru_cache(maxsize=1)
def _date_of(day: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(day * _DAY))


def period(per: str) -> str:
    """The prefix that the days of the current day or month share."""
    return today() if per == "day" else today()[:7]


def next_reset(per: Period) -> float:
    """When the next day or month begins, in Unix time."""
    day = datetime.fromisoformat(today()).replace(tzinfo=UTC)
    if per == "day":
        return (day + timedelta(days=1)).timestamp()
    return (day.replace(day=1) + timedelta(days=31)).replace(day=1).timestamp()
