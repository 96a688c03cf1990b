"""Gets a plan: from the settings, from a planner, or failing both as one subtask."""

import msgspec

from outlay import events
from outlay.engine.books.stops import LIMITS, Fatal, Stop, why_it_stopped
from outlay.engine.run.reserve import keep_reserve, reserve_for
from outlay.engine.worker import own_tools, prompts
from outlay.engine.worker.loop import consult
from outlay.engine.worker.session import Session
from outlay.engine.worker.workspace_listing import listing
from outlay.money import policy
from outlay.spec.plan import Plan, Subtask, notes_as_text
from outlay.state.worker import WorkerState

WHOLE_TASK = "main"
_SUBMIT_PLAN = own_tools.plan_submission((), ())


async def make_plan(session: Session) -> None:
    given, planner = session.settings.plan, _Planner(session)
    plan = await planner.plan() if given is True else None
    if not plan:
        plan = given if isinstance(given, Plan) else Plan([Subtask(WHOLE_TASK, session.state.task)])
        plan = await _accepted_as_it_is(session, plan)
    session.emit(events.Planned(_jobs(plan), notes=plan.notes, dropped=planner.failure))


async def replan(session: Session) -> bool:
    """Plan again for the subtasks that failed. Returns whether there is a new plan."""
    failed = [w.id for w in session.state.plan if w.outcome and w.outcome.status == "failed"]
    if plan := await _Planner(session).plan():
        session.emit(events.Planned(_jobs(plan.renamed(session.state.workers)), failed, plan.notes))
    return bool(plan)


def hand_out_shares(session: Session) -> list[WorkerState]:
    """Set the reserve, and split the rest among the unfinished subtasks, which it returns."""
    unfinished = [worker for worker in session.state.plan if not worker.outcome]
    keep_reserve(session)
    weights = {worker.id: worker.job.weight for worker in unfinished}
    session.treasury.allocate(policy.split(session.treasury.pool, weights))
    return unfinished


class _Planner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._accepted: Plan | None = None
        self.failure: str | None = None

    async def plan(self) -> Plan | None:
        session, state = self._session, self._session.state
        name = "(planner)" if not state.plans else f"(planner {state.plans + 1})"
        outcome = await consult(
            session,
            events.Job(id=name, role="planner", goal="Plan the task"),
            prompts.planner_brief(state, session.tools, await listing(session)),
            state.ledger.run.free.scaled(policy.PLANNER_SHARE),
            self._review,
        )
        if outcome.stop_reason == "error" and not state.ledger.run.spent.steps:
            raise Fatal(outcome.error)  # Nothing got through, and no worker would do better.
        if outcome.stop_reason == "deadline" and outcome.error:  # An outage took all the time.
            raise Stop("deadline", outcome.error)
        if outcome.status == "completed":
            return self._accepted or _read(outcome.answer)
        written = own_tools.submission(_SUBMIT_PLAN, state.workers[name])
        if written and not (plan := _plan(**written)).fault(session.tool_names):
            return await _accepted_as_it_is(session, plan)
        over = outcome.stop_reason in LIMITS and not outcome.error
        self.failure = "Its share of the budget was too small." if over else why_it_stopped(outcome)
        return None

    async def _review(self, planner: WorkerState) -> str | None:
        assert planner.claim
        plan = _read(planner.claim)
        if self._session.settings.review_plan:
            if isinstance(verdict := await _show(self._session, plan), str):
                return prompts.plan_comment(verdict)
            plan = verdict
        self._accepted = plan
        return None


async def _accepted_as_it_is(session: Session, plan: Plan) -> Plan:
    verdict = await _show(session, plan) if session.settings.review_plan else plan
    if isinstance(verdict, str):
        raise Stop("cancelled", "The plan was sent back, and there is no planner to revise it.")
    return verdict


async def _show(session: Session, plan: Plan) -> Plan | str:
    reviewer = session.services.plan_reviewer
    assert reviewer
    reserve = reserve_for(session, [None] * len(plan.subtasks))
    pool = session.state.ledger.run.unspent.beyond(reserve)
    with session.clock.stopped("plan review"):
        verdict = await reviewer(plan, policy.split(pool, {s.id: s.weight for s in plan.subtasks}))
    if not isinstance(verdict, Plan | str):
        raise Fatal(f"A plan reviewer returns a plan or a comment, not {verdict!r}.")
    if isinstance(verdict, Plan) and (
        fault := verdict.fault(session.tool_names, session.state.subtasks)
    ):
        raise Fatal(f"The edited plan can't be run: {fault}.")
    return verdict


def _read(arguments: str) -> Plan:
    return _plan(**own_tools.submitted(_SUBMIT_PLAN, arguments))


def _plan(subtasks: list[Subtask], notes: str | list[str] | None) -> Plan:
    return Plan(subtasks, notes_as_text(notes))


def _jobs(plan: Plan) -> list[events.Job]:
    return [events.Job(role="worker", **msgspec.structs.asdict(part)) for part in plan.subtasks]
