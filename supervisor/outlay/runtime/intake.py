"""Checks a request to start or resume a run, puts it on record, and readies the run to go."""

import functools
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio.to_thread
import msgspec
from opentelemetry.trace import INVALID_SPAN, Span

from outlay import events
from outlay.cluster.lease import Lease
from outlay.engine.books.clock import Clock
from outlay.engine.books.flusher import Flusher
from outlay.engine.books.recorder import Listener, Recorder
from outlay.engine.books.suspensions import Suspensions
from outlay.engine.outside.program import Guest
from outlay.engine.run import follow_up, preflight, recovery
from outlay.engine.run.assembly import Services, conductor_for
from outlay.errors import Conflict, Invalid
from outlay.runtime.run import Run
from outlay.spec.commands import check_text
from outlay.spec.outputs import saved_type
from outlay.spec.plan import unknown_agent
from outlay.spec.settings import DEFAULT_TENANT, Code, Options, RunOptions, Settings
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay.store.owners import Tenure
from outlay.store.records import UNDER_WAY
from outlay.store.run_log import RunLog
from outlay.telemetry.providers import Telemetry
from outlay.telemetry.spans import RunTrace, ids_of, start_root
from outlay_protocol.attachments import Attachment
from outlay_protocol.budget import Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_workers.media.reading import read_all

if TYPE_CHECKING:
    from outlay.cluster.shared_tenants import SharedTenants

Totals = Budget | Mapping[str, float] | None


class NewRun(NamedTuple):
    task: str
    budget: Budget
    tenant: str
    key: str | None
    options: RunOptions
    resumes_itself: bool = True
    """If its supervisor has a name."""
    is_slice: bool = False


class NewAccount(NamedTuple):
    name: str
    budget: Budget
    tenant: str
    options: Options
    service: str | None = None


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
    converting: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(4))

    def terms(
        self, budget: Budget, options: Options, tenant: str = DEFAULT_TENANT
    ) -> tuple[Settings, Code, Limits]:
        _require_budget(budget)
        settings = self._with_masked_checks(self.settings.updated(options))
        settings = preflight.with_agents_on_offer(settings, tenant)
        settings = msgspec.structs.replace(settings, stated=sorted(options))
        self._check_settings(settings, code := Code.among(self.options | options))
        return settings, code, preflight.limits(budget, settings, self.services)

    def check(self, budget: Budget) -> None:
        settings, _, limits = self.terms(budget, {})
        least = preflight.least_budget("", (), settings, self.tools, self.services)
        preflight.check_budget(limits, least, settings)

    async def start(self, owner: str, asked: NewRun) -> Run:
        task, tenant = check_text("task", asked.task), asked.tenant
        if not isinstance(tenant, str) or not isinstance(asked.key, str | None):
            raise UsageError("tenant and idempotency_key must be strings: pass each to str().")
        options: Any = dict(asked.options)
        follows, sources = options.pop("follows", None), options.pop("attachments", ())
        earlier = None
        if follows is not None:
            followed = await self._followed(follows, tenant)
            options, earlier = follow_up.inherited(followed, options), follow_up.left_by(followed)
        settings, code, limits = self.terms(asked.budget, options, tenant)
        if (
            earlier
            and not settings.plan
            and (fault := unknown_agent(earlier.agent, settings.agents))
        ):
            raise Invalid(
                f"Run {follows} can be followed only with a new plan, as {fault}.", "plan"
            )
        attachments = await self._attachments(sources)
        limits = msgspec.structs.replace(limits, is_slice=asked.is_slice)
        least = preflight.least_budget(task, attachments, settings, self.tools, self.services)
        preflight.check_budget(limits, least, settings)
        terms = task, tenant, asked.budget, settings, self.tools
        started = events.RunStarted("", *terms, "", "", limits, attachments, earlier)
        service = self.service_name if asked.resumes_itself else None
        return self._run(await self._put_on_record(started, owner, service, asked.key), code)

    async def host(self, owner: str, asked: NewAccount, guest: Guest) -> Run:
        name, budget, tenant, options, service = asked
        _require_budget(budget)
        if not isinstance(tenant, str):
            raise UsageError("tenant must be a string: pass it to str().")
        await self.services.gateway.load_sdk()  # Its calls are sure to need it.
        settings = self.settings.for_account(options)
        limits = preflight.limits(budget, settings, self.services)
        terms = check_text("name", name), tenant, budget, settings
        started = events.RunStarted("", *terms, [], "", "", limits)
        recorder = await self._put_on_record(started, owner, service, None)
        return Run(conductor_for(recorder, self.services, Code(), guest), self.journal, None, 0.0)

    async def reopen(
        self, state: RunState, tenure: Tenure, totals: Totals, options: Options, is_slice: bool
    ) -> Run:
        """The run must have been claimed. One that is complete comes back as it is."""
        if state.settings.account:
            raise Conflict(f"Run {state.id} was an outside program's: start that again.", state.id)
        log, every_option = self.journal.log_of(state, tenure), self.options | options
        if (schema := state.settings.output_schema) and not options.get("output"):
            name = state.settings.output_name
            every_option["output"] = saved_type(schema, name, self.options.get("output"))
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
        limits = msgspec.structs.replace(limits, is_slice=is_slice)
        recorder = self._recorder(state, log, start_root(self.telemetry.tracer, state.started))
        start_after = _seconds_until_fenced(state, self.journal.lease)
        recovery.resume(recorder, budget, limits, settings, self.tools)
        return self._run(recorder, code, start_after)

    async def _put_on_record(
        self, started: events.RunStarted, owner: str, service: str | None, key: str | None
    ) -> Recorder:
        """Gives the run its ids."""
        if self.shared_tenants:
            await self.shared_tenants.admit(started.tenant)
        root = start_root(self.telemetry.tracer)
        started.run_id, started.seq, started.at = secrets.token_hex(6), 1, time.time()
        started.trace_id, started.span_id = ids_of(root)
        started, log = await self.journal.create(started, owner, service, key)
        return self._recorder(RunState(started), log, root)

    async def _attachments(self, sources: Any) -> list[Attachment]:
        if not isinstance(sources, list | tuple):
            raise UsageError("attachments must be a list, of files' paths or contents.")
        if not sources:
            return []
        return await anyio.to_thread.run_sync(read_all, sources, limiter=self.converting)

    async def _followed(self, run_id: object, tenant: str) -> RunState:
        if not isinstance(run_id, str):
            raise UsageError("follows must be a run's id, such as result.run_id.")
        if (await self.journal.record(run_id, tenant=tenant)).status in UNDER_WAY:
            raise Conflict(f"Run {run_id} has not ended: wait for it, or steer it.", run_id)
        return await self.journal.state(run_id)

    def _check_settings(self, settings: Settings, code: Code) -> None:
        preflight.check_settings(settings, self.tools, self.services, code)
        preflight.check_sandbox(settings, self.tools)
        if missing := {*settings.masked_checks} - {*map(self.journal.redactor.text, code.commands)}:
            raise UsageError(f"The key in `{min(missing)}` was not saved: give that check again.")
        # Masked, they would name something else.
        for name in (settings.dir, *settings.models):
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


def _require_budget(budget: object) -> None:
    if not isinstance(budget, Budget):
        raise UsageError(f"The budget must be a Budget, such as Budget(usd=1), not {budget!r}.")


def _seconds_until_fenced(state: RunState, silent_for: float) -> float:
    """How long a change that a crash left in flight may still be going on.

    Without the wait, a model could check on that change, find nothing yet, and repeat it.
    """
    if not recovery.left_a_change_in_flight(state):
        return 0.0
    lease = float(state.settings.nats["lease"]) if state.settings.nats else 0.0
    return max(Lease.granted(lease).longest - silent_for, Lease.granted(0).longest)


def _with_totals(budget: Budget, totals: Totals) -> Budget:
    """Limits that are not given stay as they were stated."""
    given = totals.stated if isinstance(totals, Budget) else totals or {}
    if unknown := given.keys() - Budget.__struct_fields__:
        raise UsageError(f"A budget has no part called {min(unknown)!r}.")
    stated: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return Budget(**msgspec.structs.asdict(budget) | stated)
