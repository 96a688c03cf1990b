"""Workers as tasks in this process. Light, but a tool that blocks can only be abandoned."""

from collections.abc import Mapping

import anyio
from anyio.abc import TaskGroup

from outlay.pool.link import GRACE_SECONDS, Link, ask_to_halt, until_ready
from outlay_protocol.mailbox import memory_pair
from outlay_workers.loop import serve
from outlay_workers.tools import AnyTool


class TaskLink:
    lapsed = False

    def __init__(self, tools: Mapping[str, AnyTool], group: TaskGroup) -> None:
        self.mailbox, self._far_end = memory_pair()
        self._scope, self._ended = anyio.CancelScope(), anyio.Event()
        self._ending = ""
        group.start_soon(self._live, tools)

    async def _live(self, tools: Mapping[str, AnyTool]) -> None:
        try:
            with self._scope:
                await serve(self._far_end, tools)
        except Exception as error:  # It ends this worker, as a crash ends a process.
            self._ending = repr(error)
        finally:
            self._ended.set()
            await self._far_end.aclose()

    async def kill(self) -> str:
        with anyio.move_on_after(GRACE_SECONDS, shield=True):
            await ask_to_halt(self.mailbox)
            await self._ended.wait()
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            await self.mailbox.aclose()
        return self._ending


class Tasks:
    spares, reuses = 0, True

    def __init__(self, tools: Mapping[str, AnyTool], group: TaskGroup) -> None:
        self._tools, self._group = tools, group

    async def start(self) -> Link:
        return await until_ready(TaskLink(self._tools, self._group))
