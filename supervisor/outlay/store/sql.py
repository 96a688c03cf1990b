"""What the journal's queries ask of a database. They are written once, for SQLite and Postgres.

A query's values are given by `?` or by `:name`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from outlay_protocol.errors import OutlayError

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def close(self) -> None: ...


class Connection(Protocol):
    """Statements may gather until one's rows are looked at, and each look may cross a network."""

    streams: bool
    """Rows that are never looked at cost nothing."""

    def execute(self, query: str, values: Values = (), /) -> Rows: ...

    def executemany(self, query: str, rows: Iterable[Values], /) -> object: ...

    def require(self, condition: str, values: Values, refusal: OutlayError) -> None:
        """Fail the operation unless it holds. Call this before anything is changed."""

    def later(self, query: str, values: Values, look: Callable[[Any], None]) -> None:
        """Have its first row, or None, looked at by the time that the write returns.

        The query must change nothing, since it may be asked again after the commit.
        """

    def signal(self, topic: str) -> None:
        """Wake the processes that listen for it, if the database can, once this is committed."""


Operation = Callable[[Connection], T]
"""It may be rolled back and run again."""


class Driver(Protocol):
    """One connection, used by one thread."""

    blocks: bool
    is_remote: bool

    def open(self, on_lost: Callable[[str], None]) -> None:
        """A remote one calls `on_lost` with the cause, and then tries until it is back."""

    def drop_if_silent(self) -> None:
        """Try again on a new connection, if this one is overdue. Any thread may call this."""

    def give_up(self) -> None:
        """Stop trying. Any thread may call this."""

    def close(self) -> None: ...

    def read(self, operation: Operation[T]) -> T: ...

    def write(self, operation: Operation[None], *, durable: bool) -> None:
        """In one transaction, and while no other process writes."""

    def is_blameless(self, error: Exception) -> bool:
        """Any other operation would have met the same."""

    def explained(self, error: Exception) -> Exception: ...
