"""A worker process's line to its supervisor."""

import contextlib
from collections.abc import AsyncIterator
from typing import Self

import anyio

from outlay_protocol.errors import Disconnected
from outlay_protocol.mailbox import Queue, WorkerEnd
from outlay_protocol.messages import FromWorker, Halt, ToWorker


class Line:
    """Enough for a task, which its supervisor can cancel."""

    def __init__(self, mailbox: WorkerEnd) -> None:
        self._mailbox = mailbox

    async def tell(self, message: FromWorker) -> None:
        with contextlib.suppress(Disconnected):  # Listening finds that out too.
            await self._mailbox.send(message)

    async def next_order(self) -> ToWorker:
        return await self._mailbox.receive()

    async def ask(self, message: FromWorker) -> ToWorker:
        await self.tell(message)
        return await self.next_order()

    async def hang_up(self, reason: str) -> None:
        """It never returns."""
        raise Disconnected(reason)


class WatchedLine(Line, anyio.AsyncContextManagerMixin):
    """Always listening: `Halt` or a lost supervisor ends the `async with`, even in mid-tool."""

    def __init__(self, mailbox: WorkerEnd) -> None:
        super().__init__(mailbox)
        self._orders = Queue[ToWorker](1)

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with anyio.create_task_group() as self._group:
            self._group.start_soon(self._listen)
            yield self
            self._group.cancel_scope.cancel()

    async def next_order(self) -> ToWorker:
        return await self._orders.get()

    async def hang_up(self, reason: str) -> None:
        self._group.cancel_scope.cancel()
        await anyio.sleep_forever()

    async def _listen(self) -> None:
        with contextlib.suppress(Disconnected):
            while not isinstance(order := await self._mailbox.receive(), Halt):
                await self._orders.put(order)
        self._group.cancel_scope.cancel()
