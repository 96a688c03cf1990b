"""Keeps a stream of server-sent events open, until it ends or one side goes."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from outlay.concurrency import task_group
from outlay.errors import JournalAway
from outlay.service.frames import Write
from outlay.service.responses import PRIVATE
from outlay_protocol.errors import OutlayError

KEEP_ALIVE_SECONDS = 15.0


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
        relay: Callable[[Write], Awaitable[None]],
        streams: Streams,
        still_allowed: Callable[[], Awaitable[object]],
    ) -> None:
        super().__init__((), headers={**PRIVATE, "X-Accel-Buffering": "no"})
        self._relay, self._streams, self._still_allowed = relay, streams, still_allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Taking it yields, so that a long backlog neither hogs the loop nor misses a hang-up.
        turn = anyio.Lock()

        async def send_part(part: bytes) -> None:
            await send({"type": "http.response.body", "body": part, "more_body": True})

        async def write(content: bytes | AsyncIterable[bytes]) -> None:
            async with turn:
                if isinstance(content, bytes):
                    await send_part(content)
                else:
                    async for part in content:
                        await send_part(part)

        async def keep_alive() -> None:
            while True:
                with suppress(JournalAway):
                    if not await self._still_allowed():
                        return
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
                await until_one_ends(lambda: self._relay(write))
        with suppress(OSError):
            await send({"type": "http.response.body", "body": b""})
