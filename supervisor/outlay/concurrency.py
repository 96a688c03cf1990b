"""A task group whose errors can be caught by type, and a way into the event loop from a thread."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises a lone error as itself, so that callers can catch it by type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        if any(type(error) is not type(first) for error in errors.exceptions):
            raise
        raise first from first.__cause__


async def group_in(stack: AsyncExitStack) -> TaskGroup:
    """A task group whose tasks are cancelled when `stack` closes."""
    group = await stack.enter_async_context(task_group())
    stack.callback(group.cancel_scope.cancel)
    return group


def into_this_loop() -> Callable[..., None]:
    """What another thread calls to have a function run here, without waiting for it."""
    loop: Any = anyio.lowlevel.current_token().native_token
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def call_soon(function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has ended, and nobody is left to hear.
            schedule(function, *arguments)

    return call_soon
