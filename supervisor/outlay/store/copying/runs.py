"""Copies a journal's runs, one to a transaction, after its books."""

import functools
from dataclasses import dataclass, field
from typing import Any

import anyio.to_thread
import msgspec

from outlay.errors import Conflict, JournalError
from outlay.store.backend import Backend
from outlay.store.copying import books
from outlay.store.sql import Connection
from outlay_protocol.errors import UsageError

_VERSION = (
    "coalesce((SELECT max(seq) FROM events WHERE run = runs.id), 0)"
    " || ' ' || (SELECT count(*) FROM inbox WHERE run = runs.id)"
)
_OF_A_RUN = {
    "runs": "id, tenant, idempotency_key, task, created, updated, status, stop_reason,"
    " limit_nano_usd, spent_nano_usd, service, result",
    "events": "run, seq, body",
    "approvals": "id, run, expires, decided, request",
    "inbox": "run, command",
}
"""The last column of each is a blob."""
_Rows = list[tuple[Any, ...]]


@dataclass
class Copied:
    runs: int = 0
    """Those that were added, or brought up to date."""
    there_already: int = 0
    notes: list[str] = field(default_factory=list)
    """What could not be copied as it was."""


class _Settings(msgspec.Struct):
    dir: str


class _Start(msgspec.Struct):
    settings: _Settings


async def copy(source: Backend, target: Backend) -> Copied:
    if not (source.path and target.is_shared):
        raise UsageError("A journal is copied from a file to a postgresql:// URL.")
    versions, copied = await source.owners.after_burying(_read_versions), Copied()
    its_books, had = await source.database.read(books.read), await _noted(target, list(versions))
    known_as = next((name for name, _ in had.values()), None)
    # The spend goes first, so that no run is carried on under a cap that lacks it.
    name, copied.notes = await target.database.write(
        lambda connection: books.add(
            connection, its_books, next(reversed(versions), None), known_as
        )
    )
    workspaces: set[str] = set()
    for run, version in versions.items():
        if had.get(run) == (name, version):
            copied.there_already += 1
            continue
        rows = await source.database.read(functools.partial(_read_run, run=run))
        if workspace := _workspace_in(rows["events"]):
            await _copy_snapshots(source, target, workspace, run, workspace not in workspaces)
            workspaces.add(workspace)
        add = functools.partial(_add_run, name=name, run=run, version=version, rows=rows)
        added, note = await target.database.write(add)
        copied.runs += added
        copied.notes += [note] if note else []
    return copied


def _read_versions(connection: Connection) -> dict[str, str]:
    """By run, oldest first."""
    for (run,) in connection.execute("SELECT id FROM runs WHERE owner IS NOT NULL").fetchall():
        raise Conflict(f"Run {run} is under way in the old journal: stop its process first.", run)
    return dict(connection.execute(f"SELECT id, {_VERSION} FROM runs ORDER BY rowid"))


def _read_run(connection: Connection, run: str) -> dict[str, _Rows]:
    rows = {}
    for table, columns in _OF_A_RUN.items():
        plain, _, blob = columns.rpartition(" ")
        query = f"SELECT {plain} CAST({blob} AS BLOB) FROM {table}"
        query += f" WHERE {'id' if table == 'runs' else 'run'} = ? ORDER BY rowid"
        rows[table] = connection.execute(query, (run,)).fetchall()
    if not connection.execute(
        "SELECT 1 FROM runs WHERE id = ? AND owner IS NULL", (run,)
    ).fetchall():
        raise Conflict("The old journal is in use: stop its processes, and copy it again.", run)
    return rows


async def _noted(target: Backend, runs: list[str]) -> dict[str, tuple[str, str | None]]:
    """By run: its source, and the version that was copied."""
    query = "SELECT item, source, version FROM copied WHERE item = ANY(?)"
    rows = await target.database.read(lambda c: c.execute(query, (runs,)).fetchall())
    return {run: (name, version) for run, name, version in rows}


def _add_run(
    connection: Connection, name: str, run: str, version: str, rows: dict[str, _Rows]
) -> tuple[bool, str | None]:
    """Whether it was added, and a note."""
    before = connection.execute("SELECT version FROM copied WHERE item = ?", (run,)).fetchone()
    there = connection.execute(
        f"SELECT {_VERSION}, owner FROM runs WHERE id = ?", (run,)
    ).fetchone()
    if before == (version,):  # Another copy is going on.
        return False, None
    if there and (not before or there != (before[0], None) or _seq(version) < _seq(there[0])):
        return False, f"Run {run} has gone on in Postgres since it was copied, and stays as it is."
    connection.execute("DELETE FROM runs WHERE id = ?", (run,))
    (_, tenant, key, *rest), note = rows["runs"][0], None
    query = "SELECT id FROM runs WHERE tenant = ? AND idempotency_key = ?"
    for (first,) in connection.execute(query, (tenant, key)):
        key, note = None, f"Run {run} is copied without its idempotency key, which {first} has."
    for table, its_rows in (rows | {"runs": [(run, tenant, key, *rest)]}).items():
        places = ", ".join("?" * len(_OF_A_RUN[table].split()))
        connection.executemany(
            f"INSERT INTO {table} ({_OF_A_RUN[table]}) VALUES ({places})", its_rows
        )
    connection.execute(
        "INSERT INTO copied VALUES (?, ?, ?)"
        " ON CONFLICT (item) DO UPDATE SET version = excluded.version",
        (run, name, version),
    )
    return True, note


def _seq(version: str) -> int:
    return int(version.split()[0])


def _workspace_in(events: _Rows) -> str | None:
    """None if the run is damaged. It is copied all the same."""
    try:
        return msgspec.json.decode(events[0][-1], type=_Start).settings.dir
    except (IndexError, msgspec.DecodeError, UnicodeError, RecursionError):
        return None


async def _copy_snapshots(
    source: Backend, target: Backend, workspace: str, run: str, is_first: bool
) -> None:
    if is_first:
        await target.database.write(lambda c: target.note_workspace(c, workspace))
    old, new = (each.snapshots.of(workspace, run) for each in (source, target))
    try:
        await anyio.to_thread.run_sync(new.copy_from, old, is_first)
    except OSError as error:
        raise JournalError(f"The snapshots of run {run} can't be copied ({error}).") from error
