"""Children: workers hired by a worker, on a slice of its budget."""

from collections.abc import Awaitable, Callable

import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.ending import withdraw_requests
from outlay.engine.books.interruptions import summary_of
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.books.treasury import Treasury
from outlay.engine.worker import prompts
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.tool_turn import ToolTurn
from outlay.engine.worker.toolkit import Toolkit, limited_to
from outlay.money import policy
from outlay.spec.agents import KEEPS_TO_NO_LIST
from outlay.state.worker import OpenCall, WorkerState
from outlay_protocol.envelope import Envelope, failure
from outlay_protocol.text import shorten
from outlay_workers import replies
from outlay_workers.contract import ToolResult

DEEPEST = 2
MOST_PER_WORKER = 8
MOST_PER_RUN = 40
_FEWEST_STEPS = 2


class Delegation:
    def __init__(
        self,
        assignment: Assignment,
        tool_turn: ToolTurn,
        toolkit: Toolkit,
        treasury: Treasury,
        recorder: Recorder,
        oversee: Callable[[WorkerState], Awaitable[object]],
    ) -> None:
        self._assignment, self._parent = assignment, assignment.worker
        self._tool_turn, self._toolkit, self._treasury = tool_turn, toolkit, treasury
        self._recorder, self._state, self._oversee = recorder, recorder.state, oversee

    async def run_children(self) -> None:
        """Answer each of the worker's `delegate` calls, hiring a child where there is none yet."""
        parent, calls = self._parent, self._tool_turn.delegations
        files = await self._toolkit.listing(limited_to(parent))
        hired = {child.job.call_id: child for child in self._state.children(parent.id)}
        # The parent keeps a share too, to make use of what they find.
        share = policy.split(self._assignment.account.free, {"each": 1, "rest": len(calls)})["each"]
        self._recorder.emit(events.Waiting(parent.id, "child"))
        async with task_group() as children:
            for call in calls:
                child = hired.get(parent.key_of(call))
                if not child and (obstacle := self._obstacle(call)):
                    refusal = failure(summary_of(call), "refused", obstacle, "Do it yourself.")
                    self._tool_turn.answer(call, refusal)
                    continue
                child = child or self._hire(call, files)
                if not child.outcome:
                    self._treasury.allocate({child.id: share})
                children.start_soon(self._see_through, call, child)

    async def _see_through(self, call: OpenCall, child: WorkerState) -> None:
        await self._oversee(child)
        withdraw_requests(self._recorder, child, "The worker has stopped.")
        self._tool_turn.answer(call, _report(call, child))

    def _obstacle(self, call: OpenCall) -> str | None:
        agent = self._state.settings.agents.get(self._agent_for(call) or "")
        if agent and agent.command and self._parent.job.tools is not None:
            return f"Your tools are limited, and {KEEPS_TO_NO_LIST}."
        children = [w for w in self._state.workers.values() if w.job.call_id]
        if self._assignment.depth >= DEEPEST:
            return f"Work can be delegated only {DEEPEST} levels deep."
        if sum(child.job.parent == self._parent.id for child in children) >= MOST_PER_WORKER:
            return f"A worker may delegate only {MOST_PER_WORKER} times."
        if len(children) >= MOST_PER_RUN:
            return f"A run may delegate only {MOST_PER_RUN} times."
        if self._assignment.available().steps < _FEWEST_STEPS:
            return "Too few steps are left to share."
        return None

    def _agent_for(self, call: OpenCall) -> str | None:
        named: str | None = msgspec.json.decode(call.arguments).get("agent")
        return named if named in self._state.settings.agents else self._parent.job.agent

    def _hire(self, call: OpenCall, files: str | None) -> WorkerState:
        parent = self._parent
        number = 1 + sum(bool(child.job.call_id) for child in self._state.children(parent.id))
        job = events.Job(
            id=f"{parent.id}/{number}",
            role="worker",
            goal=msgspec.json.decode(call.arguments)["goal"],
            parent=parent.id,
            tools=parent.job.tools,
            agent=self._agent_for(call),
            call_id=parent.key_of(call),
        )
        self._recorder.emit(events.Hired(job))
        child = self._state.workers[job.id]
        roster = prompts.roster(self._state, self._assignment.tariffs, child)
        brief = prompts.child_brief(job, self._state, files, roster)
        self._recorder.emit(events.Briefed(job.id, brief))
        return child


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
