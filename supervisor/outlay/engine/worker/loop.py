"""The supervisor's loop for one worker: think, act, and judge its claim, until it ends."""

from collections.abc import Awaitable, Callable

import anyio

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.ending import end_worker, tie_up
from outlay.engine.books.stops import LIMITS, Stop
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Payer
from outlay.engine.worker.cache_renewal import keep_warm
from outlay.engine.worker.delegation import run_children
from outlay.engine.worker.model_turn import Thinker
from outlay.engine.worker.process_slot import Seat
from outlay.engine.worker.retries import Caller
from outlay.engine.worker.session import Session
from outlay.engine.worker.summaries import Shrinker
from outlay.engine.worker.tool_turn import Actor
from outlay.state.worker import WorkerState
from outlay_protocol.budget import Amount

MOST_BAD_SUBMISSIONS = 3

Review = Callable[[WorkerState], Awaitable[str | None]]
"""Judges a worker's claim. Returns what to tell the worker if it is not accepted."""


async def oversee(
    session: Session, worker: WorkerState, review: Review | None = None
) -> events.WorkerEnded:
    """Take a worker from wherever its events leave it to its end."""
    if not worker.outcome:
        stop: Stop | None = Stop("cancelled")
        with anyio.CancelScope() as session.worker_scopes[worker.id]:
            if worker.id not in session.cancelled_workers:
                stop = await _Overseer(session, worker, review).run()
        del session.worker_scopes[worker.id]
        end_worker(session.recorder, worker, stop)
        session.treasury.review()
    assert worker.outcome
    return worker.outcome


async def consult(
    session: Session, job: events.Job, brief: str, share: Amount, review: Review | None = None
) -> events.WorkerEnded:
    """Hire a worker for one job and oversee it, unless an earlier session already has."""
    if job.id not in session.state.workers:
        session.emit(events.Hired(job))
        session.emit(events.Briefed(job.id, brief))
    worker = session.state.workers[job.id]
    if not worker.outcome:
        session.treasury.allocate({job.id: share})
    return await oversee(session, worker, review)


class _Overseer:
    def __init__(self, session: Session, worker: WorkerState, review: Review | None) -> None:
        self._session, self._worker, self._review = session, worker, review
        self._assignment = assignment = Assignment(session, worker)
        self._seat, self._payer = Seat(assignment), Payer(assignment)
        caller = Caller(assignment, self._seat, self._payer)
        self._shrinker = Shrinker(assignment, caller, self._payer)
        self._thinker = Thinker(assignment, caller, self._payer, self._shrinker)
        self._actor = Actor(assignment, self._seat)

    async def run(self) -> Stop | None:
        async with task_group() as warming:
            warming.start_soon(keep_warm, self._assignment, self._payer)
            stop = await self._work_until_stopped()
            # A renewal that was cut short would be charged its worst case.
            with self._session.clock.move_on_at(self._assignment.wrap_up_by):
                await self._payer.ended.until(lambda: not self._payer.busy)
            warming.cancel_scope.cancel()
        if stop:
            await self._wrap_up(stop)
        return stop

    async def _work_until_stopped(self) -> Stop | None:
        assignment = self._assignment
        try:
            while True:
                with self._session.clock.move_on_at(assignment.deadline):
                    await self._work()
                    return None
                if assignment.deadline == assignment.latest or not self._worker.outage:
                    return Stop("deadline")
                assignment.set_times()
        except Stop as stop:
            return stop
        finally:
            await self._seat.leave()

    async def _work(self) -> None:
        worker, actor = self._worker, self._actor
        while True:
            if actor.delegations:
                await self._seat.leave()
                await run_children(self._assignment, actor, lambda c: oversee(self._session, c))
            elif worker.unanswered:
                await actor.act()
            elif worker.claim and not worker.notes:
                if await self._accepted():
                    return
            else:
                await self._think()

    async def _think(self) -> None:
        self._actor.raise_if_stuck()
        if self._worker.bad_submissions >= MOST_BAD_SUBMISSIONS:
            raise Stop("stuck", f"It made no valid call of {self._assignment.submit_tool}.")
        verifier = self._session.state.workers.get(self._worker.verifier_name)
        if verifier and not verifier.outcome:  # An earlier session left it, and its claim is moot.
            end_worker(self._session.recorder, verifier, Stop("cancelled"))
        conversation = self._worker.conversation
        await self._thinker.think()
        if self._worker.conversation is not conversation:
            self._actor.repeats.forget()  # It can no longer see the results that it was given.

    async def _accepted(self) -> bool:
        await self._seat.leave()
        if self._review and (objection := await self._review(self._worker)):
            self._session.emit(events.Noted(self._worker.id, objection, "rejected"))
            self._actor.repeats.forget()
        return not self._worker.notes

    async def _wrap_up(self, stop: Stop) -> None:
        worker = self._worker
        tie_up(self._session.recorder, worker)
        has_more_to_say = worker.exchanges and not (worker.last_words or worker.claim)
        works = worker.job.role in ("worker", "repair") and not self._session.stands_still
        if works and has_more_to_say and stop.reason in (*LIMITS, "stuck"):
            with self._session.clock.move_on_at(self._assignment.wrap_up_by):
                await self._shrinker.wrap_up(stop)
