"""Runs the journal's operations on Postgres, through lost connections and restarts.

Every write takes the journal's one lock, so operations see what they would in SQLite. Every write
also renews this process's lease, and leaves its number there as a receipt.
"""

import itertools
import math
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psycopg

from outlay.errors import JournalAway, JournalError
from outlay.store.postgres import schema
from outlay.store.postgres.address import Address, cause_of
from outlay.store.postgres.connection import Look, PostgresConnection, Unmet
from outlay.store.schema import MIGRATIONS, too_new
from outlay.store.sql import Operation, T
from outlay_protocol.errors import UsageError
from outlay_protocol.uptime import uptime

BEATS_A_LEASE = 5
_BEATS_FOR_AN_ANSWER, _MOST_BEATS_OF_SILENCE = 2, 20
_RETRY_SECONDS = 0.2
# A broken line, a lock or conflict, a full disk, too many clients, a shutdown, a standby.
_PASSING = ("08", "40", "55P03", "53100", "53300", "57", "25006")
_SESSION = """SELECT
    (SELECT count(set_config(name, '0', false)) FROM pg_settings
        WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout')),
    set_config('extra_float_digits', '3', false),
    set_config('jit', 'off', false),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END
"""


class Lease(NamedTuple):
    term: int
    """It rises each time that the lease is found to have been taken away."""
    until: float
    """In `uptime`. It is counted from before the renewal was sent, so it is never too late."""


class PostgresDriver:
    blocks = is_remote = True

    def __init__(self, address: Address) -> None:
        self._address, self.beat = address, address.lease / BEATS_A_LEASE
        self.holder = secrets.token_hex(8)
        self.lease = Lease(0, -math.inf)
        self.schema = self.journal_id = ""
        self.in_touch_since = -math.inf
        """The `uptime` since which nothing is known to have kept processes from renewing."""
        self._connection: PostgresConnection | None = None
        self._due = self._patience = math.inf
        self._numbers, self._given_up = itertools.count(1), threading.Event()

    def open(self, on_lost: Callable[[str], None]) -> None:
        self._on_lost, connection = on_lost, self._connect()
        self.journal_id = schema.migrate(connection, self.schema, self._address.name, self.beat)
        query = "SELECT extract(epoch FROM clock_timestamp() - pg_postmaster_start_time())::float8"
        self.in_touch_since = uptime() - connection.execute(query).fetchone()[0]

    def drop_if_silent(self) -> None:
        if uptime() > self._due and (connection := self._connection):
            self._due, self._patience = math.inf, 2 * self._patience  # The work may only be long.
            connection.cut()

    def give_up(self) -> None:
        self._given_up.set()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def read(self, operation: Operation[T]) -> T:
        def attempt(connection: PostgresConnection) -> T:
            value = operation(connection)
            connection.finish()
            return value

        return self._until_done(attempt)

    def write(self, operation: Operation[None], *, durable: bool) -> None:
        """Each is durable, since this process outlives a crash of the server's."""
        tries, number, began = itertools.count(1), 0, 0.0
        in_doubt: list[Look] | None = None

        def attempt(connection: PostgresConnection) -> None:
            nonlocal number, began, in_doubt
            if in_doubt is not None and self._was_committed(connection, number):
                for look in in_doubt:
                    look.at(connection.execute(look.statement).fetchone())
                return
            number, began, in_doubt = next(self._numbers), uptime(), None
            self._begin(connection, number, began, next(tries))
            operation(connection)
            in_doubt = looks = connection.take_looks()
            connection.finish(commit=True)
            self.lease = self.lease_in_hand()
            for look in looks:
                look.at(look.rows.fetchone())

        self._until_done(attempt)

    def lease_in_hand(self) -> Lease:
        """As the write that is under way will leave it."""
        rows, began = self._begun
        (term,) = rows.fetchone()
        if uptime() - began > self.beat:
            self.in_touch_since = uptime()
        return Lease(term, began + self._address.lease)

    def is_blameless(self, error: Exception) -> bool:
        return isinstance(error, JournalAway) or getattr(error, "sqlstate", "") == schema.TOO_OLD

    def explained(self, error: Exception) -> Exception:
        match error:
            case Unmet():
                return error.refusal
            case psycopg.Error(sqlstate=schema.TOO_OLD):
                return too_new(self._address.name, int(error.diag.message_detail or 0))
            case psycopg.DataError() | psycopg.errors.ProgramLimitExceeded():
                return UsageError(f"The journal can't take that value ({cause_of(error)}).")
            case psycopg.Error():
                cause = cause_of(error)
                return JournalError(f"The journal at {self._address.name} can't be used ({cause}).")
        return error

    def _until_done(self, attempt: Callable[[PostgresConnection], T]) -> T:
        self._patience = _BEATS_FOR_AN_ANSWER * self.beat
        for failures in itertools.count():
            try:
                return self._or_roll_back(attempt)
            except psycopg.Error as error:
                line = self._connection and self._connection.line
                if line and not line.closed and not (error.sqlstate or "").startswith(_PASSING):
                    raise
                self.close()
                if failures:  # The first may only be a line that was dropped while idle.
                    self._on_lost(cause_of(error))
                if self._given_up.wait(_RETRY_SECONDS if failures else 0):
                    break
        raise JournalAway(f"The journal at {self._address.name} was out of reach as it closed.")

    def _or_roll_back(self, attempt: Callable[[PostgresConnection], T]) -> T:
        self._due = uptime() + self._patience
        try:
            return attempt(self._connection or self._reconnect())
        except BaseException:
            with suppress(psycopg.Error):
                if self._connection:
                    self._connection.abandon()
            raise
        finally:
            self._due = math.inf

    def _begin(self, connection: PostgresConnection, number: int, began: float, tries: int) -> None:
        # One that freezes in mid-write is cut off. One on a slow line gets longer each time.
        silence = round(1_000 * self.beat * min(tries, _MOST_BEATS_OF_SILENCE))
        terms = len(MIGRATIONS), self.holder, number, self._address.lease, silence
        connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        self._begun = connection.execute("SELECT begin_write(?, ?, ?, ?, ?)", terms), began

    def _was_committed(self, connection: PostgresConnection, number: int) -> bool:
        """If not, it never will be, though it may still be on its way."""
        connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.execute(f"SELECT {schema.LOCK}")
        receipt = connection.execute(
            "INSERT INTO leases VALUES (:holder, now(), NULL, 0, :number)"
            " ON CONFLICT (holder) DO UPDATE SET barred = :number RETURNING committed",
            {"holder": self.holder, "number": number},
        )
        connection.finish(commit=True)
        return bool(receipt.fetchone() == (number,))

    def _reconnect(self) -> PostgresConnection:
        if self._given_up.is_set():
            raise psycopg.OperationalError
        connection, self.in_touch_since = self._connect(), uptime()
        return connection

    def _connect(self) -> PostgresConnection:
        self._connection = connection = PostgresConnection(self._address.connect())
        connection.execute(_SESSION)
        self.schema = schema.enter(connection, is_stated=self._address.states_a_schema)
        return connection
