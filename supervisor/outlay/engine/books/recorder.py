"""The one way that anything happens to a run: as an event."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from outlay import events
from outlay.engine.books.clock import Clock
from outlay.engine.books.draft import Draft
from outlay.model.redaction import Redactor
from outlay.money.caps import WARN_AT
from outlay.state.run import RunState
from outlay.store.run_log import RunLog
from outlay_protocol.pulse import Pulse

E = TypeVar("E", bound=events.AnyEvent)
Listener = Callable[[events.AnyEvent], None]

_log = logging.getLogger("outlay")


class Recorder:
    def __init__(
        self,
        state: RunState,
        log: RunLog,
        redactor: Redactor,
        clock: Clock,
        listeners: Sequence[Listener] = (),
        on_change: Callable[["Recorder", events.AnyEvent], None] = lambda *_: None,
    ) -> None:
        self.state, self.log, self.clock = state, log, clock
        self.redactor, self._listeners, self._on_change = redactor, listeners, on_change
        self.changed = Pulse()
        self.committed = log.committed
        self.draft = Draft(redactor)

    def emit(self, event: E) -> E:
        """Returns the event as the run has it, with any key in it masked."""
        event.seq, event.at, event.elapsed = self.state.seq + 1, time.time(), self.clock.now()
        event, body = self.redactor.scrubbed(event)
        self.state.apply(event)
        self.log.append(event, body)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                _log.exception("Telemetry failed on a %s event", event.type)
        self.draft.hear(event)
        self.changed.send()
        self._on_change(self, event)
        if isinstance(event, events.Settled) and not (
            self.state.warned or self.state.limits.is_slice
        ):
            self._warn_if_near_limit()
        return event

    async def commit(self, *, durable: bool = True) -> None:
        await self.log.commit(durable=durable)
        if (warning := self.log.tenant_warning) and not self.state.ended:
            self.log.tenant_warning = None
            self.emit(events.Alert("tenant", "warning", warning))

    def _warn_if_near_limit(self) -> None:
        run = self.state.ledger.run
        if part := run.limit.scaled(WARN_AT).lacks(run.spent):
            message = f"Run {self.state.id} has used over {WARN_AT:.0%} of its {part}."
            self.emit(events.Alert("run", "warning", message))
