"""Each run has one owner at a time. A dead owner is buried, which sets its runs free."""

import math
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from outlay.store import holds
from outlay.store.sql import Connection, Operation, T


class Tenure:
    """An owner's hold on a run or a subject. This kind lasts as long as its process."""

    @property
    def until(self) -> float:
        """The `uptime` before which it can't be taken away."""
        return math.inf

    @property
    def is_lost(self) -> bool:
        return False

    @property
    def is_sure(self) -> bool:
        """It has time enough left to start something."""
        return True

    def holds(self, connection: Connection) -> bool:
        """By the database's own word."""
        return True

    def guard(self, connection: Connection) -> None:
        """Fail the write if the run has been taken away."""


class Owners(Protocol):
    def register(self) -> AbstractAsyncContextManager[str]:
        """A name that is alive until the block or the process ends."""

    def claim_on(self, subject: str) -> AbstractAsyncContextManager[Tenure | None]:
        """None if anyone else, in any process, has one."""

    def tenure_of(self, connection: Connection, run: str) -> Tenure:
        """Call this in the transaction that gives the run its owner."""

    def seems_alive(self, owner: str) -> bool:
        """For an owner that is on record, in case there was no room to bury it."""

    def bury_dead(self, connection: Connection) -> None:
        """Free the runs of every dead owner, and settle their holds."""

    async def after_burying(self, select: Operation[T]) -> T:
        """Read with the dead owners' runs set free, or as they stand if nothing can be written."""


def disown(connection: Connection, run: str) -> None:
    holds.abandon(connection, run)
    connection.execute(
        "UPDATE runs SET owner = NULL,"
        " status = CASE WHEN status IN ('running', 'queued') THEN 'interrupted' ELSE status END"
        " WHERE id = ?",
        (run,),
    )
