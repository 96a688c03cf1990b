"""The journal's tables. Each entry takes a journal from one format version to the next."""

from collections.abc import Iterator

from outlay.errors import JournalError

MIGRATIONS = [
    """
    CREATE TABLE runs (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        task TEXT NOT NULL,
        created REAL NOT NULL,
        updated REAL NOT NULL,
        status TEXT NOT NULL,
        stop_reason TEXT,
        limit_nano_usd INTEGER NOT NULL DEFAULT 0,
        spent_nano_usd INTEGER NOT NULL DEFAULT 0,
        result BLOB,
        owner TEXT,
        service TEXT,
        idempotency_key TEXT,
        UNIQUE (tenant, idempotency_key)
    );
    CREATE INDEX runs_by_tenant ON runs (tenant, created);
    CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
    CREATE INDEX runs_by_service ON runs (service, status) WHERE service IS NOT NULL;

    CREATE TABLE events (
        run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
        seq INTEGER NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (run, seq)
    );
    CREATE TABLE approvals (
        id TEXT PRIMARY KEY,
        run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
        expires REAL NOT NULL,
        request BLOB NOT NULL,
        decided INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE inbox (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
        command BLOB NOT NULL
    );

    CREATE TABLE tenants (
        name TEXT PRIMARY KEY,
        nano_usd INTEGER,
        per TEXT NOT NULL DEFAULT 'month',
        runs_per_minute INTEGER,
        runs_at_once INTEGER,
        warned_in TEXT,
        shared_at TEXT
    );
    INSERT INTO tenants (name) VALUES ('default');
    CREATE TABLE holds (
        run TEXT NOT NULL,
        worker TEXT NOT NULL,
        tenant TEXT NOT NULL,
        day TEXT NOT NULL,
        nano_usd INTEGER NOT NULL,
        sent INTEGER NOT NULL,
        PRIMARY KEY (run, worker)
    ) WITHOUT ROWID;
    CREATE TABLE spend (
        tenant TEXT NOT NULL,
        day TEXT NOT NULL,
        nano_usd INTEGER NOT NULL,
        PRIMARY KEY (tenant, day)
    ) WITHOUT ROWID;
    CREATE TABLE tokens (
        hash TEXT PRIMARY KEY,
        tenant TEXT NOT NULL REFERENCES tenants,
        created REAL NOT NULL,
        revoked INTEGER NOT NULL DEFAULT 0
    );
    """,
    # The tables stay. Events have new kinds and fields, which an older Outlay can't read.
    "",
    # The older tables stay as they are, for any older process that is still running.
    """
    CREATE TABLE charges (
        tenant TEXT NOT NULL,
        day TEXT NOT NULL,
        kind TEXT NOT NULL,
        model TEXT NOT NULL,
        nano_usd BIGINT NOT NULL,
        unconfirmed BIGINT NOT NULL,
        PRIMARY KEY (tenant, day, kind, model)
    ) WITHOUT ROWID;
    """,
]

WITHOUT_CHARGES = (1, 2)
SAME_TABLES_SINCE = 1
"""Later formats only add tables. So with no room to migrate a journal of this format or later, it
can still be read and pruned, with those tables in memory."""


def steps_from(version: int, journal: object) -> Iterator[tuple[int, list[str]]]:
    """Each later format, with the statements that lead to it."""
    if version > len(MIGRATIONS):
        raise too_new(journal, version)
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        yield number, [statement for statement in script.split(";") if statement.strip()]


def too_new(journal: object, version: int) -> JournalError:
    return JournalError(
        f"The journal at {journal} is of format {version}, which this Outlay is too old to read:"
        " upgrade Outlay."
    )
