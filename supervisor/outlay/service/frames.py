"""What an event stream says: a run's events, and if asked, its answer as it is written."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterator

import anyio
import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.draft import Withdrawn
from outlay.model.request import Conversation
from outlay.money.caps import SHARED_ACCOUNT
from outlay.runtime.run import Run
from outlay.runtime.supervisor import Supervisor
from outlay.service.event_pieces import Pieces, frame
from outlay.service.public_text import public
from outlay.store.following import Piece
from outlay.store.journal import Journal
from outlay.store.records import UNDER_WAY

Write = Callable[[bytes | AsyncIterable[bytes]], Awaitable[None]]
"""Nothing else comes between the parts of one write."""

UNENDED = (*UNDER_WAY, "parked", "interrupted")
_LOOKS_FOR_AN_HEIR, _POLL_SECONDS = 120, 0.25
_LONGEST_TEXT = 16_000


async def start_of(journal: Journal, run_id: str, after: int) -> events.RunStarted:
    """As much of it as `relay` needs. Damage there or at `after` is raised while it can be told."""
    await journal.read_page(run_id, after, any, most=1)
    started = await journal.read_page(run_id, 0, _without_bulk, most=1)
    return started or (await journal.state(run_id)).started  # It says if that is pruning or damage.


def _without_bulk(page: Iterator[events.AnyEvent]) -> events.RunStarted | None:
    if not isinstance(started := next(page, None), events.RunStarted):
        return None
    replace, earlier = msgspec.structs.replace, started.earlier
    if earlier:
        thread = earlier.thread
        thread = thread and replace(thread, conversation=Conversation(), results={}, seen={})
        earlier = replace(earlier, attachments=[], thread=thread)
    return replace(started, task="", attachments=[], earlier=earlier)


async def relay(
    supervisor: Supervisor, started: events.RunStarted, after: int, text: bool, write: Write
) -> None:
    """Until the run is neither queued nor running, in any process, and all its events are sent."""
    journal, run_id, answer = supervisor.journal, started.run_id, _Answer(write)
    pieces = Pieces(journal, run_id, started.earlier)
    if text and after:  # The text starts again, and the reader may have some from before the break.
        await answer.withdraw("replaced")
    with (follower := journal.follower(run_id, text=text)).listening():
        while True:
            run = supervisor.running(run_id)
            # Read first, so that no event can come between the last page and the end.
            status = "running" if run else await _status_once_settled(journal, run_id)
            async with task_group() as beside:
                if run and text:
                    beside.start_soon(answer.follow, run)
                while piece := await pieces.after(after, run):
                    await write(pieces.completed(piece))
                    after = piece.seq
            if status not in UNDER_WAY:
                break
            if not run:
                await answer.follow_from_afar(await follower.new_text())
                await follower.wait()
    if text:
        result = None if status in UNENDED else await journal.result(run_id)
        await answer.settle(public(result).answer if result else "")


async def _status_once_settled(journal: Journal, run_id: str) -> str:
    """A run that one replica has dropped is about to be taken up by another."""
    for _ in range(_LOOKS_FOR_AN_HEIR):
        record = await journal.record(run_id)
        is_dropped = record.status in ("parked", "interrupted")
        if not (journal.is_shared and is_dropped and record.service not in (None, SHARED_ACCOUNT)):
            break
        await anyio.sleep(_POLL_SECONDS)
    return record.status


class _Answer:
    """What one reader has been told of it. These frames have no id, as they are not stored."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._told: list[str] = []

    async def follow(self, run: Run) -> None:
        await self.settle("")  # A resumed run writes its answer afresh.
        async for piece in run.text():
            if isinstance(piece, Withdrawn):
                await self.withdraw(piece.reason)
            elif not run.done:  # What comes then is the result's, and not yet fit for a tenant.
                await self._add(piece)

    async def follow_from_afar(self, pieces: list[Piece]) -> None:
        for text, withdrawn in pieces:
            if withdrawn and self._told:
                await self.withdraw(withdrawn)
            elif text:
                await self._add(text)

    async def settle(self, whole: str) -> None:
        if not whole.startswith("".join(self._told)):
            await self.withdraw("replaced")
        if rest := whole.removeprefix("".join(self._told)):
            await self._add(rest)

    async def withdraw(self, reason: str) -> None:
        self._told.clear()
        await self._say("text_withdrawn", reason=reason)

    async def _add(self, piece: str) -> None:
        self._told.append(piece)
        for start in range(0, len(piece), _LONGEST_TEXT):
            await self._say("text", text=piece[start : start + _LONGEST_TEXT])

    async def _say(self, kind: str, **fields: str) -> None:
        await self._write(frame(kind, events.encode({"type": kind, **fields})))
