"""How to reach Postgres. Only `name` may be shown, since the rest may hold a password."""

import math
import os
import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from outlay.store.address import SCHEME
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line

_USUAL_LEASE, _SHORTEST_LEASE, _LONGEST_LEASE = 15.0, 1.0, 3_600.0
_LEASE = re.compile(r"(?<=[?&])lease=([^&]*)&?")
_A_PASSWORD = re.compile(r"(password|pwd) *=", re.IGNORECASE)
_DEFAULTS = {
    "fallback_application_name": "outlay",
    "connect_timeout": 5,
    # So that a line that has gone dead is dropped, and a standby is passed over.
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 11_000,
    "target_session_attrs": "read-write",
}
# The cause is left out, since libpq quotes what it can't read.
_MALFORMED = (
    "The journal's URL can't be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE,"
    " with any of @ / % and spaces in the password percent-encoded, and only libpq's parameters"
    " and `lease` after a ?."
)


@dataclass(frozen=True)
class Address:
    name: str
    lease: float
    """Seconds for which a process may be out of touch and keep its runs."""
    settings: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        text, lease = text.strip(), _USUAL_LEASE
        if scheme := SCHEME.match(text):
            text = f"postgresql://{text[scheme.end() :]}"
            if stated := _LEASE.search(text):
                text, lease = _LEASE.sub("", text).rstrip("?&"), _seconds(stated[1])
        try:
            settings: dict[str, Any] = conninfo_to_dict(text)
        except (psycopg.Error, UnicodeError):
            raise UsageError(_MALFORMED) from None
        user, host, port, database = (
            settings.get(n, "") for n in ("user", "host", "port", "dbname")
        )
        # Then libpq has taken part of the password for one of these, and would show it.
        others = (value for name, value in settings.items() if not name.endswith("password"))
        is_astray = "@" in host + database or ":" in user or any(map(_A_PASSWORD.search, others))
        if is_astray or not re.fullmatch(r"[\d,]*", port):
            raise UsageError(_MALFORMED)
        name = f"postgresql://{user}{'@' * bool(user)}{host}{':' * bool(port)}{port}/{database}"
        return cls(name, lease, _DEFAULTS | settings | {"client_encoding": "UTF8"})

    @property
    def passwords(self) -> list[str]:
        stated = self.settings.get("password") or os.environ.get("PGPASSWORD")
        return [each for each in (stated, self.settings.get("sslpassword")) if each]

    @property
    def states_a_schema(self) -> bool:
        """Not by `PGOPTIONS`, which may be set for an application's own tables."""
        return "search_path" in self.settings.get("options", "")

    def connect(self) -> "psycopg.Connection[Any]":
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self.settings)


def cause_of(error: psycopg.Error) -> str:
    """Without the statement that a server's error quotes, which may hold a run's events."""
    return one_line(error.diag.message_primary or str(error).partition("\n")[0], 300)


def _seconds(text: str) -> float:
    try:
        seconds = float(unquote(text).removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not _SHORTEST_LEASE <= seconds <= _LONGEST_LEASE:
        raise UsageError(
            f"The journal's lease must be from {_SHORTEST_LEASE:g} to {_LONGEST_LEASE:g} seconds."
        )
    return seconds
