"""A database, on a thread of its own. Writes that arrive together share one commit.

The thread, not the caller, sees each job through, because asyncio can cancel a caller even inside
a shield, and that must never leave a commit half attended.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Literal

import anyio
import anyio.lowlevel
import msgspec

from outlay.concurrency import into_this_loop
from outlay.errors import JournalError
from outlay.store.absence import Absence, Patience, always, never
from outlay.store.sql import Connection, Driver, Operation, T
from outlay_protocol.errors import OutlayError, UsageError

_Kind = Literal["open", "read", "write", "durable write", "close"]
_BACKLOG, _LONGEST_PAUSE = 16, 0.005


class _Job(msgspec.Struct):
    kind: _Kind
    operation: Operation[Any] = lambda _: None
    done: anyio.Event = msgspec.field(default_factory=anyio.Event)
    value: Any = None
    error: Exception | None = None


class Database:
    """While a remote one is away, callers wait. A job still happens if its caller stops waiting."""

    def __init__(self, driver: Driver, name: str) -> None:
        self._driver, self.absence = driver, Absence(name, driver.drop_if_silent)
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._committing = threading.Event()
        self._is_open = False

    async def open(self) -> None:
        self._is_open, self._call_soon = True, into_this_loop()
        if self._driver.blocks:
            threading.Thread(target=self._serve, daemon=True).start()
        try:
            await self._submit(_Job("open"))
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        self._driver.give_up()
        with contextlib.suppress(JournalError):
            await self._submit(_Job("close"), never)

    async def read(self, operation: Operation[T], *, patient: Patience = always) -> T:
        value: T = await self._submit(_Job("read", operation), patient)
        return value

    async def write(
        self, operation: Operation[T], *, durable: bool = True, patient: Patience = always
    ) -> T:
        """Apply all of it or none.

        Any write survives a crash of this process. A durable one, and all before it, also
        survive a power cut.
        """
        job = _Job("durable write" if durable else "write", operation)
        value: T = await self._submit(job, patient)
        return value

    async def _submit(self, job: _Job, patient: Patience = always) -> Any:
        if job.kind == "read":
            await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._is_open:
            raise JournalError("The journal is closed.")
        self._is_open = job.kind != "close"
        if self._driver.blocks:
            self._jobs.put(job)
            self._make_way()
        else:
            self._carry_out([job])
            job.done.set()
        if self._driver.is_remote:
            await self.absence.wait_for(job.done, patient)
        else:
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

    def _serve(self) -> None:
        jobs: list[_Job] = []
        while not (jobs and jobs[-1].kind == "close"):
            jobs = [self._jobs.get()]
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            self._carry_out(jobs)
            self._call_soon(self._announce, jobs)

    def _announce(self, jobs: list[_Job]) -> None:
        for job in jobs:
            job.done.set()
        self.absence.end()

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
            if len(jobs) > 1 and not self._driver.is_blameless(error):
                for job in jobs:
                    self._attempt(work, [job])
                return
            for job in jobs:
                job.error = self._explained(error)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, UnicodeEncodeError):
            return UsageError("That is not valid UTF-8.")
        return self._driver.explained(error)

    def _do_alone(self, jobs: list[_Job]) -> None:
        (job,) = jobs
        if job.kind == "open":
            self._driver.open(lambda cause: self._call_soon(self.absence.begin, cause))
        elif job.kind == "read":
            job.value = self._driver.read(job.operation)
        else:
            self._driver.close()

    def _commit(self, jobs: list[_Job]) -> None:
        def all_of_them(connection: Connection) -> None:
            for job in jobs:
                try:
                    job.value, job.error = job.operation(connection), None
                except OutlayError as refusal:  # An operation refuses before it changes anything.
                    job.error = refusal
            if self._jobs.qsize() < _BACKLOG // 2:
                self._committing.set()

        self._driver.write(all_of_them, durable=any(job.kind == "durable write" for job in jobs))
