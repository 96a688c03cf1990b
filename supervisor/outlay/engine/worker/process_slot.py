"""A worker's use of one of its run's slots, and of a process from the pool to run its tools."""

from typing import TypeVar

import anyio

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.slot import Slot
from outlay.engine.worker.toolkit import Toolkit
from outlay.pool.fair_share import Holder
from outlay.pool.link import Link, WorkerUnavailable
from outlay.pool.pool import ProcessSource
from outlay_protocol.errors import Disconnected, ProtocolError
from outlay_protocol.messages import (
    Assign,
    Call,
    Dismiss,
    FromWorker,
    Intent,
    Prepare,
    Prepared,
    Proceed,
    Ready,
    ToWorker,
    answers_to,
)

SILENCE_SECONDS = 30.0
"""How long a process that is running no tool may take to answer."""
_TRIES = 3
_DEADLINE_DRIFT = 1.0

Answer = TypeVar("Answer", Ready, Prepared)


class WorkerLost(Exception):
    """The process died, went silent, or broke the protocol."""


class ProcessSlot:
    def __init__(
        self,
        assignment: Assignment,
        recorder: Recorder,
        processes: ProcessSource,
        slot: Slot,
        toolkit: Toolkit,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._emit, self._pool, self._slot = recorder.emit, processes, slot
        self._holder = Holder(recorder.state.tenant, recorder.state.id)
        self._workspace, self._toolkit = recorder.state.settings.dir, toolkit
        self._link: Link | None = None
        self._deadline_told = 0.0
        self._answers_owed, self._has_prepared = 0, False
        self.lapsed = False
        """The last process to be killed had lost its host."""

    @property
    def taken(self) -> bool:
        return bool(self._link) or not self._assignment.tools

    async def give_way(self) -> None:
        """Between turns, drop a process that is lost, or that another run has more right to.

        So too if the clock has stood still, since the process knows the deadline as a date.
        """
        if self._link and self._link.lapsed:
            await self.kill()
        drift = abs(self._assignment.unix_deadline - self._deadline_told)
        if self._link and (self._pool.places.owed_by(self._holder) or drift > _DEADLINE_DRIFT):
            await self.leave()

    async def take(self) -> None:
        """Return with a process that is waiting to be told what to do."""
        await self.give_way()
        if self.taken:
            return None
        await self._slot.take()
        for _ in range(self._pool.places.size + _TRIES):  # Every idle one may be dead.
            try:
                return await self._assign()
            except WorkerLost:  # It died while idle, through no fault of this work.
                await self.kill()
        raise Fatal("Each new worker process dies before it can start work.")

    async def leave(self) -> None:
        """Free the slot, and the process for other work unless it is in the middle of something."""
        if self._link and not self._answers_owed:
            with anyio.move_on_after(SILENCE_SECONDS, shield=True):
                try:
                    await self._send(Dismiss())
                except WorkerLost:
                    pass
                else:
                    link, self._link = self._link, None
                    self._pool.release(self._holder, link)
        await self.kill()
        self._slot.leave()

    async def kill(self) -> str:
        link, self._link = self._link, None
        if not link:
            return ""
        try:
            return await link.kill()
        finally:
            self.lapsed = link.lapsed
            self._pool.release(self._holder, None)

    async def _send(self, message: ToWorker) -> None:
        assert self._link
        self._answers_owed += answers_to(message)
        try:
            await self._link.mailbox.send(message)
        except (Disconnected, ProtocolError) as error:
            raise WorkerLost(str(error)) from error

    async def receive(self) -> FromWorker:
        assert self._link
        try:
            message = await self._link.mailbox.receive()
        except Disconnected as error:
            raise WorkerLost(str(error)) from error
        except ProtocolError as error:
            raise WorkerLost(f"it sent {error}") from error
        self._answers_owed -= 1
        return message

    async def prepare(self, calls: list[Call]) -> dict[str, Intent]:
        self._has_prepared = False
        if not calls:
            return {}
        answer = await self._ask(Prepare(calls), Prepared)
        intents = {intent.call_id: intent for intent in answer.intents}
        if list(intents) != [call.id for call in calls]:
            raise WorkerLost("it described other calls than it was sent")
        self._has_prepared = True
        return intents

    async def proceed(self, ruling: Proceed) -> None:
        """A batch with no call for the process, which there may not even be, is not its concern."""
        if self._has_prepared:
            self._has_prepared = False
            await self._send(ruling)

    async def _ask(self, order: ToWorker, kind: type[Answer]) -> Answer:
        with anyio.move_on_after(SILENCE_SECONDS):
            await self._send(order)
            if isinstance(message := await self.receive(), kind):
                return message
            raise WorkerLost(f"it sent {type(message).__name__} out of turn")
        raise WorkerLost(f"it was silent for {SILENCE_SECONDS:g} s")

    async def _assign(self) -> None:
        def waiting() -> None:
            self._emit(events.Waiting(self._worker.id, "host"))

        try:
            self._link = await self._pool.acquire(self._holder, self._workspace, waiting)
        except WorkerUnavailable as error:
            raise Fatal(str(error)) from error
        self._deadline_told, self._answers_owed = self._assignment.unix_deadline, 0
        terms = self._workspace, self._deadline_told, self._worker.seen
        await self._ask(Assign(*terms, self._toolkit.access, self._toolkit.caller), Ready)
