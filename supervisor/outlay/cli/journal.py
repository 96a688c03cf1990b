"""Lets a command be written as an async function of the open journal."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any


def with_journal(command: Callable[..., Awaitable[int | None]]) -> Callable[..., int | None]:
    @functools.wraps(command)
    def opened(**flags: Any) -> int | None:
        import anyio

        from outlay.store.journal import Journal

        async def call() -> int | None:
            async with Journal() as journal:
                return await command(journal, **flags)

        return anyio.run(call)

    return opened
