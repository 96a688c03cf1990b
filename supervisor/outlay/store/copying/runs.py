"""Copies one run, with its events, approvals and letters."""

from typing import Any, NamedTuple

import msgspec

from outlay.store.sql import Connection

_VERSION = (
    "coalesce((SELECT max(seq) FROM events WHERE run = runs.id), 0)"
    " || ' ' || (SELECT count(*) FROM inbox WHERE run = runs.id)"
)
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
    (version,) = connection.execute(f"SELECT {_VERSION} FROM runs WHERE id = ?", (run,)).fetchone()
    if version == copied:
        return None
    rows = {}
    for table, columns in _COLUMNS.items():
        plain, _, blob = columns.rpartition(" ")
        query = f"SELECT {plain} CAST({blob} AS BLOB) FROM {table}"
        query += f" WHERE {'id' if table == 'runs' else 'run'} = ? ORDER BY rowid"
        rows[table] = connection.execute(query, (run,)).fetchall()
    return Run(run, version, rows)


def add(connection: Connection, run: Run, copied: str | None) -> tuple[bool, str | None]:
    """Whether it was added, and a note."""
    query = f"SELECT {_VERSION}, owner FROM runs WHERE id = ?"
    there = connection.execute(query, (run.id,)).fetchone()
    if there and (there != (copied, None) or _seq(run.version) < _seq(there[0])):
        return False, f"Run {run.id} has gone further in Postgres, and stays as it is there."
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


def _seq(version: str) -> int:
    return int(version.split()[0])
