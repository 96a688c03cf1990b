"""Gathers statements, and sends them to Postgres as one message once a result is needed.

A write that needs none is one message, commit and all. So the lock that every replica waits for is
not held while a reply crosses the network, or while this thread waits for the GIL.
"""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import Buffer
from psycopg.types.numeric import IntLoader
from psycopg.types.string import StrDumperUnknown, TextLoader

from outlay.store.sql import Values
from outlay_protocol.errors import OutlayError

_PLACE = re.compile(r"'[^']*'|\?|(?<!:):(\w+)")
_ESCAPED = re.compile("\x01(.?)")
_LARGEST_MESSAGE = 8 * 2**20
_UNMET = "OU001"


class Unmet(Exception):
    """A requirement failed. That may be heard of during another operation than its own."""

    def __init__(self, refusal: OutlayError) -> None:
        self.refusal = refusal


class _TextDumper(StrDumperUnknown):
    """Postgres has no NUL in text. This spelling keeps the order of strings, and their starts."""

    def dump(self, obj: str) -> Buffer | None:
        return obj.replace("\x01", "\x01\x02").replace("\x00", "\x01\x01").encode()


class _TextLoader(TextLoader):
    def load(self, data: Buffer) -> str:
        text = str(data, "utf-8")
        return _ESCAPED.sub(lambda escape: "\x00" if escape[1] == "\x01" else "\x01", text)


class _Trip:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self.size = 0
        self.refusals: list[OutlayError] = []
        self.results: psycopg.Cursor[Any] | None = None


class _Rows:
    def __init__(self, trip: _Trip, index: int, send: Callable[[], None]) -> None:
        self._trip, self._index, self._send = trip, index, send

    @property
    def rowcount(self) -> int:
        return self._result().rowcount

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())

    def fetchone(self) -> Any:
        return self._result().fetchone()

    def fetchall(self) -> list[Any]:
        return self._result().fetchall()

    def close(self) -> None:
        pass

    def _result(self) -> psycopg.Cursor[Any]:
        if self._trip.results is None:
            self._send()
        assert self._trip.results is not None
        return self._trip.results.set_result(self._index)


class Look(NamedTuple):
    statement: str
    rows: _Rows
    at: Callable[[Any], None]


class PostgresConnection:
    streams = False

    def __init__(self, line: psycopg.Connection[Any]) -> None:
        line.adapters.register_dumper(str, _TextDumper)
        line.adapters.register_loader("text", _TextLoader)
        line.adapters.register_loader("numeric", IntLoader)  # Only sums of money are.
        self.line, self._binder = line, psycopg.ClientCursor(line)
        # A duplicate, so that no other file can have taken its number by the time that it is cut.
        self._socket = socket.socket(fileno=os.dup(line.fileno()))
        self._trip, self._looks, self._topics = _Trip(), list[Look](), set[str]()

    def execute(self, query: str, values: Values = (), /) -> _Rows:
        return self._add(self._bound(query, values))

    def executemany(self, query: str, rows: Iterable[Values], /) -> None:
        """`query` must be an INSERT of one row of VALUES."""
        start, _, rest = query.partition(" VALUES ")
        row, _, end = rest.partition(")")
        if bound := [self._bound(f"{row})", values) for values in rows]:
            self._add(f"{start} VALUES {', '.join(bound)}{end}")

    def require(self, condition: str, values: Values, refusal: OutlayError) -> None:
        self._send_if_large()
        refusals = self._trip.refusals
        self._add(f"SELECT require({self._bound(condition, values)}, {len(refusals)})")
        refusals.append(refusal)

    def later(self, query: str, values: Values, look: Callable[[Any], None]) -> None:
        statement = self._bound(query, values)
        self._looks.append(Look(statement, self._add(statement), look))

    def signal(self, topic: str) -> None:
        self._topics.add(topic)

    def take_looks(self) -> list[Look]:
        looks, self._looks = self._looks, []
        return looks

    def finish(self, *, commit: bool = False) -> None:
        """Send all that has gathered."""
        while self._topics:
            self.execute("SELECT pg_notify(current_schema(), ?)", (self._topics.pop(),))
        if commit:
            self.execute("COMMIT")
        self._send()

    def abandon(self) -> None:
        self._trip, self._looks, self._topics = _Trip(), [], set()
        if self.line.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            self.line.execute("ROLLBACK")

    def cut(self) -> None:
        """From another thread, to end a wait for the server."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.line.close()
        self._socket.close()

    def _bound(self, query: str, values: Values) -> str:
        if not values:
            return query
        return self._binder.mogrify(_in_psycopgs_style(query), values)

    def _add(self, statement: str) -> _Rows:
        self._send_if_large()
        trip = self._trip
        trip.statements.append(statement)
        trip.size += len(statement)
        return _Rows(trip, len(trip.statements) - 1, self._send)

    def _send_if_large(self) -> None:
        if self._trip.size > _LARGEST_MESSAGE:
            self._send()

    def _send(self) -> None:
        trip, self._trip = self._trip, _Trip()
        try:
            if trip.statements:
                trip.results = self.line.execute(";\n".join(trip.statements).encode())
        except psycopg.Error as error:
            if error.sqlstate == _UNMET:
                raise Unmet(trip.refusals[int(error.diag.message_detail or 0)]) from None
            raise


@functools.lru_cache(256)
def _in_psycopgs_style(query: str) -> str:
    def place(found: re.Match[str]) -> str:
        return f"%({found[1]})s" if found[1] else "%s" if found[0] == "?" else found[0]

    return _PLACE.sub(place, query.replace("%", "%%"))
