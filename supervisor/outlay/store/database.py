"""SQLite, on a thread of its own. Writes that arrive together share one commit.

The thread, not the caller, sees each job through, because asyncio can cancel a caller even inside
a shield, and that must never leave a commit half attended.
"""

import queue
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import anyio
import anyio.lowlevel

from outlay.errors import JournalError
from outlay.store import functions
from outlay.store.connecting import connect, is_busy
from outlay_protocol.errors import OutlayError, UsageError

T = TypeVar("T")
Operation = Callable[[sqlite3.Connection], T]
_Kind = Literal["open", "read", "write", "durable write", "close"]
_BACKLOG, _LONGEST_PAUSE = 16, 0.005


@dataclass(slots=True)
class _Job:
    kind: _Kind
    operation: Operation[Any] = lambda _: None
    done: anyio.Event = field(default_factory=anyio.Event)
    value: Any = None
    error: Exception | None = None


class Database:
    def __init__(self, path: Path | None, *, brief: bool = False) -> None:
        """With no path it lives in memory, where nothing blocks, and so has no thread."""
        self.path, self._brief = path, brief
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._committing = threading.Event()
        self._is_open = False
        self._durable = True

    async def open(self) -> None:
        self._is_open = True
        if self.path:
            loop: Any = anyio.lowlevel.current_token().native_token
            call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
            threading.Thread(target=self._serve, args=[call_soon], daemon=True).start()
        try:
            await self._submit(_Job("open"))
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self._submit(_Job("close"))

    async def read(self, operation: Operation[T]) -> T:
        value: T = await self._submit(_Job("read", operation))
        return value

    async def write(self, operation: Operation[T], *, durable: bool = True) -> T:
        """Apply all of it or none.

        Any write survives a crash of this process. A durable one, and all before it, also
        survive a power cut.
        """
        value: T = await self._submit(_Job("durable write" if durable else "write", operation))
        return value

    async def _submit(self, job: _Job) -> Any:
        if job.kind == "read":
            await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._is_open:
            raise JournalError("The journal is closed.")
        self._is_open = job.kind != "close"
        if self.path:
            self._jobs.put(job)
            self._make_way()
        else:
            self._carry_out([job])
            job.done.set()
        with anyio.CancelScope(shield=True):
            await job.done.wait()
        if job.error:
            raise job.error
        return job.value

    def _make_way(self) -> None:
        """Let the thread catch up. Each statement needs the GIL, which a busy loop seldom drops."""
        if self._jobs.qsize() % _BACKLOG == _BACKLOG - 1:
            self._committing.clear()
            self._committing.wait(_LONGEST_PAUSE)

    def _serve(self, call_soon: Callable[..., object]) -> None:
        jobs: list[_Job] = []
        while not (jobs and jobs[-1].kind == "close"):
            jobs = [self._jobs.get()]
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            self._carry_out(jobs)
            call_soon(_announce, jobs)

    def _carry_out(self, jobs: list[_Job]) -> None:
        if writes := [job for job in jobs if job.kind.endswith("write")]:
            self._attempt(self._commit, writes)
        for job in jobs:
            if not job.kind.endswith("write"):
                self._attempt(self._do_alone, [job])

    def _attempt(self, work: Callable[[list[_Job]], None], jobs: list[_Job]) -> None:
        try:
            work(jobs)
        except Exception as error:
            # One bad job must not fail the others, whose changes were rolled back with its own.
            # A lock that was waited for in vain is no job's fault, and slow to wait for again.
            if len(jobs) > 1 and not is_busy(error):
                for job in jobs:
                    job.error = None
                    self._attempt(work, [job])
                return
            for job in jobs:
                job.error = self._explained(error)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, UnicodeEncodeError):
            return UsageError("That is not valid UTF-8.")
        if isinstance(error, sqlite3.ProgrammingError | sqlite3.DataError | OverflowError):
            return UsageError(f"The journal can't take that value ({error}).")
        if isinstance(error, sqlite3.Error | OSError):
            return JournalError(
                f"The journal at {self.path or ':memory:'} can't be used ({error}):"
                " make room or mend it, or point OUTLAY_HOME elsewhere."
            )
        return error

    def _do_alone(self, jobs: list[_Job]) -> None:
        (job,) = jobs
        if job.kind == "open":
            self._connection = connect(self.path, brief=self._brief)
            functions.add_to(self._connection)
        elif job.kind == "read":
            job.value = job.operation(self._connection)
        elif hasattr(self, "_connection"):
            self._connection.close()

    def _commit(self, jobs: list[_Job]) -> None:
        connection = self._connection
        if (durable := any(job.kind == "durable write" for job in jobs)) != self._durable:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            for job in jobs:
                try:
                    job.value = job.operation(connection)
                except OutlayError as refusal:  # An operation refuses before it changes anything.
                    job.error = refusal
            if self._jobs.qsize() < _BACKLOG // 2:
                self._committing.set()


def _announce(jobs: list[_Job]) -> None:
    for job in jobs:
        job.done.set()
