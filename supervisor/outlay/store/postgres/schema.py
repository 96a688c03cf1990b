"""Makes the journal's tables in Postgres, in a schema of their own, and brings them up to date."""

import re

from psycopg.sql import Identifier

from outlay.errors import JournalError
from outlay.store import schema
from outlay.store.postgres.connection import PostgresConnection

_USUAL_SCHEMA = "outlay"
_SPELLINGS = {
    "INTEGER PRIMARY KEY AUTOINCREMENT": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    "TEXT": 'TEXT COLLATE "C"',
    "WITHOUT ROWID": "",
}
_OF_SQLITE = re.compile(rf"\b({'|'.join(_SPELLINGS)})\b")
LOCK = "pg_advisory_xact_lock(hashtextextended('outlay ' || current_schema(), 0))"

TOO_OLD = "OU002"

_FOUNDATION = [
    "CREATE DOMAIN blob AS bytea",
    "CREATE TABLE journal (format integer NOT NULL, id uuid PRIMARY KEY DEFAULT gen_random_uuid())",
    "INSERT INTO journal (format) VALUES (0)",
]

_ADDITIONS = {
    3: [
        # Queries put rows in order by it.
        "ALTER TABLE runs ADD rowid float8 GENERATED ALWAYS AS (created) STORED",
        "ALTER TABLE tokens ADD rowid float8 GENERATED ALWAYS AS (created) STORED",
        "ALTER TABLE approvals ADD rowid bigint GENERATED ALWAYS AS IDENTITY",
        # A key may be too long for a B-tree. Each write that gives one checks that it is free.
        "ALTER TABLE runs DROP CONSTRAINT runs_tenant_idempotency_key_key",
        "CREATE INDEX ON runs USING spgist (idempotency_key) WHERE idempotency_key IS NOT NULL",
        "CREATE INDEX ON runs (rowid)",
        "CREATE INDEX ON runs (tenant, rowid)",
        "CREATE INDEX ON approvals (run)",
        "CREATE INDEX ON inbox (run)",
        "ALTER TABLE runs ADD fence bigint NOT NULL DEFAULT 0",
        """CREATE TABLE leases (
            holder text PRIMARY KEY,
            until timestamptz NOT NULL,
            term bigint, -- NULL once it has been taken away
            committed bigint NOT NULL, -- the number of its last write
            barred bigint NOT NULL -- and of the last that may no longer begin
        )""",
        """CREATE TABLE claims (
            subject text PRIMARY KEY, holder text NOT NULL, term bigint NOT NULL
        )""",
        """CREATE TABLE drafts (
            run text COLLATE "C" REFERENCES runs ON DELETE CASCADE,
            id bigint GENERATED ALWAYS AS IDENTITY,
            text text NOT NULL,
            withdrawn text,
            PRIMARY KEY (run, id)
        )""",
        "CREATE TABLE workspaces (digest text PRIMARY KEY, path text NOT NULL)",
        "CREATE TABLE copied (run text PRIMARY KEY, version text NOT NULL)",
        """CREATE TABLE copied_spend (
            copy text, stretch text, tenant text, day text, kind text, model text,
            nano_usd bigint NOT NULL, unconfirmed bigint NOT NULL,
            PRIMARY KEY (copy, stretch, tenant, day, kind, model)
        )""",
        """CREATE FUNCTION require(met boolean, which integer) RETURNS void LANGUAGE plpgsql AS $$
        BEGIN
            IF met IS NOT TRUE THEN
                RAISE 'Outlay refused a write' USING ERRCODE = 'OU001', DETAIL = which;
            END IF;
        END $$""",
        # Later formats must keep it, so that an older process hears that it is too old.
        f"""CREATE FUNCTION begin_write(
            known_format integer, who text, number bigint, lease float8, silence integer
        ) RETURNS bigint LANGUAGE plpgsql AS $$
        DECLARE
            its_format integer;
            its_term bigint;
        BEGIN
            PERFORM set_config('idle_in_transaction_session_timeout', silence::text, true), {LOCK};
            SELECT format INTO its_format FROM journal;
            IF its_format <> known_format THEN
                RAISE 'Outlay is too old' USING ERRCODE = '{TOO_OLD}', DETAIL = its_format;
            END IF;
            INSERT INTO leases
            VALUES (who, clock_timestamp() + make_interval(secs => lease), number, number, 0)
            ON CONFLICT (holder) DO UPDATE
            SET until = excluded.until, committed = number, term = coalesce(leases.term, number)
            WHERE leases.barred < number
            RETURNING term INTO STRICT its_term;
            RETURN its_term;
        END $$""",
        # JSON's own operators refuse a document that has a NUL in it. A run's `spent` comes first.
        """CREATE FUNCTION unconfirmed_in(result bytea) RETURNS float8 LANGUAGE sql STRICT AS $$
            SELECT coalesce(substring(spent FROM '^[^}]*"unconfirmed_usd":([-+.e0-9]+)')::float8, 0)
            FROM encode(substr(result, position('"spent":{'::bytea IN result), 400), 'escape') spent
        $$""",
        """CREATE FUNCTION has_words(run text, task text, words text) RETURNS boolean
        LANGUAGE sql AS $$
            SELECT coalesce(bool_and(
                strpos(text COLLATE "C", word) > 0 OR starts_with(upper(run COLLATE "C"), word)
            ), true)
            FROM upper(lower(task COLLATE folding)) AS text,
                unnest(string_to_array(upper(lower(words COLLATE folding)), ' ')) AS word
        $$""",
    ],
}
"""By format: what a file has no need of, or has from SQLite."""


def enter(connection: PostgresConnection, *, is_stated: bool) -> str:
    """Use the schema that the URL's `search_path` names, or else Outlay's. Returns its name."""
    first = "SELECT (parse_ident(split_part(current_setting('search_path'), ',', 1)))[1]"
    name: str = connection.execute(first).fetchone()[0] if is_stated else _USUAL_SCHEMA
    connection.execute(f"SET search_path = {Identifier(name).as_string()}")
    connection.finish()
    return name


def migrate(connection: PostgresConnection, name: str, journal: str, silence: float) -> str:
    """Returns the journal's id. If this process freezes for `silence` seconds, it is cut off."""
    if _format(connection) != len(schema.MIGRATIONS):
        connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.execute(
            "SET LOCAL idle_in_transaction_session_timeout = ?", (round(1_000 * silence),)
        )
        connection.execute(f"SELECT {LOCK.replace('current_schema()', '?')}", (name,))
        if (version := _format(connection)) is None:  # Or another has made it meanwhile.
            version = _found(connection, name, journal)
        for number, statements in schema.steps_from(version, journal):
            for statement in statements:
                connection.execute(_OF_SQLITE.sub(lambda word: _SPELLINGS[word[0]], statement))
            for statement in _ADDITIONS.get(number, ()):
                connection.execute(statement)
            connection.execute("UPDATE journal SET format = ?", (number,))
        connection.execute("COMMIT")
    return str(connection.execute("SELECT id FROM journal").fetchone()[0])


def _format(connection: PostgresConnection) -> int | None:
    query = (
        "SELECT 1 FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace"
        " WHERE nspname = current_schema() AND proname = 'begin_write'"
    )
    if not connection.execute(query).fetchone():
        return None
    return int(connection.execute("SELECT format FROM journal").fetchone()[0])


def _found(connection: PostgresConnection, name: str, journal: str) -> int:
    encoding, has_schema, has_icu = connection.execute(
        "SELECT current_setting('server_encoding'),"
        " EXISTS (SELECT 1 FROM pg_namespace WHERE nspname = ?),"
        " to_regcollation('\"und-x-icu\"') IS NOT NULL",
        (name,),
    ).fetchone()
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise JournalError(f"The database at {journal} is in {encoding}: make one in UTF8.")
    if not has_schema:  # Even with IF NOT EXISTS, it takes a right that the user may lack.
        connection.execute(f"CREATE SCHEMA {Identifier(name).as_string()}")
    # Without ICU, a search knows the case of ASCII letters only.
    folding = 'FROM "und-x-icu"' if has_icu else "(locale = 'C')"
    connection.execute(f"CREATE COLLATION folding {folding}")
    for statement in _FOUNDATION:
        connection.execute(statement)
    return 0
