"""The supervisor's loop for one run: plan, work, close, verify.

Each step first looks at what the run's events say has been done, so a resume is the same walk.
"""

import logging
from typing import TypeVar

import anyio
import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.ending import end_worker
from outlay.engine.books.stops import LIMITS, Blocked, Fatal, Stop
from outlay.engine.run import planning, reopening, verification
from outlay.engine.run.outcome import Ending, finish, why_short
from outlay.engine.run.reserve import keep_reserve
from outlay.engine.worker import prompts
from outlay.engine.worker.loop import Review, consult, oversee
from outlay.engine.worker.session import Session
from outlay.engine.worker.workspace_listing import listing
from outlay.errors import JournalError
from outlay.pool.fair_share import FairShare
from outlay.spec.plan import Plan, Subtask
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.result import Result

MOST_REPLANS = 2
MOST_REPAIRS = 2
_log = logging.getLogger("outlay")

E = TypeVar("E", bound=BaseException)


async def conduct(session: Session, queue: FairShare) -> Result:
    """Always returns a result, whatever goes wrong."""
    ending = Ending()
    try:
        with session.scope:
            async with task_group() as group:
                group.start_soon(session.recorder.keep_committing)
                # Or a model could check on an interrupted change, find nothing yet, and repeat it.
                await anyio.sleep(session.start_after)
                await queue.acquire(session.holder)
                try:
                    session.clock.set_stopped("queued", False)
                    await _perform(session, ending)
                finally:
                    queue.release(session.holder)
                group.cancel_scope.cancel()
        if session.scope.cancelled_caught or not ending.reached:
            ending.stop = session.halted
    except* Stop as stops:
        ending.stop = _first(stops)
    except* (Fatal, JournalError) as errors:
        ending.stop = Stop("error", str(_first(errors)))
    except* Exception as errors:
        _log.exception("Run %s failed", session.state.id)
        ending.stop = Stop("error", f"Outlay failed: {_first(errors)!r}")
    if ending.stop and ending.stop.reason in LIMITS and session.stands_still:
        ending.unchanged = session.stopped_before
    parked = session.parked and ending.stop is session.halted
    return await finish(session.recorder, ending, session.output, parked=parked)


async def _perform(session: Session, ending: Ending) -> None:
    state = session.state
    if not state.plans:
        await planning.make_plan(session)
    if session.settings.plan_only:
        planning.hand_out_shares(session)
        ending.answer = _as_plan_file(state)
    else:
        await _work(session)
        while _worth_replanning(session) and await planning.replan(session):
            await _work(session)
        ending.stop = why_short(state.plan, session.treasury.pool)
        if not (ending.stop and session.stands_still):
            await _close(session, ending)
        if not ending.stop:
            await _verify_and_repair(session, ending)
    ending.reached = True


async def _work(session: Session) -> None:
    """Run the unfinished subtasks. What they leave then goes to those that ran short."""
    run, spent = session.state.ledger.run, None
    while True:
        async with task_group() as subtasks:
            for worker in planning.hand_out_shares(session):
                subtasks.start_soon(_run_subtask, session, worker)
        again = reopening.with_what_is_left(session.state, session.treasury.pool)
        if not again or run.spent == spent:
            return
        spent = run.spent
        session.emit(events.Reopened([worker.id for worker in again]))


async def _run_subtask(session: Session, worker: WorkerState) -> None:
    state = session.state
    inputs = [state.workers[name] for name in worker.job.after]
    await session.recorder.changed.until(
        lambda: all(each.outcome for each in inputs) or worker.id in session.cancelled_workers
    )
    if worker.id not in session.cancelled_workers:
        for outcome in (each.outcome for each in inputs):
            if outcome and outcome.status in ("failed", "cancelled"):
                why = f"It was not started, because {outcome.worker} did not finish."
                end_worker(session.recorder, worker, Blocked(outcome.stop_reason, why))
                return session.treasury.review()
        await _brief(session, worker, inputs)
    await oversee(session, worker, _review_for(session, worker))
    return keep_reserve(session)


async def _brief(session: Session, worker: WorkerState, inputs: list[WorkerState]) -> None:
    given = prompts.fingerprint(inputs)
    # Finished work is not done again for a result that is still partial.
    whole = {each.id for each in inputs}.isdisjoint(session.state.unfinished)
    if worker.brief is None:
        files = await listing(session, worker.job.tools)
        brief = prompts.worker_brief(worker.job, session.state, files)
        session.emit(events.Briefed(worker.id, brief, given))
    elif given != worker.inputs and (whole or not worker.claim):
        session.emit(events.Briefed(worker.id, prompts.changed_inputs(inputs), given))


def _review_for(session: Session, worker: WorkerState) -> Review | None:
    plan = session.state.plan
    if len(plan) == 1:
        return verification.review_of_output(session)
    if session.settings.verify and any(worker.id in other.job.after for other in plan):
        return verification.review_of_subtask(session)
    return None


def _worth_replanning(session: Session) -> bool:
    state = session.state
    rejected = any(w.outcome and w.outcome.stop_reason == "unverified" for w in state.plan)
    return rejected and session.settings.plan is True and state.plans <= MOST_REPLANS


async def _close(session: Session, ending: Ending) -> None:
    """Have one answer written from the subtasks'. If that fails, code assembles one."""
    state = session.state
    if len(state.plan) == 1 or not any(worker.exchanges for worker in state.plan):
        if not ending.stop:
            ending.answer = state.plan[0].claim
        return
    outcome = await consult(
        session,
        events.Job(id=_name(session, "closer"), role="closer", goal="Write the answer"),
        prompts.closer_brief(state),
        state.ledger.run.free,
        None if ending.stop else verification.review_of_output(session),
    )
    if outcome.status == "completed":
        ending.answer = outcome.answer
    elif session.output and not ending.stop:
        ending.stop = Stop(outcome.stop_reason, outcome.error)


async def _verify_and_repair(session: Session, ending: Ending) -> None:
    state = session.state
    ending.answer = ending.answer or prompts.results(state.plan)
    for attempt in range(1, MOST_REPAIRS + 2):
        job = events.Job(id=_name(session, "repair", attempt), role="repair", goal=state.task)
        reason = ""
        if job.id not in state.workers:
            verifier = _name(session, "verifier", attempt)
            verdict = await verification.verify_answer(session, ending.answer, verifier)
            ending.verified, reason = verdict.passed, verdict.reason
            if verdict.passed is not False:
                return
        ending.verified = False
        if attempt > MOST_REPAIRS:
            break
        brief = prompts.repair_brief(state, ending.answer, reason, await listing(session))
        review = verification.review_of_output(session)
        repaired = await consult(session, job, brief, session.treasury.pool, review)
        if repaired.stop_reason in (*LIMITS, "error"):  # A resume can carry the repair on.
            ending.answer += (
                f"\n\nThat was rejected, and its repair is unfinished:\n{repaired.answer}"
            )
            ending.stop = Stop(repaired.stop_reason, repaired.error)
            return
        if repaired.status != "completed":
            break
        ending.answer, ending.verified = repaired.answer, None
    ending.stop = Stop("unverified", reason and f"It was rejected: {reason}")


def _name(session: Session, role: str, attempt: int = 1) -> str:
    round_ = f", round {session.state.round + 1}" if session.state.round else ""
    return f"({role}{f' {attempt}' if attempt > 1 else ''}{round_})"


def _as_plan_file(state: RunState) -> str:
    subtasks = [msgspec.convert(w.job, Subtask, from_attributes=True) for w in state.plan]
    return msgspec.json.format(msgspec.json.encode(Plan(subtasks, state.plan_notes))).decode()


def _first(errors: BaseExceptionGroup[E]) -> E:
    first = errors.exceptions[0]
    return _first(first) if isinstance(first, BaseExceptionGroup) else first
