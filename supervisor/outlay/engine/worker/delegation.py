"""Children: workers hired by a worker, on a slice of its budget."""

from collections.abc import Awaitable, Callable

import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.ending import withdraw_requests
from outlay.engine.books.interruptions import summary_of
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.worker import prompts
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.tool_turn import Actor
from outlay.engine.worker.workspace_listing import listing
from outlay.money import policy
from outlay.state.worker import OpenCall, WorkerState
from outlay_protocol.envelope import Envelope, failure
from outlay_protocol.text import shorten
from outlay_workers import replies
from outlay_workers.contract import ToolResult

DEEPEST = 2
MOST_PER_WORKER = 8
MOST_PER_RUN = 40
_FEWEST_STEPS = 2


async def run_children(
    assignment: Assignment, actor: Actor, oversee: Callable[[WorkerState], Awaitable[object]]
) -> None:
    """Answer each of the worker's `delegate` calls, hiring a child where there is none yet."""
    session, parent, calls = assignment.session, assignment.worker, actor.delegations
    files = await listing(session, parent.job.tools)
    hired = {child.job.call_id: child for child in session.state.children(parent.id)}
    # The parent keeps a share too, to make use of what they find.
    share = policy.split(assignment.account.free, {"each": 1, "rest": len(calls)})["each"]

    async def see_through(call: OpenCall, child: WorkerState) -> None:
        await oversee(child)
        withdraw_requests(session.recorder, child, "The worker has stopped.")
        actor.answer(call, _report(call, child))

    session.emit(events.Waiting(parent.id, "child"))
    async with task_group() as children:
        for call in calls:
            child = hired.get(parent.key_of(call))
            if not child and (obstacle := _obstacle(assignment)):
                refusal = failure(summary_of(call), "refused", obstacle, "Do it yourself.")
                actor.answer(call, refusal)
                continue
            child = child or _hire(assignment, call, files)
            if not child.outcome:
                session.treasury.allocate({child.id: share})
            children.start_soon(see_through, call, child)


def _obstacle(assignment: Assignment) -> str | None:
    children = [w for w in assignment.session.state.workers.values() if w.job.call_id]
    if assignment.depth >= DEEPEST:
        return f"Work can be delegated only {DEEPEST} levels deep."
    if sum(child.job.parent == assignment.worker.id for child in children) >= MOST_PER_WORKER:
        return f"A worker may delegate only {MOST_PER_WORKER} times."
    if len(children) >= MOST_PER_RUN:
        return f"A run may delegate only {MOST_PER_RUN} times."
    if assignment.available().steps < _FEWEST_STEPS:
        return "Too few steps are left to share."
    return None


def _hire(assignment: Assignment, call: OpenCall, files: str | None) -> WorkerState:
    session, parent = assignment.session, assignment.worker
    number = 1 + sum(bool(child.job.call_id) for child in session.state.children(parent.id))
    job = events.Job(
        id=f"{parent.id}/{number}",
        role="worker",
        goal=msgspec.json.decode(call.arguments)["goal"],
        parent=parent.id,
        tools=parent.job.tools,
        call_id=parent.key_of(call),
    )
    session.emit(events.Hired(job))
    session.emit(events.Briefed(job.id, prompts.child_brief(job, session.state, files)))
    return session.state.workers[job.id]


def _report(call: OpenCall, child: WorkerState) -> Envelope:
    outcome, summary = child.outcome, summary_of(call)
    assert outcome
    why = f"It stopped because {EXPLANATIONS[outcome.stop_reason]}."
    if outcome.status == "failed":
        return failure(
            summary, "child_failed", shorten(outcome.answer, 2_000), f"{why} Do it yourself."
        )
    whole = outcome.status == "completed"
    hint = None if whole else f"{why} Use what it found, and do the rest yourself."
    return replies.returned(
        summary, ToolResult(outcome.answer, is_complete=whole, next_action_hint=hint)
    )
