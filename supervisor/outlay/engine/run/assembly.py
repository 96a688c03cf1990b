"""Puts a run together from its parts, giving each only what it uses."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from outlay.engine.books.controls import Controls
from outlay.engine.books.meter import Meter, SharedCaps
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside.conversations import Conversations
from outlay.engine.outside.program import Guest
from outlay.engine.outside.tabs import Proxy, Tabs
from outlay.engine.run.checks import Checks
from outlay.engine.run.closing import Closing
from outlay.engine.run.conductor import Conductor, Course
from outlay.engine.run.gathering import Gathering
from outlay.engine.run.hosting import host
from outlay.engine.run.planning import Planning
from outlay.engine.run.subtasks import Subtasks
from outlay.engine.run.survey import Survey
from outlay.engine.run.verification import Verification
from outlay.engine.worker.approval import Approvals
from outlay.engine.worker.crew import Crew
from outlay.engine.worker.history import History
from outlay.engine.worker.toolkit import Toolkit
from outlay.pool.pool import ProcessSource
from outlay.snapshots.archive import Snapshots
from outlay.spec.approvals import Approver, PlanReviewer
from outlay.spec.settings import Code
from outlay.store.mail import Mail
from outlay_protocol.messages import ToolSpec
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway


@dataclass(frozen=True, kw_only=True)
class Services:
    """What a supervisor lends to each of its runs."""

    gateway: "Gateway"
    processes: ProcessSource
    without_hosts: ProcessSource | None
    """If `processes` are on hosts, what serves a worker that has no tool to run there."""
    host_tools: Mapping[str, AnyTool]
    context_types: Mapping[str, Any]
    """By tool, for those that ask for a type."""
    proxy: Proxy
    conversations: Conversations
    mail: Mail
    snapshots: Snapshots
    approver: Approver | None
    plan_reviewer: PlanReviewer | None
    shared_caps: SharedCaps | None

    def processes_for(self, tools: Iterable[ToolSpec]) -> ProcessSource:
        if self.without_hosts and all(tool.host for tool in tools):
            return self.without_hosts
        return self.processes


def conductor_for(
    recorder: Recorder, services: Services, code: Code, guest: Guest | None = None
) -> Conductor:
    """With a `guest`, the run is an account for that."""
    state, gateway = recorder.state, services.gateway
    tariffs = gateway.tariffs(state.settings.price_of)

    controls = Controls(recorder, attended=bool(services.approver))
    meter = Meter(recorder, services.shared_caps)
    treasury = Treasury(recorder, meter, controls.set_stalled)

    toolkit = Toolkit(state, services.host_tools)
    approvals = Approvals(recorder, treasury, controls, services.mail, services.approver)
    history = History(recorder, services.snapshots, watching=toolkit.works_on_files)
    proxy, conversations = services.proxy, services.conversations
    tabs = Tabs(gateway, proxy, conversations, meter, treasury, controls, recorder)
    crew = Crew(
        gateway,
        services.processes_for,
        toolkit,
        approvals,
        history,
        tabs,
        meter,
        treasury,
        controls,
        recorder,
    )
    if guest:
        hosting = functools.partial(host, guest, crew, treasury, recorder)
        return Conductor(hosting, history, controls, recorder)

    checks = Checks(code, history, toolkit.access, recorder)
    gathering = Gathering(treasury, recorder)
    verification = Verification(crew, checks, code.output, gathering, history, recorder)
    course = Course(
        Survey(toolkit, checks, recorder),
        Planning(crew, toolkit, services.plan_reviewer, tariffs, recorder),
        Subtasks(crew, toolkit, verification, tariffs, treasury, recorder),
        Closing(crew, toolkit, verification, tariffs, treasury, recorder),
        controls,
        state,
    )
    return Conductor(course.perform, history, controls, recorder)
