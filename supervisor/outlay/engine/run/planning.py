"""Gets a plan: from the settings, from a planner, or failing both as one subtask."""

import msgspec

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop, why_it_stopped
from outlay.engine.run.reserve import reserve_for
from outlay.engine.run.submissions import submission, submitted
from outlay.engine.worker import own_tools, prompts
from outlay.engine.worker.crew import Crew
from outlay.engine.worker.toolkit import Toolkit
from outlay.money import policy
from outlay.money.prices import Tariffs
from outlay.spec.approvals import PlanReviewer
from outlay.spec.plan import Plan, Subtask, notes_as_text
from outlay.state.worker import WorkerState
from outlay_protocol.result import LIMITS

WHOLE_TASK = "main"
MOST_REPLANS = 2
_SUBMIT_PLAN = own_tools.plan_submission((), (), {})


class Planning:
    def __init__(
        self,
        crew: Crew,
        toolkit: Toolkit,
        reviewer: PlanReviewer | None,
        tariffs: Tariffs,
        recorder: Recorder,
    ) -> None:
        self._crew, self._toolkit, self._reviewer, self._tariffs = crew, toolkit, reviewer, tariffs
        self._state, self._emit, self._clock = recorder.state, recorder.emit, recorder.clock

    async def make_plan(self) -> None:
        given, dropped = self._state.settings.plan, None
        plan = await self._ask_planner() if given is True else given
        if isinstance(plan, str):
            dropped = plan
        if not isinstance(plan, Plan):
            plan = await self._accepted_as_it_is(Plan([self._whole_task()]))
        elif plan is given:
            plan = await self._accepted_as_it_is(plan)
        self._emit(events.Planned(_jobs(plan), notes=plan.notes, dropped=dropped))

    async def replan(self) -> bool:
        """Plan again if a subtask was rejected. Returns whether there is a new plan."""
        state, ended = self._state, [w.outcome for w in self._state.plan if w.outcome]
        rejected = any(each.stop_reason == "unverified" for each in ended)
        if not (rejected and state.settings.plan is True and state.plans <= MOST_REPLANS):
            return False
        failed = [each.worker for each in ended if each.status == "failed"]
        if isinstance(plan := await self._ask_planner(), Plan):
            self._emit(events.Planned(_jobs(plan.renamed(state.workers)), failed, plan.notes))
        return isinstance(plan, Plan)

    def as_file(self) -> str:
        subtasks = [msgspec.convert(w.job, Subtask, from_attributes=True) for w in self._state.plan]
        plan = msgspec.json.encode(Plan(subtasks, self._state.plan_notes))
        return msgspec.json.format(plan).decode()

    def _whole_task(self) -> Subtask:
        state = self._state
        agent = state.earlier and state.earlier.agent
        return Subtask(
            WHOLE_TASK, state.task, agent=agent if agent in state.settings.agents else None
        )

    async def _ask_planner(self) -> Plan | str:
        """The plan, or why there is none."""
        state, reviewed = self._state, list[Plan]()

        async def review(planner: WorkerState) -> str | None:
            if isinstance(verdict := await self._shown(_read(planner.claim or "")), str):
                return prompts.plan_comment(verdict)
            reviewed.append(verdict)
            return None

        name = "(planner)" if not state.plans else f"(planner {state.plans + 1})"
        files, roster = await self._toolkit.listing(), prompts.roster(state, self._tariffs)
        outcome = await self._crew.consult(
            events.Job(id=name, role="planner", goal="Plan the task"),
            prompts.planner_brief(state, self._toolkit.offered, files, roster),
            state.ledger.run.free.scaled(policy.PLANNER_SHARE),
            review,
        )
        if outcome.stop_reason == "error" and not state.ledger.run.spent.steps:
            raise Fatal(outcome.error)  # Nothing got through, and no worker would do better.
        if outcome.stop_reason == "deadline" and outcome.error:  # An outage took all the time.
            raise Stop("deadline", outcome.error)
        if outcome.status == "completed":
            return reviewed[-1] if reviewed else _read(outcome.answer)
        written = submission(_SUBMIT_PLAN, state.workers[name])
        if written and not self._fault(plan := _plan(**written)):
            return await self._accepted_as_it_is(plan)
        over = outcome.stop_reason in LIMITS and not outcome.error
        return "Its share of the budget was too small." if over else why_it_stopped(outcome)

    async def _accepted_as_it_is(self, plan: Plan) -> Plan:
        if isinstance(verdict := await self._shown(plan), str):
            raise Stop("cancelled", "The plan was sent back, and there is no planner to revise it.")
        return verdict

    async def _shown(self, plan: Plan) -> Plan | str:
        """The plan to run, or a person's comment on it."""
        state = self._state
        if not (state.settings.review_plan and self._reviewer):
            return plan
        reserve = reserve_for(state, self._tariffs, [None] * len(plan.subtasks))
        weights = {subtask.id: subtask.weight for subtask in plan.subtasks}
        shares = policy.split(state.ledger.run.unspent.beyond(reserve.whole), weights)
        with self._clock.stopped("plan review"):
            verdict = await self._reviewer(plan, shares)
        if isinstance(verdict, str):
            return verdict
        if not isinstance(verdict, Plan):
            raise Fatal(f"A plan reviewer returns a plan or a comment, not {verdict!r}.")
        if fault := self._fault(verdict):
            raise Fatal(f"The edited plan can't be run: {fault}.")
        return verdict

    def _fault(self, plan: Plan) -> str | None:
        return plan.fault(self._toolkit.names, self._state.subtasks, self._state.settings.agents)


def _read(arguments: str) -> Plan:
    return _plan(**submitted(_SUBMIT_PLAN, arguments))


def _plan(subtasks: list[Subtask], notes: str | list[str] | None) -> Plan:
    return Plan(subtasks, notes_as_text(notes))


def _jobs(plan: Plan) -> list[events.Job]:
    return [events.Job(role="worker", **msgspec.structs.asdict(part)) for part in plan.subtasks]
