"""The tools that a run has, and which of them each worker is given."""

from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from outlay.engine.worker import own_tools
from outlay.engine.worker.workspace_listing import listing
from outlay.events import encode
from outlay.guards.permissions import SHELL
from outlay.snapshots.reach import permissions_of
from outlay.spec.agents import Agent
from outlay.spec.settings import DEFAULT_TENANT, Settings
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.messages import Access, Caller, ToolSpec
from outlay_workers.contract import ToolContext
from outlay_workers.files.credentials import is_tenants
from outlay_workers.tools import AnyTool


class Toolkit:
    def __init__(self, state: RunState, hosted: Mapping[str, AnyTool]) -> None:
        """`hosted` are the user's tools that run in this process."""
        self._state, self._hosted = state, hosted
        self.permissions = permissions = permissions_of(state.settings)
        self.offered = permissions.offered(state.tools)
        self.has_built_ins = any(map(is_built_in, state.tools))
        self.has_shell = any(is_built_in(tool) and tool.name == SHELL for tool in self.offered)
        self.for_tenant = self.has_shell and _is_a_tenants(state.settings, state.tenant)
        if self.for_tenant:
            self.offered = list(map(_always_sandboxed, self.offered))
        unseen = {name: permissions.denied_paths(name) for name in ("list_files", "search_files")}
        self.access = Access(expose=state.settings.expose, unseen=unseen)
        self.caller = Caller(state.id, state.tenant, encode(state.settings.context).decode())
        delegate = own_tools.delegation(state.settings.agents)
        may_delegate = state.settings.delegate and self.permissions.offered([delegate.spec])
        self._delegation = [delegate] if may_delegate else []
        self.names = [tool.name for tool in self.offered] + [t.name for t in self._delegation]

    @property
    def works_on_files(self) -> bool:
        """If not, its workspace is only where the application happens to be."""
        settings = self._state.settings
        return (
            self.has_built_ins
            or settings.dir_stated
            or bool(settings.checks)
            or settings.has_commands
        )

    def given_to(self, worker: WorkerState) -> tuple[dict[str, ToolSpec], dict[str, AnyTool]]:
        """By name: all that it may call, and the tools that run in this process."""
        reach, only, own = worker.agent.reach, limited_to(worker), self._own_tools(worker)
        given = [
            tool
            for tool in sorted(self.offered, key=lambda tool: tool.name)
            if (only is None or tool.name in only)
            and (reach == "all" or (reach == "reads" and tool.effect == "read"))
        ]
        specs = {spec.name: spec for spec in [*given, *(tool.spec for tool in own)]}
        return specs, {**self._hosted, **{tool.name: tool for tool in own}}

    def context_for(self, worker: WorkerState) -> ToolContext:
        workspace, seen = Path(self._state.settings.dir), dict(worker.seen)
        return ToolContext(workspace, seen=seen, access=self.access, caller=self.caller)

    async def listing(self, only: Collection[str] | None = None) -> str | None:
        """The top of the workspace, as a worker with `only` these tools could see it."""
        tools = [tool for tool in self.offered if only is None or tool.name in only]
        return await listing(self._state.settings.dir, tools, self.permissions)

    def _own_tools(self, worker: WorkerState) -> list[AnyTool]:
        own: list[AnyTool] = []
        if worker.agent.reach == "all":
            own += self._delegation if worker.agent.may_delegate else []
            own += [own_tools.report_blocked] if self._state.sandboxed else []
        match worker.agent.ends_by:
            case "submit_plan":
                ended = (w.outcome for w in self._state.plan if w.outcome)
                usable = [each.worker for each in ended if each.status != "failed"]
                return [
                    *own,
                    own_tools.plan_submission(self.names, usable, self._state.settings.agents),
                ]
            case "submit_verdict":
                jointly = len(worker.job.judges) > 1
                return [
                    *own,
                    own_tools.submit_joint_verdict if jointly else own_tools.submit_verdict,
                ]
        return own


def why_withheld(agent: Agent, settings: Settings, tenant: str) -> str | None:
    """A command is neither sandboxed nor asked about, so not every run may have one."""
    if agent.command and settings.autonomy in ("read", "ask"):
        return f"a command can't keep to the autonomy {settings.autonomy!r}"
    if (
        agent.command
        and _is_a_tenants(settings, tenant)
        and {tenant, "*"}.isdisjoint(agent.tenants)
    ):
        return f"its `tenants` don't include {tenant}"
    return None


def _is_a_tenants(settings: Settings, tenant: str) -> bool:
    return tenant != DEFAULT_TENANT or is_tenants(Path(settings.dir))


def limited_to(worker: WorkerState) -> list[str] | None:
    """The tools that both its job and its agent allow, if either has a list."""
    of_job, of_agent = worker.job.tools, worker.agent.tools
    if of_agent is None:
        return of_job
    return [name for name in of_agent if of_job is None or name in of_job]


def is_built_in(tool: ToolSpec) -> bool:
    return bool(tool.source and tool.source.module.startswith("outlay_workers.builtins"))


def _always_sandboxed(tool: ToolSpec) -> ToolSpec:
    if not is_built_in(tool):
        return tool
    rest = {
        name: each
        for name, each in tool.input_schema["properties"].items()
        if name != "unsandboxed"
    }
    return msgspec.structs.replace(tool, input_schema=tool.input_schema | {"properties": rest})
