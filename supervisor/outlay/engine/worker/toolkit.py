"""The tools that a run has, and which of them each worker is given."""

from collections.abc import Collection, Mapping

from outlay.engine.worker import own_tools
from outlay.engine.worker.workspace_listing import listing
from outlay.guards.permissions import Permissions
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.messages import ToolSpec
from outlay_workers.tools import AnyTool


class Toolkit:
    def __init__(self, state: RunState, hosted: Mapping[str, AnyTool]) -> None:
        """`hosted` are the user's tools that run in this process."""
        self._state, self._hosted = state, hosted
        self.permissions = Permissions(state.settings)
        self.offered = self.permissions.offered(state.tools)
        delegate = own_tools.delegate
        may_delegate = state.settings.delegate and self.permissions.offered([delegate.spec])
        self._delegation = [delegate] if may_delegate else []
        self.names = [tool.name for tool in self.offered] + [t.name for t in self._delegation]

    def given_to(self, worker: WorkerState) -> tuple[dict[str, ToolSpec], dict[str, AnyTool]]:
        """By name: all that it may call, and the tools that run in this process."""
        reach, only, own = worker.agent.tools, worker.job.tools, self._own_tools(worker)
        given = [
            tool
            for tool in sorted(self.offered, key=lambda tool: tool.name)
            if (only is None or tool.name in only)
            and (reach == "all" or (reach == "reads" and tool.effect == "read"))
        ]
        specs = {spec.name: spec for spec in [*given, *(tool.spec for tool in own)]}
        return specs, {**self._hosted, **{tool.name: tool for tool in own}}

    async def listing(self, only: Collection[str] | None = None) -> str | None:
        """The top of the workspace, as a worker with `only` these tools could see it."""
        tools = [tool for tool in self.offered if only is None or tool.name in only]
        return await listing(self._state.settings.dir, tools, self.permissions)

    def _own_tools(self, worker: WorkerState) -> list[AnyTool]:
        own = self._delegation if worker.agent.tools == "all" else []
        match worker.agent.ends_by:
            case "submit_plan":
                ended = (w.outcome for w in self._state.plan if w.outcome)
                usable = [each.worker for each in ended if each.status != "failed"]
                return [*own, own_tools.plan_submission(self.names, usable)]
            case "submit_verdict":
                return [*own, own_tools.submit_verdict]
        return own
