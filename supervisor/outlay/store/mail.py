"""Carries people's commands and decisions to whichever process owns a run, now or later."""

import time
from typing import Any

import msgspec

from outlay.errors import Conflict
from outlay.model.redaction import Redactor
from outlay.spec.approvals import ApprovalRequest, Decision
from outlay.spec.commands import Command, Decide
from outlay.store.database import Database
from outlay.store.signals import MAIL
from outlay.store.sql import Connection
from outlay_protocol.pulse import Pulse


class Mail:
    def __init__(self, database: Database, redactor: Redactor) -> None:
        self._database, self._redactor = database, redactor
        self.posted = Pulse()

    async def send(self, run_id: str, command: Command) -> int:
        """Returns the letter's id."""
        letter = await self._database.write(lambda c: self._post(c, run_id, command))
        self.posted.send()
        return letter

    async def send_to_owner(self, run_id: str, command: Command) -> bool:
        """False if the run has none, where the letter would lie in wait for a later resume."""

        def post(connection: Connection) -> bool:
            query = "SELECT 1 FROM runs WHERE id = ? AND owner IS NOT NULL"
            is_owned = connection.execute(query, (run_id,)).fetchall()
            return bool(is_owned and self._post(connection, run_id, command))

        is_sent = await self._database.write(post)
        self.posted.send()
        return is_sent

    async def copies_of(self, run_id: str, command: Command) -> list[int]:
        """The letters with this command that the run has yet to act on."""
        query = "SELECT id FROM inbox WHERE run = ? AND command = ?"
        values = run_id, msgspec.json.encode(command)
        return await self._database.read(lambda c: [n for (n,) in c.execute(query, values)])

    async def is_waiting(self, letter: int) -> bool:
        query = "SELECT 1 FROM inbox WHERE id = ?"
        return bool(await self._database.read(lambda c: c.execute(query, (letter,)).fetchone()))

    async def approvals(
        self, *, tenant: str | None = None, run_id: str | None = None
    ) -> list[ApprovalRequest]:
        """The requests that await a decision, newest first."""
        rows = await self._database.read(
            lambda connection: connection.execute(
                "SELECT request FROM approvals JOIN runs ON runs.id = run"
                " WHERE decided = 0 AND expires > ? AND tenant = coalesce(?, tenant)"
                " AND run = coalesce(?, run) ORDER BY approvals.rowid DESC",
                (time.time(), tenant, run_id),
            ).fetchall()
        )
        return [request for (body,) in rows if (request := _read(body, ApprovalRequest))]

    async def decide(self, approval: str, decision: Decision, *, tenant: str | None = None) -> str:
        """Record the first decision on a request, and return its run's id."""

        def record(connection: Connection) -> str:
            row = connection.execute(
                "SELECT run, expires FROM approvals JOIN runs ON runs.id = run"
                " WHERE approvals.id = ? AND decided = 0 AND tenant = coalesce(?, tenant)",
                (approval, tenant),
            ).fetchone()
            if not row:
                raise Conflict(
                    f"No request {approval!r} awaits a decision: see `outlay approvals`."
                )
            if decision.approved and row[1] <= time.time():
                raise Conflict(f"The request {approval} has expired, and so is denied.", row[0])
            connection.execute("UPDATE approvals SET decided = 1 WHERE id = ?", (approval,))
            self._post(connection, row[0], Decide(approval, decision))
            return str(row[0])

        run_id = await self._database.write(record)
        self.posted.send()
        return run_id

    async def waiting_for(self, owner: str) -> list[tuple[int, str, Command]]:
        """Each letter's id, run and command. They stay until `discard`, so none can be lost."""
        rows = await self._database.read(
            lambda connection: connection.execute(
                "SELECT inbox.id, run, command FROM inbox CROSS JOIN runs"
                " WHERE runs.id = run AND owner = ? ORDER BY inbox.id",
                (owner,),
            ).fetchall()
        )
        return [(n, run, command) for n, run, body in rows if (command := _read(body, Command))]

    async def discard(self, letter: int) -> None:
        await self._database.write(
            lambda connection: connection.execute("DELETE FROM inbox WHERE id = ?", (letter,))
        )

    def _post(self, connection: Connection, run_id: str, command: Command) -> int:
        _, body = self._redactor.aware_of(command).scrubbed(command)
        connection.signal(MAIL)
        query = "INSERT INTO inbox (run, command) VALUES (?, ?) RETURNING id"
        [(letter,)] = connection.execute(query, (run_id, body)).fetchall()
        return int(letter)


def _read(body: Any, kind: Any) -> Any:
    """None if it is damaged, so that it holds up no other run's."""
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, TypeError):
        return None
