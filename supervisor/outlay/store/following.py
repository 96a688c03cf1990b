"""Lets one process follow a run that another is running.

A follower asks again and again, and only then does the owner signal its writes or store its answer
so far. So a run that nobody follows from afar costs nothing more.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import anyio

from outlay.store.database import Database
from outlay.store.signals import Signals
from outlay.store.sql import Connection
from outlay_protocol.pulse import Pulse

_ASKING_SECONDS, _POLL_SECONDS = 1.0, 0.25
_PIECES_AT_ONCE = 200


def wish_for(run: str, *, text: bool) -> str:
    return f"{'text' if text else 'events'} {run}"


def news_of(run: str) -> str:
    return f"news {run}"


class Piece(NamedTuple):
    text: str
    withdrawn: str | None
    """Why all the text before it is taken back, if it is."""


def add_text(connection: Connection, run: str, text: str, withdrawn: str | None) -> None:
    if withdrawn:
        clear_text(connection, run)
    query = "INSERT INTO drafts (run, text, withdrawn) VALUES (?, ?, ?)"
    connection.execute(query, (run, text, withdrawn))


def clear_text(connection: Connection, run: str) -> None:
    connection.execute("DELETE FROM drafts WHERE run = ?", (run,))


class Follower:
    """Without `signals` it can only look again, and gets no text."""

    def __init__(self, database: Database, signals: Signals | None, run: str, text: bool) -> None:
        self._database, self._signals, self._run, self._text = database, signals, run, text
        self._heard, self._has_news = Pulse(), False
        self._asked_at, self._last_piece = -math.inf, 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with (self._signals or Signals()).hearing(news_of(self._run), self._hear):
            yield

    async def wait(self) -> None:
        """Until there may be something new."""
        if not self._signals:
            return await anyio.sleep(_POLL_SECONDS)
        if anyio.current_time() >= self._asked_at + _ASKING_SECONDS:
            self._asked_at, wish = anyio.current_time(), wish_for(self._run, text=self._text)
            await self._database.read(lambda connection: connection.signal(wish))
        with anyio.move_on_after(_ASKING_SECONDS):
            await self._heard.until(lambda: self._has_news)
        self._has_news = False
        return None

    async def new_text(self) -> list[Piece]:
        if not (self._signals and self._text):
            return []
        query = (
            "SELECT id, text, withdrawn FROM drafts WHERE run = ? AND id > ? ORDER BY id LIMIT ?"
        )
        values = self._run, self._last_piece, _PIECES_AT_ONCE
        rows = await self._database.read(lambda c: c.execute(query, values).fetchall())
        self._last_piece = rows[-1][0] if rows else self._last_piece
        self._has_news |= len(rows) == _PIECES_AT_ONCE
        return [Piece(text, withdrawn) for _, text, withdrawn in rows]

    def _hear(self) -> None:
        self._has_news = True
        self._heard.send()
