"""What an event stream says: a run's events, and if asked, its answer as it is written."""

from collections.abc import Awaitable, Callable

import anyio

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.draft import Reason, Withdrawn
from outlay.runtime.run import Run
from outlay.runtime.supervisor import Supervisor
from outlay.service.public_events import public_json
from outlay.store.journal import UNDER_WAY

Write = Callable[[bytes], Awaitable[None]]

UNENDED = (*UNDER_WAY, "parked", "interrupted")
_POLL_SECONDS = 0.25


async def relay(
    supervisor: Supervisor, started: events.RunStarted, after: int, text: bool, write: Write
) -> None:
    """Until the run isn't running, in this process or another, and all its events are written."""
    journal, run_id, answer = supervisor.journal, started.run_id, _Answer(write)
    if text and after:  # The text starts again, and the reader may have some from before the break.
        await answer.withdraw("replaced")
    while True:
        run = supervisor.running(run_id)
        # Read first, so that no event can come between the last page and the end.
        status = "running" if run else (await journal.record(run_id)).status
        async with task_group() as beside:
            if run and text:
                beside.start_soon(answer.follow, run)
            async for event in run.events(after) if run else journal.events(run_id, after):
                body = public_json(event, started.earlier)
                await write(f"id: {event.seq}\n".encode() + _frame(event.type, body))
                after = event.seq
        if status not in UNDER_WAY:
            break
        if not run:
            await anyio.sleep(_POLL_SECONDS)
    if text:
        result = None if status in UNENDED else await journal.result(run_id)
        await answer.settle(result.answer if result else "")


class _Answer:
    """What one reader has been told of it. These frames have no id, as they are not stored."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._told: list[str] = []

    async def follow(self, run: Run) -> None:
        await self.settle("")  # A resumed run writes its answer afresh.
        async for piece in run.text():
            await (
                self.withdraw(piece.reason) if isinstance(piece, Withdrawn) else self._add(piece)
            )

    async def settle(self, whole: str) -> None:
        if not whole.startswith("".join(self._told)):
            await self.withdraw("replaced")
        if rest := whole.removeprefix("".join(self._told)):
            await self._add(rest)

    async def withdraw(self, reason: Reason) -> None:
        self._told.clear()
        await self._say("text_withdrawn", reason=reason)

    async def _add(self, piece: str) -> None:
        self._told.append(piece)
        await self._say("text", text=piece)

    async def _say(self, kind: str, **fields: str) -> None:
        await self._write(_frame(kind, events.encode({"type": kind, **fields})))


def _frame(kind: str, body: bytes) -> bytes:
    return f"event: {kind}\ndata: ".encode() + body + b"\n\n"
