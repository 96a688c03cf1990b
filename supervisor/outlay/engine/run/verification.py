"""Doubts a claim of finished work: first with code, then with a model that has a fresh context."""

from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop, why_it_stopped
from outlay.engine.run.checks import Checks
from outlay.engine.run.gathering import Gathering
from outlay.engine.run.submissions import submission
from outlay.engine.run.typed_answer import json_in, typed_output
from outlay.engine.worker import own_tools, prompts
from outlay.engine.worker.crew import Crew
from outlay.engine.worker.history import History
from outlay.guards.test_files import tests_among
from outlay.state.changed_files import names_in
from outlay.state.worker import WorkerState

MOST_REJECTIONS = 2
_GOAL = "Verify the claim"


class Verification:
    def __init__(
        self,
        crew: Crew,
        checks: Checks,
        output: object,
        gathering: Gathering,
        history: History,
        recorder: Recorder,
    ) -> None:
        """`output` is the type that the answer must have, if any."""
        self._crew, self._checks, self._output = crew, checks, output
        self._gathering, self._history = gathering, history
        self._state, self._emit, self._changed = recorder.state, recorder.emit, recorder.changed
        self._hiring = anyio.Lock(fast_acquire=True)

    async def review_output(self, worker: WorkerState) -> str | None:
        try:
            if self._output:
                typed_output(worker.claim or "", self._output)
        except (msgspec.DecodeError, RecursionError) as error:
            return _send_back(worker, f"it is not JSON that fits the schema ({error}).")
        return None

    def output_in(self, answer: str) -> Any:
        return msgspec.json.decode(json_in(answer, self._output)) if self._output else None

    async def review_subtask(self, worker: WorkerState) -> str | None:
        """Subtasks that end together share a verifier, which the first of them hires."""
        self._emit(events.Waiting(worker.id, "child"))
        while True:
            if not (verifier := self._verifier_of(worker)):
                await self._gather(worker)
            elif verifier.outcome:
                verdict = self._verdict(verifier, worker.id)
                return _send_back(worker, verdict.reason) if verdict.passed is False else None
            elif verifier.job.parent == worker.id:
                await self._crew.consult(
                    verifier.job, "", self._state.ledger[worker.id].free.scaled(0.5)
                )
            else:
                await self._changed.next().wait()

    async def verify_answer(self, answer: str, name: str) -> tuple[bool | None, str]:
        """Whether it passed, if anything could tell, and why not."""
        state, verdicts = self._state, await self._checks.judge(answer)
        if verdicts and not verdicts[-1].passed:
            return False, verdicts[-1].reason
        if state.wants_a_verdict:
            done_when = state.plan[0].job.done_when if len(state.plan) == 1 else None
            whole = events.Job(id="", role="worker", goal=state.task, done_when=done_when)
            claim = await self._described(whole, answer, None)
            brief = prompts.verifier_brief([claim], state, [each.by for each in verdicts])
            job = events.Job(id=name, role="verifier", goal=_GOAL)
            await self._crew.consult(job, brief, state.ledger.run.free.scaled(0.5))
            if (opinion := self._verdict(state.workers[name], None)).passed is not None:
                return opinion.passed, opinion.reason
        vouched = verdicts and not tests_among(state.files.names, state.settings.checks)
        return True if vouched else None, ""

    async def _gather(self, worker: WorkerState) -> None:
        with self._gathering.joined(worker):
            await self._gathering.until_complete(worker, lambda: self._verifier_of(worker))
            async with self._hiring:
                if self._verifier_of(worker):
                    return
                judged = [each for each in self._gathering.present if not self._verifier_of(each)]
                judges = {each.id: each.claims for each in judged}
                claims = [
                    await self._described(w.job, w.claim or "", self._family(w)) for w in judged
                ]
                job = events.Job(
                    id=worker.verifier_name,
                    role="verifier",
                    goal=_GOAL,
                    parent=worker.id,
                    judges=judges,
                )
                self._crew.hire(job, prompts.verifier_brief(claims, self._state, []))

    def _verifier_of(self, worker: WorkerState) -> WorkerState | None:
        """One that was cancelled with the subtask that hired it is no use to the others."""
        for other in self._state.workers.values():
            cancelled = other.outcome and other.outcome.stop_reason == "cancelled"
            shares = other.job.judges.get(worker.id) == worker.claims and not cancelled
            if shares or other.id == worker.verifier_name:
                return other
        return None

    async def _described(self, asked: events.Job, claim: str, by: Sequence[str] | None) -> str:
        spans = self._state.files.spans(by)
        changed = names_in(spans)
        tests = tests_among(changed, self._state.settings.checks)
        # The tests come first, in case the diff is cut.
        first = {path: spans[path] for path in tests if path in spans}
        diff = await self._history.patch(first | spans, prompts.LONGEST_DIFF)
        return prompts.claim_to_verify(asked, claim, diff, changed, tests)

    def _family(self, worker: WorkerState) -> list[str]:
        return [name for name in self._state.workers if name.partition("/")[0] == worker.id]

    def _verdict(self, verifier: WorkerState, subject: str | None) -> events.Checked:
        assert verifier.outcome
        if not (said := submission(own_tools.submit_joint_verdict, verifier)):
            return self._emit(
                events.Checked("verifier", subject, None, why_it_stopped(verifier.outcome))
            )
        named = verifier.job.judges.keys() & (said["failed"] or ())
        passed = subject not in named if named else said["passed"]
        return self._emit(events.Checked("verifier", subject, passed, said["reason"]))


def _send_back(worker: WorkerState, reason: str) -> str:
    if worker.setbacks.rejections >= MOST_REJECTIONS:
        raise Stop("unverified", f"It was rejected: {reason}")
    return prompts.rejection(reason)
