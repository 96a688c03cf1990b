"""The two ends of a request that another program makes through Outlay."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Passing(NamedTuple):
    target: str
    """The path and the query."""
    headers: Mapping[str, str]
    """Their names are in lower case."""
    body: bytes | None
    """None for a GET."""


class Outlet(Protocol):
    """The way back. Once the program has hung up, what is put in goes nowhere."""

    async def begin(self, status: int, headers: Mapping[str, str]) -> None: ...

    async def write(self, chunk: bytes) -> None: ...

    def end_with(self, last: bytes) -> None:
        """It is sent when the call is over. Without this, the program sees a broken connection."""
