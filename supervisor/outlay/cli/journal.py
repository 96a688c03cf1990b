"""Lets a command be written as an async function of the open journal."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

Command = Callable[..., Awaitable[int | None]]


def with_journal(command: Command, *, brief: bool = False) -> Callable[..., int | None]:
    @functools.wraps(command)
    def opened(**flags: Any) -> int | None:
        import anyio

        from outlay.store.journal import Journal

        async def call() -> int | None:
            async with Journal(brief=brief) as journal:
                return await command(journal, **flags)

        return anyio.run(call)

    return opened


def with_records(command: Command) -> Callable[..., int | None]:
    """For a command that adds nothing to the journal, and so works on a full disk."""
    return with_journal(command, brief=True)
