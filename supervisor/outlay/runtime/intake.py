"""Checks a request to start or resume a run, puts it on record, and readies the run to go."""

import functools
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from opentelemetry.trace import INVALID_SPAN, Span

from outlay import events
from outlay.cluster.lease import Lease
from outlay.engine.books.clock import Clock
from outlay.engine.books.flusher import Flusher
from outlay.engine.books.recorder import Listener, Recorder
from outlay.engine.books.suspensions import Suspensions
from outlay.engine.run import preflight, recovery
from outlay.engine.run.assembly import Services, conductor_for
from outlay.runtime.run import Run
from outlay.spec.commands import check_text
from outlay.spec.settings import Code, Options, Settings
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay.store.run_log import RunLog
from outlay.telemetry.providers import Telemetry
from outlay.telemetry.spans import RunTrace, ids_of, start_root
from outlay_protocol.budget import Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec

if TYPE_CHECKING:
    from outlay.cluster.shared_tenants import SharedTenants

Totals = Budget | Mapping[str, float] | None


@dataclass(frozen=True)
class Intake:
    services: Services
    journal: Journal
    shared_tenants: "SharedTenants | None"
    telemetry: Telemetry
    tools: list[ToolSpec]
    settings: Settings
    options: Options
    service_name: str | None
    suspensions: Suspensions = field(default_factory=Suspensions)
    flusher: Flusher = field(default_factory=Flusher)

    def check(self, task: str, budget: Budget, options: Options) -> tuple[Settings, Code, Limits]:
        if not isinstance(budget, Budget):
            raise UsageError(f"The budget must be a Budget, such as Budget(usd=1), not {budget!r}.")
        settings = self._with_masked_checks(self.settings.updated(options))
        self._check_settings(settings, code := Code.among(self.options | options))
        limits = preflight.limits(budget, settings, self.services)
        preflight.check_budget(task, limits, settings, self.tools, self.services)
        return settings, code, limits

    async def start(
        self, owner: str, task: str, budget: Budget, tenant: str, key: str | None, options: Options
    ) -> Run:
        task = check_text("task", task)
        if not isinstance(tenant, str) or not isinstance(key, str | None):
            raise UsageError("tenant and idempotency_key must be strings: pass each to str().")
        settings, code, limits = self.check(task, budget, options)
        if self.shared_tenants:
            await self.shared_tenants.admit(tenant)
        root = start_root(self.telemetry.tracer)
        terms = task, tenant, budget, settings, self.tools
        started = events.RunStarted(
            secrets.token_hex(6), *terms, *ids_of(root), limits, seq=1, at=time.time()
        )
        started, log = await self.journal.create(started, owner, self.service_name, key)
        return self._run(self._recorder(RunState(started), log, root), code)

    async def reopen(self, state: RunState, totals: Totals, options: Options) -> Run:
        """The run must have been claimed. One that is complete comes back as it is."""
        log, every_option = self.journal.log_of(state), self.options | options
        if state.ended and state.ended.result.status == "completed":
            output = every_option.get("output") if state.settings.output_schema else None
            code = Code(output=None if state.settings.plan_only else output)
            run = self._run(self._recorder(state, log, INVALID_SPAN), code)
            run._end(msgspec.structs.replace(state.ended.result, changed_files=state.files.names))
            return run
        budget = _with_totals(state.budget, totals)
        settings = self._with_masked_checks(state.settings.resumed_with(options, self.settings))
        code = Code.among(every_option)
        if settings.plan_only and not state.settings.plan_only:
            raise UsageError("A resume can't be plan_only: that would skip the run's checks.")
        if self.shared_tenants:
            await self.shared_tenants.admit(state.tenant)
            settings = msgspec.structs.replace(settings, nats=self.settings.nats)
        if state.plans and not self.services.plan_reviewer and settings.review_plan:
            # A second plan couldn't be reviewed, so there must be none.
            settings = msgspec.structs.replace(settings, review_plan=False, plan=False)
        checks = code.checks if settings.python_checks else ()
        code = Code(checks, code.output if settings.output_schema else None, code.commands)
        self._check_settings(settings, code)
        limits = preflight.limits(budget, settings, self.services)
        limits = recovery.limits_on_resume(state, budget, limits)
        recorder = self._recorder(state, log, start_root(self.telemetry.tracer, state.started))
        start_after = _seconds_until_fenced(state)
        recovery.resume(recorder, budget, limits, settings, self.tools)
        return self._run(recorder, code, start_after)

    def _check_settings(self, settings: Settings, code: Code) -> None:
        preflight.check_settings(settings, self.tools, self.services, code)
        preflight.check_sandbox(settings, self.tools)
        if missing := {*settings.masked_checks} - {*map(self.journal.redactor.text, code.commands)}:
            raise UsageError(f"The key in `{min(missing)}` was not saved: give that check again.")
        # Masked, they would name something else.
        for name in (settings.dir, settings.model, settings.worker_model or ""):
            if (masked := self.journal.redactor.text(name)) != name:
                raise UsageError(f"The API key is part of {masked}: use another key or name.")

    def _with_masked_checks(self, settings: Settings) -> Settings:
        masked = {check: self.journal.redactor.text(check) for check in settings.checks}
        secret = {*settings.masked_checks, *(new for old, new in masked.items() if new != old)}
        checks = list(dict.fromkeys(masked.values()))
        return msgspec.structs.replace(settings, checks=checks, masked_checks=sorted(secret))

    def _recorder(self, state: RunState, log: RunLog, root: Span) -> Recorder:
        listeners: list[Listener] = [functools.partial(self.telemetry.metrics.observe, state)]
        if root.is_recording():
            provider = self.services.gateway.provider
            listeners.append(RunTrace(self.telemetry.tracer, root, state, provider))
        clock = Clock(state.elapsed, self.suspensions.seconds)
        return Recorder(state, log, self.journal.redactor, clock, listeners, self.flusher.note)

    def _run(self, recorder: Recorder, code: Code, start_after: float = 0.0) -> Run:
        conductor = conductor_for(recorder, self.services, code)
        return Run(conductor, self.journal, code.output, start_after)


def _seconds_until_fenced(state: RunState) -> float:
    """How long a change that a crash left in flight may still be going on.

    Without the wait, a model could check on that change, find nothing yet, and repeat it.
    """
    if not recovery.left_a_change_in_flight(state):
        return 0.0
    lease = float(state.settings.nats["lease"]) if state.settings.nats else 0.0
    return Lease.granted(lease).longest


def _with_totals(budget: Budget, totals: Totals) -> Budget:
    """Limits that are not given stay as they were stated."""
    given = totals.stated if isinstance(totals, Budget) else totals or {}
    if unknown := given.keys() - Budget.__struct_fields__:
        raise UsageError(f"A budget has no part called {min(unknown)!r}.")
    stated: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return Budget(**msgspec.structs.asdict(budget) | stated)
