"""The end of a run: one answer is written, verified, and repaired if it must be."""

import itertools

import anyio.lowlevel

from outlay import events
from outlay.engine.books.controls import Controls
from outlay.engine.books.ending import dismiss
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop, why_it_stopped
from outlay.engine.books.treasury import Treasury
from outlay.engine.run.outcome import Ending
from outlay.engine.run.reserve import closing_cost
from outlay.engine.run.verification import Verification
from outlay.engine.worker import prompts
from outlay.engine.worker.crew import Crew
from outlay.engine.worker.toolkit import Toolkit
from outlay.money.prices import Tariffs
from outlay_protocol.result import LIMITS

MOST_REPAIRS = 2
_LONGEST_PARTIAL_RESULTS = (None, 4_000, 2_000, 1_000, 500)


class Closing:
    def __init__(
        self,
        crew: Crew,
        toolkit: Toolkit,
        verification: Verification,
        tariffs: Tariffs,
        treasury: Treasury,
        recorder: Recorder,
    ) -> None:
        self._crew, self._toolkit, self._verification = crew, toolkit, verification
        self._tariffs, self._treasury = tariffs, treasury
        self._recorder, self._state = recorder, recorder.state

    async def write_answer(self, ending: Ending) -> None:
        """Have one answer written from the subtasks'. If that fails, code assembles one."""
        state = self._state
        if len(state.plan) == 1 or not any(worker.exchanges for worker in state.plan):
            if not ending.stop:
                ending.answer = state.plan[0].claim
            return
        closed = await self._crew.consult(
            events.Job(id=self._name("closer"), role="closer", goal="Write the answer"),
            self._affordable_brief(),
            state.ledger.run.free,
            None if ending.stop else self._verification.review_output,
        )
        if closed.status == "completed":
            ending.answer = closed.answer
            return
        ending.closing_failure = why_it_stopped(closed)
        if state.settings.output_schema and not ending.stop:
            ending.stop = Stop(closed.stop_reason, closed.error)

    async def verify_and_repair(self, ending: Ending, controls: Controls) -> None:
        """An instruction that came too late for the answer is carried out as a repair."""
        state = self._state
        answer = ending.answer = ending.answer or prompts.results(state.plan)
        agent = state.plan[0].job.agent if len(state.plan) == 1 else None
        for attempt in itertools.count(1):
            name = self._name("repair", attempt)
            job = events.Job(id=name, role="repair", goal=state.task, agent=agent)
            verifier, fault = self._name("verifier", attempt), None
            if job.id not in state.workers and not state.has_unheard_instruction:
                ending.verified, reason = await self._verification.verify_answer(answer, verifier)
                await controls.collect_mail()
                await anyio.lowlevel.checkpoint_if_cancelled()
                if ending.verified is False:
                    fault = reason
                elif not state.has_unheard_instruction:
                    ending.output = self._verification.output_in(answer)
                    return
            dismiss(self._recorder, verifier)
            # Each instruction may have taken a repair of its own.
            if fault is not None and attempt > MOST_REPAIRS + len(state.instructions):
                ending.stop = _unverified(fault)
                return
            if not await self._repair(job, answer, fault, ending):
                return
            answer = ending.answer

    async def _repair(
        self, job: events.Job, answer: str, fault: str | None, ending: Ending
    ) -> bool:
        state = self._state
        for_instruction = fault is None and not state.answer_rejected
        ending.verified = None if for_instruction else False
        brief = prompts.repair_brief(job, state, answer, fault, await self._toolkit.listing())
        review = self._verification.review_output
        repaired = await self._crew.consult(job, brief, self._treasury.pool, review)
        if repaired.status == "completed":
            ending.answer, ending.verified = repaired.answer, None
        elif for_instruction or repaired.stop_reason in (*LIMITS, "error", "blocked"):
            what = "That came before the last instruction, and the work on it"
            what = what if for_instruction else "That was rejected, and its repair"
            ending.answer = f"{answer}\n\n{what} is unfinished:\n{repaired.answer}"
            ending.stop = Stop(repaired.stop_reason, repaired.error)
        else:
            ending.stop = _unverified(fault)
        return repaired.status == "completed"

    def _affordable_brief(self) -> str:
        """The notes of workers that were stopped are cut down, if the call needs that."""
        for longest in _LONGEST_PARTIAL_RESULTS:
            brief = prompts.closer_brief(self._state, longest)
            cost = closing_cost(self._state, self._tariffs, len(brief.encode()))
            if not self._state.ledger.run.unspent.lacks(cost):
                break
        return brief

    def _name(self, role: str, attempt: int = 1) -> str:
        round_ = f", round {self._state.round + 1}" if self._state.round else ""
        return f"({role}{f' {attempt}' if attempt > 1 else ''}{round_})"


def _unverified(fault: str | None) -> Stop:
    return Stop("unverified", fault and f"It was rejected: {fault}")
