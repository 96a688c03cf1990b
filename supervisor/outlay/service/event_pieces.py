"""A run's events as the bytes of a stream, a piece at a time, so that a reader holds little."""

import functools
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from outlay import events
from outlay.errors import JournalError
from outlay.runtime.run import Run
from outlay.service.public_events import public_json
from outlay.store.journal import Journal

PIECE_BYTES = 128 * 1024


class Piece(NamedTuple):
    """Whole frames, or part of one that is too large for a piece."""

    content: bytes
    seq: int
    """Of its last event."""
    bytes_left: int = 0


@dataclass(frozen=True)
class Pieces:
    journal: Journal
    run_id: str
    earlier: events.Earlier | None

    async def after(self, seq: int, run: Run | None) -> Piece | None:
        """With a `run`, it waits for one. None at the end."""
        if run:
            return await run.next_page(seq, self._pack)
        return await self.journal.read_page(self.run_id, seq, self._pack)

    async def completed(self, piece: Piece) -> AsyncIterator[bytes]:
        """It, and the rest of its last frame. That is made again for each part, and never kept."""
        yield piece.content
        for left in range(piece.bytes_left, 0, -PIECE_BYTES):
            cut = functools.partial(self._part, left)
            yield await self.journal.read_page(self.run_id, piece.seq - 1, cut, most=1)

    def _pack(self, page: Iterator[events.AnyEvent]) -> Piece | None:
        content, seq = bytearray(), 0
        for event in page:
            whole, room = self._frame_of(event), PIECE_BYTES - len(content)
            if len(whole) > room:
                if content:
                    break
                return Piece(whole[:room], event.seq, len(whole) - room)
            content += whole
            seq = event.seq
        return Piece(bytes(content), seq) if content else None

    def _part(self, bytes_left: int, page: Iterator[events.AnyEvent]) -> bytes:
        for event in page:
            start = len(whole := self._frame_of(event)) - bytes_left
            return whole[start : start + PIECE_BYTES]
        raise JournalError(f"Run {self.run_id} has been pruned.")

    def _frame_of(self, event: events.AnyEvent) -> bytes:
        return frame(event.type, public_json(event, self.earlier), f"id: {event.seq}\n")


def frame(kind: str, body: bytes, lead: str = "") -> bytes:
    return b"".join((f"{lead}event: {kind}\ndata: ".encode(), body, b"\n\n"))
