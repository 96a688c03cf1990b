"""Runs tools in tasks of this process. Light, but a tool that blocks can only be abandoned."""

from collections.abc import Callable, Mapping

import anyio
from anyio.abc import TaskGroup

from outlay.pool.fair_share import FairShare, Holder
from outlay.pool.link import GRACE_SECONDS, Link, until_ready
from outlay_protocol.mailbox import memory_pair
from outlay_workers.loop import serve
from outlay_workers.tools import AnyTool


class TaskLink:
    lapsed = False

    def __init__(self, tools: Mapping[str, AnyTool], group: TaskGroup) -> None:
        self.mailbox, self._far_end = memory_pair()
        self.scope, self._ended = anyio.CancelScope(), anyio.Event()
        self._ending = ""
        group.start_soon(self._live, tools)

    async def _live(self, tools: Mapping[str, AnyTool]) -> None:
        try:
            with self.scope:
                await serve(self._far_end, tools)
        except Exception as error:  # It ends this task, as a crash ends a process.
            self._ending = repr(error)
        finally:
            self._ended.set()
            with anyio.CancelScope(shield=True):
                await self._far_end.aclose()

    async def kill(self) -> str:
        self.scope.cancel()
        with anyio.move_on_after(GRACE_SECONDS, shield=True):
            await self._ended.wait()
        with anyio.CancelScope(shield=True):
            await self.mailbox.aclose()
        return self._ending


class Tasks:
    """Each assignment gets a task of its own, which has the context variables of its own run."""

    def __init__(self, tools: Mapping[str, AnyTool], size: int, group: TaskGroup) -> None:
        self.places = FairShare(size)
        self._tools, self._group = tools, group

    async def acquire(
        self, holder: Holder, workspace: str = "", waiting: Callable[[], None] | None = None
    ) -> Link:
        await self.places.acquire(holder)
        try:
            return await until_ready(TaskLink(self._tools, self._group))
        except BaseException:
            self.places.release(holder)
            raise

    def release(self, holder: Holder, link: Link | None) -> None:
        if isinstance(link, TaskLink):
            link.scope.cancel()
        self.places.release(holder)
