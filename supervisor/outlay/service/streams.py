"""A run's events as server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from outlay.concurrency import task_group
from outlay.events import AnyEvent
from outlay.runtime.supervisor import Supervisor
from outlay.service.public_events import public_json
from outlay.service.responses import PRIVATE
from outlay_protocol.errors import OutlayError

KEEP_ALIVE_SECONDS = 15.0
_POLL_SECONDS = 0.25


async def follow(supervisor: Supervisor, run_id: str, after: int) -> AsyncIterator[AnyEvent]:
    """Until the run isn't running, in this process or another, and all its events are given."""
    while True:
        run = supervisor.running(run_id)
        # Read first, so that no event can come between the last page and the end.
        over = not run and (await supervisor.journal.record(run_id)).status != "running"
        async for event in run.events(after) if run else supervisor.journal.events(run_id, after):
            yield event
            after = event.seq
        if over:
            return
        if not run:
            await anyio.sleep(_POLL_SECONDS)


class Streams:
    """Those that are open. A server waits for its responses to end, so it must end these."""

    def __init__(self) -> None:
        self._open: set[anyio.CancelScope] = set()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for scope in self._open:
            scope.cancel()

    @contextmanager
    def holding(self, scope: anyio.CancelScope) -> Iterator[None]:
        if self._closed:
            scope.cancel()
        self._open.add(scope)
        try:
            yield
        finally:
            self._open.remove(scope)


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncIterator[AnyEvent],
        streams: Streams,
        still_allowed: Callable[[], Awaitable[object]],
    ) -> None:
        super().__init__(_frames(events), headers={**PRIVATE, "X-Accel-Buffering": "no"})
        self._streams, self._still_allowed = streams, still_allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Taking it yields, so that a long backlog neither hogs the loop nor misses a hang-up.
        turn = anyio.Lock()

        async def write(chunk: object) -> None:
            async with turn:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})

        async def send_events() -> None:
            async for frame in self.body_iterator:
                await write(frame)

        async def keep_alive() -> None:
            while await self._still_allowed():
                await write(b": keep-alive\n\n")
                await anyio.sleep(KEEP_ALIVE_SECONDS)

        async def until_one_ends(job: Callable[[], Awaitable[None]]) -> None:
            # The client reconnects, and is told then why the supervisor or journal is gone.
            with suppress(OutlayError, OSError):
                await job()
            group.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with task_group() as group:
            with self._streams.holding(group.cancel_scope):
                group.start_soon(until_one_ends, keep_alive)
                group.start_soon(until_one_ends, lambda: self.listen_for_disconnect(receive))
                await until_one_ends(send_events)
        with suppress(OSError):
            await send({"type": "http.response.body", "body": b""})


async def _frames(events: AsyncIterator[AnyEvent]) -> AsyncIterator[bytes]:
    async for event in events:
        head = f"id: {event.seq}\nevent: {event.type}\ndata: ".encode()
        yield head + public_json(event) + b"\n\n"
