"""The tools that are Outlay's own. They are validated like any other."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec

from outlay.spec.agents import Agent
from outlay.spec.plan import Plan, Subtask, unknown_agent
from outlay.spec.roles import REPORT_BLOCKED
from outlay.spec.settings import exposure
from outlay_protocol.errors import UsageError
from outlay_workers.contract import InvalidArguments
from outlay_workers.tools import AnyTool, tool

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Notes = Annotated[
    str | list[str] | None,
    msgspec.Meta(description="Decisions that all must share: names, wording, formats."),
]
_Failed = Annotated[list[str] | None, msgspec.Meta(description="The ids of those that fail.")]
_Expose = Annotated[list[str], msgspec.Meta(description="Each is network, env:NAME or path:PATH.")]


def plan_submission(
    tools: Collection[str], finished: Collection[str], agents: Mapping[str, Agent]
) -> AnyTool:
    @tool(effect="read", host=True)
    async def submit_plan(subtasks: list[Subtask], notes: _Notes = "") -> str:
        """Submit the plan."""
        if fault := Plan(subtasks).fault(tools, finished, agents):
            raise InvalidArguments(subtasks=fault)
        return "Received."

    if not agents:
        del submit_plan.spec.input_schema["$defs"]["Subtask"]["properties"]["agent"]
    return submit_plan


@tool(effect="read", host=True)
async def submit_verdict(passed: bool, reason: str) -> str:
    """Submit your verdict. If the claim fails, the reason must say what to fix."""
    return "Received."


@tool(name="submit_verdict", effect="read", host=True)
async def submit_joint_verdict(passed: bool, reason: str, failed: _Failed = None) -> str:
    """Submit one verdict on all the claims. If any fails, the reason must say what to fix."""
    return "Received."


@tool(name=REPORT_BLOCKED, effect="read", host=True)
async def report_blocked(reason: _Text, expose: _Expose) -> str:
    """Stop, because the sandbox withholds something that the goal or a check needs."""
    try:
        return " ".join(map(exposure, expose))
    except UsageError as error:
        raise InvalidArguments(expose=str(error)) from error


@tool(effect="read", host=True)
async def delegate(goal: _Text) -> str:
    """Give a large, separate piece of work to a new worker, out of your budget, and get its result.
    It has your tools but knows only the goal."""
    # A child can outlive this process, so the engine runs it, and this only reads the goal.
    return goal


def delegation(agents: Collection[str]) -> AnyTool:
    """As `delegate`, with the choice of an agent if there are any."""
    if not agents:
        return delegate

    def check(call: Any) -> None:
        if fault := unknown_agent(call.agent, agents):
            raise InvalidArguments(agent=fault)

    async def to_an_agent(goal: _Text, agent: str | None = None) -> str:
        return await delegate(goal)

    to_an_agent.__doc__ = delegate.spec.description
    return tool(to_an_agent, name=delegate.name, effect="read", host=True, validate=check)
