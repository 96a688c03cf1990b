"""Tells a live owner of runs from a dead one, by a lease on the database's clock.

A process has one lease, for all its owners. Each time that a run changes hands its fencing number
rises, so a process that wakes after it was buried can no longer write to that run.
"""

import hashlib
import logging
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from outlay.concurrency import task_group
from outlay.errors import JournalAway, JournalError, RunLost
from outlay.store import following
from outlay.store.absence import never
from outlay.store.database import Database
from outlay.store.owners import Tenure, disown
from outlay.store.postgres.driver import PostgresDriver
from outlay.store.signals import MAIL
from outlay.store.sql import Connection, Operation, T
from outlay_protocol.uptime import uptime

_BEATS_OF_GRACE = 2.5
"""After an outage, the others get this long to be back before any is taken for dead."""
_HOLDER = "split_part(owner, ' ', 1)"
_UNLEASED = "NOT IN (SELECT holder FROM leases WHERE term IS NOT NULL)"
_LAPSED = "until < now() AND term IS NOT NULL"
_log = logging.getLogger("outlay")


class _Leased(Tenure):
    """It lasts for one term of this process's lease."""

    def __init__(self, driver: PostgresDriver, run: str = "") -> None:
        self._driver, self._run = driver, run
        self.term = self.fence = 0

    @property
    def until(self) -> float:
        term, until = self._driver.lease
        return until if term == self.term else -math.inf

    @property
    def is_lost(self) -> bool:
        return self._driver.lease.term > self.term

    @property
    def is_sure(self) -> bool:
        return uptime() < self.until - self._driver.beat

    def holds(self, connection: Connection) -> bool:
        query = "SELECT 1 FROM runs WHERE id = ? AND fence = ?"
        return bool(connection.execute(query, (self._run, self.fence)).fetchone())

    def guard(self, connection: Connection) -> None:
        if self.is_lost:  # Known already, so no other run's write need be tried again for it.
            raise RunLost(self._run)
        condition = "(SELECT fence FROM runs WHERE id = ?) = ?"
        connection.require(condition, (self._run, self.fence), RunLost(self._run))


class Leases:
    def __init__(self, database: Database, driver: PostgresDriver) -> None:
        self._database, self._driver = database, driver
        self._looked_at = -math.inf

    @asynccontextmanager
    async def register(self) -> AsyncIterator[str]:
        owner = f"{self._driver.holder} {secrets.token_hex(4)}"
        try:
            async with task_group() as renewing:
                renewing.start_soon(self._keep_renewing)
                yield owner
                renewing.cancel_scope.cancel()
        finally:
            await self._let_go(lambda connection: _free(connection, "owner = ?", owner))

    @asynccontextmanager
    async def claim_on(self, subject: str) -> AsyncIterator[Tenure | None]:
        key, tenure = hashlib.sha256(subject.encode()).hexdigest(), _Leased(self._driver)
        holder, taken = self._driver.holder, False

        def take(connection: Connection) -> None:
            nonlocal taken
            self.bury_dead(connection)
            tenure.term = self._driver.lease_in_hand().term
            query = "INSERT INTO claims VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            taken = bool(connection.execute(query, (key, holder, tenure.term)).rowcount)

        def give_back(connection: Connection) -> None:
            if taken:
                query = "DELETE FROM claims WHERE subject = ? AND holder = ? AND term = ?"
                connection.execute(query, (key, holder, tenure.term))

        async with self.register():
            try:
                await self._database.write(take)
                yield tenure if taken else None
            finally:
                await self._let_go(give_back)

    def tenure_of(self, connection: Connection, run: str) -> Tenure:
        tenure = _Leased(self._driver, run)

        def look(row: tuple[int, int] | None) -> None:
            tenure.fence, tenure.term = row or (0, 0)  # With no row, it has been lost already.

        connection.execute("UPDATE runs SET fence = fence + 1 WHERE id = ?", (run,))
        query = f"SELECT fence, term FROM runs JOIN leases ON holder = {_HOLDER}"
        connection.later(f"{query} WHERE id = ? AND holder = ?", (run, self._driver.holder), look)
        return tenure

    def seems_alive(self, owner: str) -> bool:
        return True

    def bury_dead(self, connection: Connection) -> None:
        if self._burial_is_due:
            self._bury(connection)

    async def after_burying(self, select: Operation[T]) -> T:
        """While this process has an owner, its renewals look for the dead, and no read need."""
        if self._burial_is_due:
            with suppress(JournalError):
                await self._database.write(self.bury_dead)
        return await self._database.read(select)

    async def resign(self) -> None:
        """So that nobody need wait for the lease to lapse."""

        def end(connection: Connection) -> None:
            connection.execute("DELETE FROM leases WHERE holder = ?", (self._driver.holder,))
            _free_the_unleased(connection)

        if self._driver.lease.term:
            await self._let_go(end)

    async def _keep_renewing(self) -> None:
        """On the event loop, so that a process whose loop is stuck loses its runs too."""
        last_problem = None
        while True:
            await anyio.sleep(self._driver.beat / 2)
            try:
                await self._database.write(self._look_for_the_dead)
                if self._burial_is_due:
                    await self._database.write(self._bury)
            except JournalAway:
                pass  # That has been said.
            except JournalError as error:
                if last_problem != (last_problem := str(error)):
                    _log.error("The lease can't be renewed: %s", error)

    async def _let_go(self, operation: Operation[None]) -> None:
        with anyio.CancelScope(shield=True), suppress(JournalError):  # Then the lease lapses.
            await self._database.write(operation, patient=never)

    @property
    def _burial_is_due(self) -> bool:
        return uptime() > self._looked_at + self._driver.beat

    def _look_for_the_dead(self, connection: Connection) -> None:
        def look(lapsed: object) -> None:
            self._looked_at = -math.inf if lapsed else uptime()

        connection.later(f"SELECT 1 FROM leases WHERE {_LAPSED}", (), look)

    def _bury(self, connection: Connection) -> None:
        driver = self._driver
        driver.lease_in_hand()  # Which notes any long wait for the lock.
        self._looked_at = uptime()
        if uptime() < driver.in_touch_since + _BEATS_OF_GRACE * driver.beat:
            return
        connection.execute(f"UPDATE leases SET term = NULL WHERE {_LAPSED}")
        # A row stays for a while, as the receipt of a commit that its process may ask about.
        connection.execute("DELETE FROM leases WHERE until < now() - interval '30 days'")
        _free_the_unleased(connection)


def _free_the_unleased(connection: Connection) -> None:
    connection.execute(f"DELETE FROM claims WHERE holder {_UNLEASED}")
    _free(connection, f"owner IS NOT NULL AND {_HOLDER} {_UNLEASED}")


def _free(connection: Connection, condition: str, *values: object) -> None:
    query = f"UPDATE runs SET fence = fence + 1 WHERE {condition} RETURNING id"
    for (run,) in connection.execute(query, values):
        disown(connection, run)
        following.clear_text(connection, run)
        connection.signal(MAIL)
