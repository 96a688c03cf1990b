"""Counters, and a log line for each thing that someone may want to be woken for."""

import logging

from opentelemetry.metrics import Meter

from outlay import events
from outlay.state.run import RunState
from outlay_protocol.text import printable

_log = logging.getLogger("outlay")


class Metrics:
    def __init__(self, meter: Meter) -> None:
        counter = meter.create_counter
        self._cost = counter(
            "outlay.cost", "USD", "What models and tools cost, worst cases included"
        )
        self._tokens = counter("outlay.tokens", "{token}", "Input, cached or not, and output")
        self._turns = counter("outlay.turns", "{turn}", "Model calls that may have been billed")
        self._kills = counter("outlay.kills", "{worker}", "Workers killed or lost")
        self._blocked = counter("outlay.duplicates_blocked", "{call}", "Repeated calls not run")
        self._alerts = counter("outlay.alerts", "{alert}", "Budgets past 80%, or run out")
        self._runs = counter("outlay.runs", "{run}", "Runs that ended")

    def observe(self, state: RunState, event: events.AnyEvent) -> None:
        tenant = {"outlay.tenant": state.tenant}
        match event:
            case events.ModelReplied(cost=cost) if cost.steps:
                self._cost.add(cost.usd, tenant)
                self._tokens.add(cost.tokens, tenant)
                self._turns.add(1, tenant)
            case events.FeePaid(cost=cost):
                self._cost.add(cost.usd, tenant)
            case events.ToolEnded() if event.result.startswith(
                '{"status":"duplicate_call_blocked"'
            ):
                self._blocked.add(1, tenant | {"gen_ai.tool.name": event.tool})
            case events.WorkerKilled():
                self._kills.add(1, tenant)
                reason = printable(event.reason)
                _log.warning("Run %s: worker %s was killed: %s", state.id, event.worker, reason)
            case events.Alert():
                self._alerts.add(
                    1, tenant | {"outlay.scope": event.scope, "outlay.level": event.level}
                )
                _log.warning("%s", event.message)
            case events.RunEnded(result=result):
                ended = {"outlay.status": result.status, "outlay.stop_reason": result.stop_reason}
                self._runs.add(1, tenant | ended)
