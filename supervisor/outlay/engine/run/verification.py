"""Doubts a claim of finished work: first with code, then with a model that has a fresh context."""

import functools
from pathlib import Path
from typing import Any

import msgspec

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop, why_it_stopped
from outlay.engine.run.submissions import submission
from outlay.engine.run.typed_answer import typed_output
from outlay.engine.worker import own_tools, prompts
from outlay.engine.worker.crew import Crew
from outlay.spec.settings import Check, Code, name_of
from outlay.state.worker import WorkerState
from outlay_protocol.budget import Amount
from outlay_protocol.text import shorten, well_formed
from outlay_workers.contract import ToolError
from outlay_workers.sandbox import run_command
from outlay_workers.toolbox import call_without_blocking

MOST_REJECTIONS = 2
CHECK_SECONDS = 600.0
_LONGEST_REASON = 6_000


class Verification:
    def __init__(self, crew: Crew, code: Code, recorder: Recorder) -> None:
        self._crew, self._code = crew, code
        self._as_given = {recorder.redactor.text(command): command for command in code.commands}
        self._state, self._emit, self._clock = recorder.state, recorder.emit, recorder.clock

    async def review_output(self, worker: WorkerState) -> str | None:
        try:
            if self._code.output:
                typed_output(worker.claim or "", self._code.output)
        except (msgspec.DecodeError, RecursionError) as error:
            return _send_back(worker, f"it is not JSON that fits the schema ({error}).")
        return None

    async def review_subtask(self, worker: WorkerState) -> str | None:
        name, free = worker.verifier_name, self._state.ledger[worker.id].free
        self._emit(events.Waiting(worker.id, "child"))
        verdict = await self._verdict(name, worker.job, worker.claim or "", free, [])
        return _send_back(worker, verdict.reason) if verdict.passed is False else None

    async def verify_answer(self, answer: str, name: str) -> events.Checked:
        """The first check to fail, or else the last to pass. `passed` is None if none could run."""
        verdict, passed = events.Checked("nobody", None, None, ""), []
        checks: list[str | Check] = [*self._state.settings.checks, *self._code.checks]
        for check in checks:
            by = check if isinstance(check, str) else name_of(check)
            with self._clock.move_on_at(self._state.limits.seconds) as time_left:
                if isinstance(check, str):
                    command = self._as_given.get(check, check)
                    fault = await _run_command(command, Path(self._state.settings.dir))
                else:
                    fault = await _run_function(check, answer, self._code.output)
            if time_left.cancelled_caught:
                raise Stop("deadline", f"The check `{by}` did not finish.")
            reason = well_formed(shorten(fault or "", _LONGEST_REASON))
            verdict = self._emit(events.Checked(by, None, fault is None, reason))
            if not verdict.passed:
                return verdict
            passed.append(by)
        if not self._state.settings.verify:
            return verdict
        plan = self._state.plan
        done_when = plan[0].job.done_when if len(plan) == 1 else None
        whole = events.Job(id="", role="worker", goal=self._state.task, done_when=done_when)
        opinion = await self._verdict(name, whole, answer, self._state.ledger.run.free, passed)
        return verdict if opinion.passed is None else opinion

    async def _verdict(
        self, name: str, asked: events.Job, claim: str, free: Amount, passed: list[str]
    ) -> events.Checked:
        subject = asked.id or None
        job = events.Job(id=name, role="verifier", goal="Verify the claim", parent=subject)
        brief = prompts.verifier_brief(asked, claim, self._state, passed)
        outcome = await self._crew.consult(job, brief, free.scaled(0.5))
        if said := submission(own_tools.submit_verdict, self._state.workers[name]):
            verdict = events.Checked("verifier", subject, said["passed"], said["reason"])
        else:
            verdict = events.Checked("verifier", subject, None, why_it_stopped(outcome))
        return self._emit(verdict)


def _send_back(worker: WorkerState, reason: str) -> str:
    if worker.setbacks.rejections >= MOST_REJECTIONS:
        raise Stop("unverified", f"It was rejected: {reason}")
    return prompts.rejection(reason)


async def _run_command(command: str, workspace: Path) -> str | None:
    try:
        ran = await run_command(command, workspace, timeout=CHECK_SECONDS)
    except ToolError as error:
        raise Fatal(f"The check `{command}` can't be run: {error}") from error
    if ran.exit_code == 0 and not ran.timed_out:
        return None
    ended = f"ran past {CHECK_SECONDS:g} s" if ran.timed_out else f"exited with {ran.exit_code}"
    return f"the check `{command}` {ended}:\n{ran.output[-_LONGEST_REASON + 500 :]}"


async def _run_function(check: Check, answer: str, output: Any) -> str | None:
    value = typed_output(answer, output) if output else answer
    try:
        said = await call_without_blocking(functools.partial(check, value))
    except Exception as error:
        said = f"{type(error).__name__}: {error}"
    if said and not isinstance(said, str):
        return None
    return f"the check {name_of(check)} failed" + (f": {said}" if said else ".")
