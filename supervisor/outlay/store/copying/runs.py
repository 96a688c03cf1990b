"""Copies one run, with its events, approvals and letters."""

import hashlib
from typing import Any, NamedTuple

import msgspec

from outlay.store.sql import Connection

_COLUMNS = {
    "runs": "id, tenant, idempotency_key, task, created, updated, status, stop_reason,"
    " limit_nano_usd, spent_nano_usd, service, result",
    "events": "run, seq, body",
    "approvals": "id, run, expires, decided, request",
    "inbox": "run, command",
}
"""The last of each is a blob."""


class _Settings(msgspec.Struct):
    dir: str


class _Start(msgspec.Struct):
    settings: _Settings


class Run(NamedTuple):
    id: str
    version: str
    extends_its_copy: bool
    rows: dict[str, list[tuple[Any, ...]]]

    @property
    def workspace(self) -> str | None:
        """None if its first event is damaged. It is copied all the same."""
        try:
            return msgspec.json.decode(self.rows["events"][0][-1], type=_Start).settings.dir
        except (IndexError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None


def read_ids(connection: Connection) -> list[str]:
    return [run for (run,) in connection.execute("SELECT id FROM runs ORDER BY rowid")]


def read_copied(connection: Connection) -> dict[str, str]:
    """By run, the version that was copied."""
    return dict(connection.execute("SELECT run, version FROM copied"))


def read(connection: Connection, run: str, copied: str | None) -> Run | None:
    """None if it is as it was when it was copied."""
    if (version := _version(connection, run)) == copied:
        return None
    seq, digest, _ = (copied or version).split()
    rows = {}
    for table, columns in _COLUMNS.items():
        plain, _, blob = columns.rpartition(" ")
        query = f"SELECT {plain} CAST({blob} AS BLOB) FROM {table}"
        query += f" WHERE {'id' if table == 'runs' else 'run'} = ? ORDER BY rowid"
        rows[table] = connection.execute(query, (run,)).fetchall()
    return Run(run, version, _digest(connection, run, int(seq)) == digest, rows)


def add(connection: Connection, run: Run, copied: str | None) -> tuple[bool, str | None]:
    """Whether it was added, and a note."""
    for (owner,) in connection.execute("SELECT owner FROM runs WHERE id = ?", (run.id,)):
        if owner or not run.extends_its_copy or _version(connection, run.id) != copied:
            return (
                False,
                f"Run {run.id} has gone another way in Postgres, and stays as it is there.",
            )
    connection.execute("DELETE FROM runs WHERE id = ?", (run.id,))
    (_, tenant, key, *rest), note = run.rows["runs"][0], None
    query = "SELECT id FROM runs WHERE tenant = ? AND idempotency_key = ?"
    for (first,) in connection.execute(query, (tenant, key)):
        key, note = None, f"Run {run.id} is copied without its idempotency key, which {first} has."
    for table, rows in (run.rows | {"runs": [(run.id, tenant, key, *rest)]}).items():
        places = ", ".join("?" * len(_COLUMNS[table].split()))
        connection.executemany(f"INSERT INTO {table} ({_COLUMNS[table]}) VALUES ({places})", rows)
    connection.execute(
        "INSERT INTO copied VALUES (?, ?)"
        " ON CONFLICT (run) DO UPDATE SET version = excluded.version",
        (run.id, run.version),
    )
    return True, note


def _version(connection: Connection, run: str) -> str:
    query = "SELECT coalesce(max(seq), 0), (SELECT count(*) FROM inbox WHERE run = ?) FROM events"
    seq, letters = connection.execute(f"{query} WHERE run = ?", (run, run)).fetchone()
    return f"{seq} {_digest(connection, run, seq)} {letters}"


def _digest(connection: Connection, run: str, seq: int) -> str:
    """An event has its time in it, so it stands for the history that led to it."""
    query = "SELECT CAST(body AS BLOB) FROM events WHERE run = ? AND seq = ?"
    bodies = [body for (body,) in connection.execute(query, (run, seq))]
    return hashlib.sha256(b"".join(bodies)).hexdigest()[:16]
