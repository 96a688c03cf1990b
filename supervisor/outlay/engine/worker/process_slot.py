"""A worker's hold on one of the run's slots and one of the pool's processes."""

import anyio

from outlay import events
from outlay.engine.books.stops import Fatal
from outlay.engine.worker.assignment import Assignment
from outlay.money.quote import Need
from outlay.pool.link import Link, WorkerUnavailable
from outlay_protocol.errors import Disconnected, ProtocolError
from outlay_protocol.messages import Assign, Begin, Dismiss, FromWorker, Think, ToWorker

SILENCE_SECONDS = 30.0
"""How long a worker that is running no tool may take to answer."""
_TRIES = 3
_PATIENCE = 0.2
"""The share of its time that a worker waits for others, who may be in a slow tool."""


class WorkerLost(Exception):
    """The worker died, went silent, or broke the protocol."""


class Seat:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._session, self._pool = assignment.session, assignment.session.services.pool
        self._has_slot = False
        self._link: Link | None = None
        self._at_rest = False
        self.lapsed = False
        """The last worker to be killed had lost its host."""

    @property
    def taken(self) -> bool:
        return bool(self._link) or not self._assignment.tools

    async def give_way(self) -> None:
        """Between turns, drop a process that is lost, or that another run has more right to."""
        if self._link and self._link.lapsed:
            await self.kill()
        if self._link and self._pool.places.owed_by(self._session.holder):
            await self.leave()

    async def take(self) -> None:
        """Return with a worker that is waiting to be told what to do."""
        await self.give_way()
        if self.taken:
            return None
        if not self._has_slot:
            await self._session.slots.acquire()
            self._has_slot = True
        for _ in range(self._pool.places.size + _TRIES):  # Every idle one may be dead.
            try:
                return await self._assign()
            except WorkerLost:  # It died while idle, through no fault of this work.
                await self.kill()
        raise Fatal("Each new worker dies before it can start work.")

    async def leave(self) -> None:
        """Free the slot, and the process for other work unless it is in the middle of something."""
        if self._link and self._at_rest:
            with anyio.move_on_after(SILENCE_SECONDS, shield=True):
                try:
                    await self.send(Dismiss())
                except WorkerLost:
                    pass
                else:
                    link, self._link = self._link, None
                    self._pool.release(self._session.holder, link)
        await self.kill()
        if self._has_slot:
            self._has_slot = False
            self._session.slots.release()

    async def kill(self) -> str:
        link, self._link = self._link, None
        if not link:
            return ""
        try:
            return await link.kill()
        finally:
            self.lapsed = link.lapsed
            self._pool.release(self._session.holder, None)

    async def wait_for_budget(self, need: Need) -> None:
        """Let another have the seat until it is this worker's turn, or stop if it never will be."""
        treasury, clock = self._session.treasury, self._session.clock
        worker, reserve = self._worker.id, self._assignment.reserve("work")
        while True:
            patience = max(_PATIENCE * self._assignment.seconds_left(), 1)
            with clock.move_on_at(clock.now() + patience):
                return await treasury.wait_for_turn(worker, need, reserve, self.leave)
            if treasury.lend_out_of_turn(worker, need, reserve):
                return None

    async def send(self, message: ToWorker) -> None:
        assert self._link
        self._at_rest = False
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
        self._at_rest = isinstance(message, Think | Begin)
        return message

    async def next_request(self, after: ToWorker | None = None) -> Think | Begin:
        with anyio.move_on_after(SILENCE_SECONDS):
            if after:
                await self.send(after)
            if isinstance(message := await self.receive(), Think | Begin):
                return message
            raise WorkerLost(f"it sent {type(message).__name__} out of turn")
        raise WorkerLost(f"it was silent for {SILENCE_SECONDS:g} s")

    async def _assign(self) -> None:
        def waiting() -> None:
            self._session.emit(events.Waiting(self._worker.id, "host"))

        try:
            workspace = self._session.settings.dir
            self._link = await self._pool.acquire(self._session.holder, workspace, waiting)
        except WorkerUnavailable as error:
            raise Fatal(str(error)) from error
        deadline = self._session.clock.unix_time_of(self._assignment.deadline)
        await self.next_request(Assign(self._session.settings.dir, deadline, self._worker.seen))
