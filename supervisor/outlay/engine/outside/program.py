"""Runs an outside program against a tab, and kills it with all that it started."""

import contextlib
import os
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import anyio
import psutil
from anyio.abc import Process

from outlay.concurrency import task_group
from outlay.engine.books.stops import Stop
from outlay.engine.outside.tab import Tab
from outlay.engine.outside.tabs import Proxy
from outlay.snapshots.turns import variables_inside
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line
from outlay_workers.keeper import dismiss, kept

_SECONDS_TO_EXIT, _KEEPER_SECONDS = 1.0, 5.0
_LAST_WORDS = 500


class Ended(NamedTuple):
    status: int
    output: str = ""
    failure: str | None = None
    """What went wrong, in a sentence or two."""

    @classmethod
    def exited(cls, status: int, output: str = "", errors: str = "") -> "Ended":
        said = " ".join(one_line(text[-_LAST_WORDS:], _LAST_WORDS) for text in (output, errors))
        failure = f"It exited with status {status}. {said.strip()}".strip()
        return cls(status, output, failure if status else None)


Guest = Callable[[Tab], Awaitable[Ended]]
"""Makes calls on a tab, or has them made, until it is done."""


def located(command: Sequence[str], folder: str) -> list[str]:
    """The command, with its program as it will be found from `folder`."""
    name = os.path.expanduser(command[0])  # noqa: PTH111
    if not shutil.which(os.path.join(folder, name) if "/" in name else name):  # noqa: PTH118
        where = "is not a program that can be run" if "/" in name else "is not on PATH"
        raise UsageError(f"The command {command[0]!r:.200} {where}.")
    return [name, *command[1:]]


@contextlib.asynccontextmanager
async def running(
    command: Sequence[str], folder: str, tab: Tab, proxy: Proxy, **how: Any
) -> AsyncIterator[Process]:
    """`how` is as for `subprocess.Popen`. If the program must stop and doesn't, it is killed."""
    with proxy.endpoint_for(tab) as endpoint:
        try:
            line = kept(*located(command, folder), shares_terminal=not how.get("start_new_session"))
            # Cancelling a start sends SIGKILL, the one signal after which a keeper can't clean up.
            with anyio.CancelScope(shield=True):
                environment = proxy.environment(endpoint) | variables_inside(tab.run_id)
                keeper = await anyio.open_process(line, cwd=folder, env=environment, **how)
        except (OSError, UsageError) as error:
            raise Stop("error", f"Its command could not be started: {error}") from error

        async def end_when_time_is_up() -> None:
            await tab.stopping.until_up()
            await _end(keeper)

        try:
            async with task_group() as watching:
                watching.start_soon(end_when_time_is_up)
                yield keeper
                watching.cancel_scope.cancel()
        finally:
            await _end(keeper)
            with anyio.move_on_after(_KEEPER_SECONDS, shield=True):
                await keeper.aclose()


async def _end(keeper: Process) -> None:
    """It is asked first, so that it can save its work and give back the terminal."""
    if keeper.returncode is not None:
        return
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(keeper.pid).children():
            child.send_signal(signal.SIGTERM)
    with anyio.move_on_after(_SECONDS_TO_EXIT, shield=True):
        await keeper.wait()
    dismiss(keeper)
    with anyio.move_on_after(_KEEPER_SECONDS, shield=True):
        await keeper.wait()
