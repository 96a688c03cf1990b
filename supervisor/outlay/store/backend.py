"""What differs between a journal in SQLite and one in Postgres."""

import os
from pathlib import Path
from typing import Protocol

from outlay.model.redaction import Redactor
from outlay.snapshots.archive import Snapshots
from outlay.store.address import MEMORY, VARIABLE, as_typed, is_server
from outlay.store.database import Database
from outlay.store.owners import Owners
from outlay.store.signals import Signals
from outlay.store.sql import Connection
from outlay_protocol.errors import UsageError
from outlay_workers.files.credentials import outlay_home


class Backend(Protocol):
    name: str
    """Where it is, with no password."""
    path: Path | None
    is_shared: bool
    """Between machines."""
    lease: float
    """Seconds for which an owner has been silent by the time that it is taken for dead."""
    database: Database
    snapshots: Snapshots

    @property
    def owners(self) -> Owners: ...

    async def open(self) -> None: ...

    async def aclose(self) -> None: ...

    async def check(self) -> None:
        """Raise `JournalError`, soon, if it can't be used."""

    def note_workspace(self, connection: Connection, workspace: str) -> None:
        """A run works there, so its snapshots may be there too."""

    async def snapshot_folders(self) -> list[Path]: ...

    async def forget(self, condition: str, before: float) -> int:
        """Delete the runs that meet it and have no owner. `before` is its one value."""


def backend_for(
    where: str | Path | None, signals: Signals, redactor: Redactor, *, brief: bool
) -> Backend:
    where = where or as_typed(os.environ.get(VARIABLE, "")) or outlay_home() / "journal.db"
    if not is_server(where):
        from outlay.store.sqlite.backend import Sqlite

        return Sqlite(None if where == MEMORY else Path(where).resolve(), brief=brief)
    try:
        from outlay.store.postgres.backend import Postgres
    except ImportError as error:
        raise UsageError(
            "A journal in Postgres needs psycopg: install Outlay with its `postgres` extra."
        ) from error
    return Postgres(str(where), signals, redactor)
