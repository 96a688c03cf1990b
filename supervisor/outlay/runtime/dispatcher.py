"""An open supervisor's runs: admitting them, handing them their mail, and parking them."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Self

import anyio
import sniffio

from outlay.concurrency import task_group
from outlay.engine.books.stops import Stop
from outlay.engine.outside.program import Guest
from outlay.engine.run import recovery
from outlay.engine.run.outcome import unrecorded
from outlay.engine.run.place import Place
from outlay.errors import Busy, JournalError
from outlay.pool.fair_share import FairShare, has_room
from outlay.runtime.intake import Intake, NewAccount, NewRun, Totals
from outlay.runtime.replica import Replica
from outlay.runtime.resumer import Resumer
from outlay.runtime.run import Run
from outlay.snapshots import turns
from outlay.spec.commands import Cancel
from outlay.spec.settings import Options
from outlay.store.journal import Journal
from outlay.store.owners import Tenure
from outlay.store.records import RunRecord
from outlay.store.signals import MAIL
from outlay_protocol.pulse import Pulse

_POLL_SECONDS, _POLL_SECONDS_WITH_SIGNALS = 0.25, 1.0
_RETRY_SECONDS = 5.0
_log = logging.getLogger("outlay")


class Dispatcher(anyio.AsyncContextManagerMixin):
    def __init__(
        self, intake: Intake, journal: Journal, name: str | None, max_runs: int, max_queued: int
    ) -> None:
        self.intake, self.journal = intake, journal
        self._room = max_runs + max_queued
        self._queue, self.max_runs = FairShare(max_runs), max_runs
        self.runs: dict[str, Run] = {}
        self._replica = Replica(journal, self.runs)
        self._admitting: Counter[str] = Counter()
        self.closing = False
        self._changed = Pulse()
        self._delivering, self._turnstile = anyio.Lock(), anyio.Lock()
        self._unreleased: dict[str, Tenure] = {}
        self._resumer = Resumer(journal, name, self._queue.has_room, self._resume)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        journal = self.journal
        with self.intake.suspensions, journal.signals.hearing(MAIL, journal.mail.posted.send):
            async with journal.new_owner() as self._owner, task_group() as self._group:
                self._group.start_soon(self.intake.flusher.keep_flushing, self._group)
                if journal.is_shared:
                    self._group.start_soon(self._replica.keep_watch)
                await self._resumer.resume_own()
                self._group.start_soon(self._keep_up)
                yield self
                with journal.absence.hurrying():
                    await self._park_runs()
                self._group.cancel_scope.cancel()

    async def _park_runs(self) -> None:
        self.closing = True
        await self._changed.until(lambda: not self._admitting)
        for run in self.runs.values():
            run._controls.halt(Stop("shutdown"), parked=True)
        await self._changed.until(lambda: not self.runs)

    async def drain(self, seconds: float) -> None:
        self.closing = True
        with anyio.move_on_after(seconds):
            await self._changed.until(lambda: not self.runs and not self._admitting)

    async def start(self, asked: NewRun) -> Run:
        async def begin() -> Run:
            return await self._launch(await self.intake.start(self._owner, asked))

        return await self._admit(str(asked.tenant), begin)

    async def host(self, asked: NewAccount, guest: Guest) -> Run:
        async def begin() -> Run:
            return await self._launch(await self.intake.host(self._owner, asked, guest))

        return await self._admit(str(asked.tenant), begin)

    async def reopen(
        self, run_id: str, totals: Totals, options: Options, *, is_slice: bool = False
    ) -> Run:
        return await self._reopen(await self.journal.record(run_id), totals, options, is_slice)

    async def _reopen(
        self,
        record: RunRecord,
        totals: Totals,
        options: Options,
        is_slice: bool,
        *,
        if_resumable: bool = False,
    ) -> Run:
        run_id, sharing = record.run_id, bool(self.intake.shared_tenants)

        async def begin() -> Run:
            tenure = await self.journal.claim(
                run_id, self._owner, sharing=sharing, if_resumable=if_resumable
            )
            try:
                state = await self.journal.state(run_id)
                turns.forfeit(self.journal.snapshots.of(state.settings.dir, run_id))
                run = await self.intake.reopen(state, tenure, totals, options, is_slice)
                if not run.done:
                    # Stored with the resume, so that it is never seen to run before it does.
                    run._recorder.log.queued = not self._queue.has_room(record.tenant)
                    await self._deliver(run)
                    recovery.deny_expired(run._recorder)
                    await run._recorder.commit()
                    return await self._launch(run)
            except BaseException:
                await self._release(run_id, tenure)
                raise
            await self._release(run_id, tenure)
            return run

        return await self._admit(record.tenant, begin)

    async def _admit(self, tenant: str, begin: Callable[[], Awaitable[Run]]) -> Run:
        """On a task of its own, so that a cancelled caller can't leave a run owned but idle."""
        if self.closing:
            raise Busy("The supervisor is shutting down: try again shortly.", _RETRY_SECONDS)
        if not self._has_room(tenant):
            raise Busy("The queue of runs is full: try again shortly.", _RETRY_SECONDS)

        async def attempt() -> Run | Exception:
            try:
                # One at a time, or a burst would send nothing until all of it was ready to.
                async with self._turnstile:
                    pass
                return await begin()
            except Exception as refusal:
                return refusal
            finally:
                self._admitting -= Counter([tenant])
                self._changed.send()

        async def withdraw() -> None:
            if isinstance(unwanted := await admission, Run):
                unwanted.cancel()

        self._admitting[tenant] += 1
        admission = self._group.start_soon(attempt)
        try:
            outcome = await admission
        except anyio.get_cancelled_exc_class():
            self._group.start_soon(withdraw)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _has_room(self, tenant: str) -> bool:
        if len(self.runs) + self._admitting.total() < self._room:
            return True
        held = Counter(run.state.tenant for run in self.runs.values()) + self._admitting
        return has_room(self._room, held, tenant)

    async def _launch(self, run: Run) -> Run:
        self.runs[run.id] = run
        run._controls.collect_mail = lambda: self._deliver(run)
        place = Place(self._queue, run._recorder, run._controls)
        self._group.start_soon(self._see_through, run, place)
        with contextlib.suppress(JournalError):  # The run reports it for itself.
            await run._recorder.log.store_status()
        return run

    async def _see_through(self, run: Run, place: Place) -> None:
        # As `anyio.run` does, and `asyncio.run` doesn't. Each turn would work it out 30 times.
        sniffio.current_async_library_cvar.set(sniffio.current_async_library())
        try:
            with self._replica.open_to_followers(run):
                result = await run._conduct(place)
        except Exception as error:  # It must not take the other runs down, nor strand its caller.
            _log.exception("Run %s could not be closed", run.id)
            result = unrecorded(run.state, error)
        except BaseException as error:  # The event loop is being torn down, as in a crash.
            run._end(unrecorded(run.state, error))
            self.runs.pop(run.id, None)
            self._changed.send()
            raise
        if self.runs.get(run.id) is run:  # It may have been resumed the moment that it was stored.
            del self.runs[run.id]
        if run._recorder.log.failure or not run.state.ended:
            await self._release(run.id, run._recorder.log.tenure)
        run._end(result)
        self._changed.send()
        if result.status == "waiting" or self._resumer.lacked_room or run._recorder.log.is_lost:
            self.journal.mail.posted.send()

    async def _release(self, run_id: str, tenure: Tenure) -> None:
        self._unreleased[run_id] = tenure
        with contextlib.suppress(JournalError):
            await self.journal.release(run_id, self._owner, tenure)
            self._unreleased.pop(run_id, None)

    async def _keep_up(self) -> None:
        """Act on what other tasks and processes have left in the journal."""
        poll = _POLL_SECONDS_WITH_SIGNALS if self.journal.is_shared else _POLL_SECONDS
        while True:
            posted = self.journal.mail.posted.next()
            try:
                if self.runs:
                    await self._deliver()
                for run_id, tenure in list(self._unreleased.items()):
                    await self._release(run_id, tenure)
                await self._resumer.resume_own()
            except JournalError:
                pass  # Each run reports it for itself.
            except Exception:
                _log.exception("The journal's commands could not be acted on")
            with anyio.move_on_after(math.inf if self.journal.in_memory else poll):
                await posted.wait()

    async def _deliver(self, only: Run | None = None) -> None:
        async with self._delivering:
            runs = {only.id: only} if only else self.runs
            for letter, run_id, command in await self.journal.mail.waiting_for(self._owner):
                run = runs.get(run_id)
                if run and run._controls.hears(command) and not run._recorder.log.failure:
                    run._controls.obey(command)
                    await run._recorder.commit()
                    # A cancel goes with the run's end, or a crash could lose it.
                    if command != Cancel():
                        await self.journal.mail.discard(letter)

    async def _resume(self, record: RunRecord) -> None:
        # One that this process has lost must first have stopped here.
        if record.run_id not in self.runs:
            await self._reopen(record, None, {}, is_slice=False, if_resumable=True)
