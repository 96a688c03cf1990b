"""An open supervisor's runs: admitting them, handing them their mail, and parking them."""

import contextlib
import functools
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio
import msgspec
from opentelemetry.trace import Span

from outlay import events
from outlay.concurrency import Pulse, task_group
from outlay.engine.books.recorder import Listener, Recorder
from outlay.engine.books.stops import LIMITS, Stop
from outlay.engine.run import preflight, recovery
from outlay.engine.run.conductor import conduct
from outlay.engine.run.outcome import unrecorded, with_output
from outlay.engine.worker.session import Services, Session
from outlay.errors import Busy, Conflict, JournalError
from outlay.pool.fair_share import FairShare
from outlay.runtime.run import Run
from outlay.spec.commands import check_text
from outlay.spec.settings import Check, Options, Settings
from outlay.state.run import RunState
from outlay.store.run_log import RunLog
from outlay.telemetry.providers import Telemetry
from outlay.telemetry.spans import RunTrace, ids_of, start_root
from outlay_protocol.budget import Budget
from outlay_protocol.errors import OutlayError, UsageError
from outlay_protocol.messages import ToolSpec

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_log = logging.getLogger("outlay")


class Dispatcher(anyio.AsyncContextManagerMixin):
    def __init__(
        self,
        services: Services,
        telemetry: Telemetry,
        *,
        tools: list[ToolSpec],
        settings: Settings,
        options: Options,
        name: str | None,
        max_runs: int,
        max_queued: int,
    ) -> None:
        self.services, self.tools, self._journal = services, tools, services.journal
        self._telemetry, self._settings, self._options = telemetry, settings, options
        self._name, self._room = name, max_runs + max_queued
        self._queue = FairShare(max_runs)
        self.runs: dict[str, Run] = {}
        self._admitting = 0
        self._closing = False
        self._changed = Pulse()
        self._delivering = anyio.Lock()
        self._unreleased: set[str] = set()
        self._unresumable: set[str] = set()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with self._journal.owners.register() as self._owner:
            async with task_group() as self._group:
                await self._resume_own()
                self._group.start_soon(self._keep_up)
                yield self
                self._closing = True
                await self._changed.until(lambda: not self._admitting)
                for run in self.runs.values():
                    run._session.halt(Stop("cancelled", "The supervisor shut down."), parked=True)
                await self._changed.until(lambda: not self.runs)
                self._group.cancel_scope.cancel()

    async def drain(self, seconds: float) -> None:
        self._closing = True
        with anyio.move_on_after(seconds):
            await self._changed.until(lambda: not self.runs and not self._admitting)

    def check(self, task: str, budget: Budget, options: Options) -> Settings:
        settings = self._settings.updated(options)
        preflight.check_settings(settings, self.tools, self.services, *self._code_in(options))
        preflight.check_budget(task, budget, settings, self.tools, self.services)
        return settings

    async def start(
        self, task: str, budget: Budget, tenant: str, idempotency_key: str | None, options: Options
    ) -> Run:
        task = self.services.gateway.redact(check_text("task", task))
        if not isinstance(budget, Budget):
            raise UsageError(f"The budget must be a Budget, such as Budget(usd=1), not {budget!r}.")
        settings, (checks, output) = self.check(task, budget, options), self._code_in(options)

        async def begin() -> Run:
            if shared := self.services.shared_tenants:
                await shared.admit(tenant)
            root = start_root(self._telemetry.tracer)
            terms = task, tenant, budget, settings, self.tools
            limits = preflight.limits(budget, settings, self.services)
            started = events.RunStarted(
                secrets.token_hex(6), *terms, *ids_of(root), limits, seq=1, at=time.time()
            )
            log = await self._journal.create(started, self._owner, self._name, idempotency_key)
            recorder = self._recorder(RunState(started), log, root)
            return self._launch(Session(recorder, self.services, checks, output))

        return await self._admit(begin)

    async def reopen(
        self, run_id: str, totals: Budget | Mapping[str, float] | None, options: Options
    ) -> Run:
        async def begin() -> Run:
            await self._journal.claim(run_id, self._owner, sharing=bool(self._settings.nats))
            try:
                return await self._reopen(await self._journal.state(run_id), totals, options)
            except BaseException:
                await self._release(run_id)
                raise

        return await self._admit(begin)

    async def _reopen(
        self, state: RunState, totals: Budget | Mapping[str, float] | None, options: Options
    ) -> Run:
        checks, output = self._code_in(options)
        if state.ended and state.ended.result.status == "completed":
            run = Run(
                Session(Recorder(state, self._journal.log_of(state)), self.services, (), None)
            )
            run._end(
                with_output(state.ended.result, output if state.settings.output_schema else None)
            )
            await self._release(state.id)
            return run
        budget, settings = _with_totals(state.budget, totals), state.settings.resumed_with(options)
        if shared := self.services.shared_tenants:
            await shared.admit(state.tenant)
            settings = msgspec.structs.replace(settings, nats=self._settings.nats)
        if state.plans and not self.services.plan_reviewer and settings.review_plan:
            # A second plan couldn't be reviewed, so there must be none.
            settings = msgspec.structs.replace(settings, review_plan=False, plan=False)
        checks = checks if settings.python_checks else []
        output = output if settings.output_schema else None
        preflight.check_settings(settings, self.tools, self.services, checks, output)
        limits = preflight.limits(budget, settings, self.services)
        limits = recovery.limits_on_resume(state, budget, limits)
        root = start_root(self._telemetry.tracer, state.started)
        recorder = self._recorder(state, self._journal.log_of(state), root)
        fenced_in = recovery.seconds_until_fenced(state)
        before = state.ended.result if state.ended else None
        before = before if before and before.stop_reason in LIMITS else None
        recovery.resume(recorder, budget, limits, settings, self.tools)
        session = Session(recorder, self.services, checks, output, fenced_in, before)
        await self._deliver(session)
        recovery.deny_expired(recorder)
        await recorder.commit()
        return self._launch(session)

    def _code_in(self, options: Options) -> tuple[list[Check], Any]:
        """The options that are code, and so are not among a run's saved settings."""
        merged = self._options | options
        output = None if merged.get("plan_only") else merged.get("output")
        return [check for check in merged.get("checks", ()) if callable(check)], output

    async def _admit(self, begin: Callable[[], Awaitable[Run]]) -> Run:
        """On a task of its own, so that a cancelled caller can't leave a run owned but idle."""
        if self._closing:
            raise Busy("The supervisor is shutting down: try again shortly.", _RETRY_SECONDS)
        if len(self.runs) + self._admitting >= self._room:
            raise Busy("The queue of runs is full: try again shortly.", _RETRY_SECONDS)

        async def attempt() -> Run | Exception:
            try:
                return await begin()
            except Exception as refusal:
                return refusal
            finally:
                self._admitting -= 1
                self._changed.send()

        async def withdraw() -> None:
            if isinstance(unwanted := await admission, Run):
                unwanted.cancel()

        self._admitting += 1
        admission = self._group.start_soon(attempt)
        try:
            outcome = await admission
        except anyio.get_cancelled_exc_class():
            self._group.start_soon(withdraw)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _recorder(self, state: RunState, log: RunLog, root: Span) -> Recorder:
        listeners: list[Listener] = [functools.partial(self._telemetry.metrics.observe, state)]
        if root.is_recording():
            provider = self.services.gateway.provider
            listeners.append(RunTrace(self._telemetry.tracer, root, state, provider))
        return Recorder(state, log, listeners)

    def _launch(self, session: Session) -> Run:
        run = self.runs[session.state.id] = Run(session)
        self._group.start_soon(self._see_through, run, session)
        return run

    async def _see_through(self, run: Run, session: Session) -> None:
        try:
            result = await conduct(session, self._queue)
        except Exception as error:  # It must not take the other runs down, nor strand its caller.
            _log.exception("Run %s could not be closed", run.id)
            result = unrecorded(run.state, error)
        except BaseException as error:  # The event loop is being torn down, as in a crash.
            run._end(unrecorded(run.state, error))
            self.runs.pop(run.id, None)
            self._changed.send()
            raise
        if self.runs[run.id] is run:  # It may have been resumed the moment that it was stored.
            del self.runs[run.id]
        if session.recorder.log.failure or not run.state.ended:
            await self._release(run.id)
        run._end(result)
        self._changed.send()
        if result.status == "waiting":
            self._journal.mail.posted.send()

    async def _release(self, run_id: str) -> None:
        self._unreleased.add(run_id)
        with contextlib.suppress(JournalError):
            await self._journal.release(run_id, self._owner)
            self._unreleased.discard(run_id)

    async def _keep_up(self) -> None:
        """Act on what other tasks and processes have left in the journal."""
        while True:
            posted = self._journal.mail.posted.next()
            try:
                if self.runs:
                    await self._deliver()
                for run_id in list(self._unreleased):
                    await self._release(run_id)
                await self._resume_own()
            except JournalError:
                pass  # Each run reports it for itself.
            except Exception:
                _log.exception("The journal's commands could not be acted on")
            with anyio.move_on_after(_POLL_SECONDS if self._journal.path else math.inf):
                await posted.wait()

    async def _deliver(self, resuming: Session | None = None) -> None:
        async with self._delivering:
            for letter, run_id, command in await self._journal.mail.waiting_for(self._owner):
                session = self.runs[run_id]._session if run_id in self.runs else None
                if resuming and run_id == resuming.state.id:
                    session = resuming
                if session and session.hears(command):
                    session.obey(command)
                    await session.commit()
                    await self._journal.mail.discard(letter)

    async def _resume_own(self) -> None:
        for record in await self._journal.resumable(self._name) if self._name else ():
            if record.run_id in self._unresumable:
                continue
            try:
                await self.reopen(record.run_id, None, {})
            except (Busy, Conflict):
                continue
            except OutlayError as error:
                self._unresumable.add(record.run_id)
                _log.error("Run %s can't be resumed: %s", record.run_id, error)


def _with_totals(budget: Budget, totals: Budget | Mapping[str, float] | None) -> Budget:
    """Limits that are not given stay as they were stated."""
    given = totals.stated if isinstance(totals, Budget) else totals or {}
    if unknown := given.keys() - Budget.__struct_fields__:
        raise UsageError(f"A budget has no part called {min(unknown)!r}.")
    stated: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return Budget(**msgspec.structs.asdict(budget) | stated)
