"""Moves a worker to another model, when its own stays down or has become too dear."""

import math
from typing import TYPE_CHECKING

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.worker.assignment import Assignment
from outlay.money.prices import Usage

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

PATIENCE = 10.0
"""In seconds. A change of model loses the cache, so a shorter outage is sat out."""
_SHORTEST_WAIT = 0.05
"""Rounding can leave one that is too short to move the clock."""
_TYPICAL_CALL = Usage(input=5_000, output=1_000)


class Fallback:
    def __init__(self, assignment: Assignment, gateway: "Gateway", recorder: Recorder) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._outages, self._emit = gateway.outages, recorder.emit
        listed = [self._worker.agent.model, *recorder.state.settings.fallback]
        self._affordable = list(dict.fromkeys(listed))

    def for_outage(self) -> float:
        """Fall back if it is time to, and return 0. If not, the seconds until it may be."""
        outage, others = self._outages[self._worker.model], self._others
        if not (others and outage.failure) or outage.failure.unreachable:
            return math.inf
        patience = min(PATIENCE, self._assignment.seconds_left() / 4)
        best = min(others, key=lambda model: self._outages[model].wait)
        if (wait := max(patience - outage.length, self._outages[best].wait)) > 0:
            return max(wait, _SHORTEST_WAIT)
        self._emit(events.FellBack(self._worker.id, best, "outage"))
        return 0

    def for_money(self) -> bool:
        """Returns whether there was a cheaper model."""

        def price(model: str) -> int:
            return self._assignment.tariffs(model).cost(_TYPICAL_CALL)

        if cheaper := [m for m in self._others if price(m) < price(self._worker.model)]:
            self._affordable = cheaper
            self._emit(events.FellBack(self._worker.id, cheaper[0], "money"))
        return bool(cheaper)

    @property
    def _others(self) -> list[str]:
        return [model for model in self._affordable if model != self._worker.model]
