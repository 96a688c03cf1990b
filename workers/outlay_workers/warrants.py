"""Keeps a call from going on once its run may be another supervisor's.

Its own supervisor can't see to that, since it may be frozen, or cut off from the journal.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import anyio

from outlay_protocol.errors import Disconnected
from outlay_protocol.messages import Warrant
from outlay_protocol.uptime import uptime

_LOOK_SECONDS = 0.1


@contextlib.asynccontextmanager
async def within(warrant: Warrant) -> AsyncIterator[None]:
    async def watch(mark: Path) -> None:
        while mark.exists():
            await anyio.sleep(_LOOK_SECONDS)
        raise Disconnected("its run was taken over")

    if uptime() > warrant.start_by:
        raise Disconnected("its supervisor's lease had lapsed")
    if not warrant.mark:
        yield
        return
    async with anyio.create_task_group() as watching:
        watching.start_soon(watch, Path(warrant.mark))
        yield
        watching.cancel_scope.cancel()
