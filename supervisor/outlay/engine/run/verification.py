"""Doubts a claim of finished work: first with code, then with a model that has a fresh context."""

import functools
from pathlib import Path

import msgspec

from outlay import events
from outlay.engine.books.stops import Fatal, Stop, why_it_stopped
from outlay.engine.run.typed_answer import typed_output
from outlay.engine.worker import own_tools, prompts
from outlay.engine.worker.loop import Review, consult
from outlay.engine.worker.session import Session
from outlay.spec.settings import Check, name_of
from outlay.state.worker import WorkerState
from outlay_protocol.budget import Amount
from outlay_protocol.text import shorten, well_formed
from outlay_workers.contract import ToolError
from outlay_workers.sandbox import run_command
from outlay_workers.toolbox import call_without_blocking

MOST_REJECTIONS = 2
CHECK_SECONDS = 600.0
_LONGEST_REASON = 6_000


def review_of_output(session: Session) -> Review:
    async def review(worker: WorkerState) -> str | None:
        try:
            if session.output:
                typed_output(worker.claim or "", session.output)
        except (msgspec.DecodeError, RecursionError) as error:
            return _send_back(worker, f"it is not JSON that fits the schema ({error}).")
        return None

    return review


def review_of_subtask(session: Session) -> Review:
    async def review(worker: WorkerState) -> str | None:
        name, free = worker.verifier_name, session.state.ledger[worker.id].free
        session.emit(events.Waiting(worker.id, "child"))
        verdict = await _verdict(session, name, worker.job, worker.claim or "", free, [])
        return _send_back(worker, verdict.reason) if verdict.passed is False else None

    return review


async def verify_answer(session: Session, answer: str, name: str) -> events.Checked:
    """The first check to fail, or else the last to pass. `passed` is None if none could run."""
    verdict, passed = events.Checked("nobody", None, None, ""), []
    checks: list[str | Check] = [*session.settings.checks, *session.checks]
    for check in checks:
        by = check if isinstance(check, str) else name_of(check)
        with session.clock.move_on_at(session.deadline) as time_left:
            if isinstance(check, str):
                fault = await _run_command(session, check)
            else:
                fault = await _run_function(session, check, answer)
        if time_left.cancelled_caught:
            raise Stop("deadline", f"The check `{by}` did not finish.")
        reason = session.redact(well_formed(shorten(fault or "", _LONGEST_REASON)))
        session.emit(verdict := events.Checked(by, None, fault is None, reason))
        if not verdict.passed:
            return verdict
        passed.append(by)
    if not session.settings.verify:
        return verdict
    plan = session.state.plan
    done_when = plan[0].job.done_when if len(plan) == 1 else None
    whole = events.Job(id="", role="worker", goal=session.state.task, done_when=done_when)
    opinion = await _verdict(session, name, whole, answer, session.state.ledger.run.free, passed)
    return verdict if opinion.passed is None else opinion


def _send_back(worker: WorkerState, reason: str) -> str:
    if worker.rejections >= MOST_REJECTIONS:
        raise Stop("unverified", f"It was rejected: {reason}")
    return prompts.rejection(reason)


async def _verdict(
    session: Session, name: str, asked: events.Job, claim: str, free: Amount, passed: list[str]
) -> events.Checked:
    subject = asked.id or None
    job = events.Job(id=name, role="verifier", goal="Verify the claim", parent=subject)
    brief = prompts.verifier_brief(asked, claim, session.state, passed)
    outcome = await consult(session, job, brief, free.scaled(0.5))
    if said := own_tools.submission(own_tools.submit_verdict, session.state.workers[name]):
        verdict = events.Checked("verifier", subject, said["passed"], said["reason"])
    else:
        verdict = events.Checked("verifier", subject, None, why_it_stopped(outcome))
    session.emit(verdict)
    return verdict


async def _run_command(session: Session, command: str) -> str | None:
    try:
        ran = await run_command(command, Path(session.settings.dir), timeout=CHECK_SECONDS)
    except ToolError as error:
        raise Fatal(f"The check `{command}` can't be run: {error}") from error
    if ran.exit_code == 0 and not ran.timed_out:
        return None
    ended = f"ran past {CHECK_SECONDS:g} s" if ran.timed_out else f"exited with {ran.exit_code}"
    return f"the check `{command}` {ended}:\n{ran.output[-_LONGEST_REASON + 500 :]}"


async def _run_function(session: Session, check: Check, answer: str) -> str | None:
    value = typed_output(answer, session.output) if session.output else answer
    try:
        said = await call_without_blocking(functools.partial(check, value))
    except Exception as error:
        said = f"{type(error).__name__}: {error}"
    if said and not isinstance(said, str):
        return None
    return f"the check {name_of(check)} failed" + (f": {said}" if said else ".")
