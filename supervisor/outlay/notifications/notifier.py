"""Hears every event of a supervisor's runs, and chooses those that an operator is told of."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextvars import ContextVar
from typing import Self

import anyio

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.recorder import Recorder
from outlay.money.caps import SHARED_ACCOUNT
from outlay.notifications import notices
from outlay.notifications.notices import Notice
from outlay.notifications.outbox import Outbox
from outlay.notifications.webhook import Webhook
from outlay.recent import Recent
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay_protocol.errors import OutlayError
from outlay_protocol.pulse import Pulse
from outlay_protocol.result import Result

_CLOSING_SECONDS, _LOOK_AGAIN_SECONDS = 3.0, 0.25
_QUIET_AFTER_CAP_SECONDS, _MOST_TENANTS = 3_600.0, 10_000
_in_a_map = ContextVar("in_a_map", default=False)
"""A run's tasks inherit it from whoever started or resumed the run."""


class Notifier(anyio.AsyncContextManagerMixin):
    def __init__(self, webhook: Webhook, journal: Journal) -> None:
        self._outbox, self._journal = Outbox(webhook.post), journal
        self._quiet_until = Recent[str, float](_MOST_TENANTS)
        self._unstored, self._stored = 0, Pulse()

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with task_group() as self._group:
            self._group.start_soon(self._outbox.keep_sending)
            yield self
            with anyio.move_on_after(_CLOSING_SECONDS) as closing:
                await self._stored.until(lambda: not self._unstored)
            await self._outbox.flush(closing.deadline)
            self._group.cancel_scope.cancel()

    def hear(self, recorder: Recorder, event: events.AnyEvent) -> None:
        state = recorder.state
        match event:
            case events.ApprovalRequested():
                notice = notices.of_approval(state, event)
            case events.Alert(scope="tenant") if self._is_news(state.tenant, event):
                notice = notices.of_cap(state, event)
            case events.RunEnded() if _is_final(event) and not _in_a_map.get():
                notice = notices.of_ending(state, event)
            case _:
                return
        self._unstored += 1
        self._group.start_soon(self._add_once_stored, notice, recorder, event)

    async def summing_up(self, tenant: str, rows: Awaitable[list[Result]]) -> list[Result]:
        """A map's rows have one ending between them."""
        with _as_a_map():
            results = await rows
        if results:
            self._outbox.add(notices.of_map(tenant, results))
        return results

    @contextlib.asynccontextmanager
    async def watching_idle(self, run_id: str) -> AsyncIterator[None]:
        """Around a cancel, which ends a run that nothing is running with nobody to hear it."""
        before = await self._journal.record(run_id)
        yield
        if before.status in ("waiting", "parked", "interrupted"):
            state = await self._journal.state(run_id)
            if state.ended and _is_final(state.ended):
                self._outbox.add(notices.of_ending(state, state.ended))

    def _is_news(self, tenant: str, alert: events.Alert) -> bool:
        """Every run of a tenant at its cap says so. The journal lets only one give a warning."""
        now = anyio.current_time()
        if alert.level == "warning":
            return True
        if now < self._quiet_until.get(tenant, -math.inf):
            return False
        self._quiet_until[tenant] = now + _QUIET_AFTER_CAP_SECONDS
        return True

    async def _add_once_stored(
        self, notice: Notice, recorder: Recorder, event: events.Event
    ) -> None:
        """A receiver may at once approve the request, or read the result."""
        log, state = recorder.log, recorder.state
        while log.stored < event.seq and not log.failure:
            with anyio.move_on_after(_LOOK_AGAIN_SECONDS):
                await recorder.committed.next().wait()
        if log.stored < event.seq and self._journal.is_shared:
            pass  # It is not on record, and the run's next owner will tell what is.
        elif isinstance(event, events.RunEnded) and await self._is_shared_account(state):
            self._end_shared_account(state, event)
        else:
            self._outbox.add(notice)
        self._unstored -= 1
        self._stored.send()

    def _end_shared_account(self, state: RunState, ended: events.RunEnded) -> None:
        """One ends whenever a tenant's calls pause, which is no news. But its budget is the cap."""
        message = "Its calls of the Messages API were refused, since the cap had no room for them."
        alert = events.Alert("tenant", "exhausted", message, seq=ended.seq, at=ended.at)
        if ended.result.stop_reason == "usd" and self._is_news(state.tenant, alert):
            self._outbox.add(notices.of_cap(state, alert))

    async def _is_shared_account(self, state: RunState) -> bool:
        with contextlib.suppress(OutlayError):
            if state.settings.account:
                return (await self._journal.record(state.id)).service == SHARED_ACCOUNT
        return False


def _is_final(ended: events.RunEnded) -> bool:
    return not ended.parked and ended.result.status != "waiting"


@contextlib.contextmanager
def _as_a_map() -> Iterator[None]:
    token = _in_a_map.set(True)
    try:
        yield
    finally:
        _in_a_map.reset(token)
