"""The three tools that are Outlay's own. They are validated like any other."""

import contextlib
from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from outlay.engine.run.typed_answer import typed_output
from outlay.spec.plan import Plan, Subtask
from outlay.state.worker import WorkerState
from outlay_workers.contract import InvalidArguments
from outlay_workers.tools import AnyTool, tool

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Notes = Annotated[
    str | list[str] | None,
    msgspec.Meta(description="Decisions that all must share: names, wording, formats."),
]


def submitted(tool: AnyTool, claim: str) -> dict[str, Any]:
    """The arguments of an accepted call, as the tool read them."""
    return tool.parameters.parse(msgspec.json.decode(claim))


def submission(tool: AnyTool, worker: WorkerState) -> dict[str, Any] | None:
    """What a worker that has ended submitted. A weak model may only write its call out as text.

    That counts once it has been told to make the call and has not, since text can be a quotation.
    """
    assert worker.outcome
    if worker.outcome.status == "completed":
        return submitted(tool, worker.outcome.answer)
    with contextlib.suppress(msgspec.DecodeError, InvalidArguments):
        if worker.outcome.stop_reason == "stuck" and not worker.calls:
            call = typed_output(worker.last_said, dict[str, Any])
            arguments = call.get("arguments") or call.get("input") or call.get("parameters")
            if call.get("name") == tool.name and isinstance(arguments, dict):
                return tool.parameters.parse(arguments)
    return None


def plan_submission(tools: Collection[str], finished: Collection[str]) -> AnyTool:
    @tool(effect="read", host=True)
    async def submit_plan(subtasks: list[Subtask], notes: _Notes = "") -> str:
        """Submit the plan."""
        if fault := Plan(subtasks).fault(tools, finished):
            raise InvalidArguments(subtasks=fault)
        return "Received."

    return submit_plan


@tool(effect="read", host=True)
async def submit_verdict(passed: bool, reason: str) -> str:
    """Submit your verdict. If the claim fails, the reason must say what to fix."""
    return "Received."


@tool(effect="read", host=True)
async def delegate(goal: _Text) -> str:
    """Give a large, separate piece of work to a new worker, out of your budget, and get its result.
    It has your tools but knows only the goal."""
    # A child can outlive this process, so the engine runs it, and this only reads the goal.
    return goal
