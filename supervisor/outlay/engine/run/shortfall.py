"""When a limit ends a run: which worker ran short, and how much more would probably do."""

import math
from statistics import mean

from outlay.engine.books.stops import Stop
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.result import LIMITS, Shortfall

_MARGIN = 1.25
_UNITS = {"tokens": "tokens", "steps": "steps", "tool_calls": "tool calls", "deadline": "seconds"}


def shortfall_of(state: RunState, stop: Stop | None) -> Shortfall | None:
    if not stop or stop.reason not in LIMITS or state.settings.account:
        return None
    unfinished = [w for w in (*state.plan, *state.children(None)[-1:]) if w.id in state.unfinished]
    unfinished = list(dict.fromkeys(unfinished))
    subtasks = [worker for worker in unfinished if worker.id in state.subtasks] or unfinished
    stopped = [w.outcome for w in subtasks if w.outcome and w.outcome.stop_reason in LIMITS]
    first = min(stopped, key=lambda e: (e.stop_reason != stop.reason, e.seq), default=None)
    needed = (first and first.needed) or NOTHING

    if stop.reason == "deadline":
        done = state.ledger.run.spent.steps
        share_left = _still_to_spend(state, unfinished, "steps") / done if done else 1
        more = state.limits.seconds * max(_MARGIN * share_left, 0.25)
    else:
        part = "usd" if stop.reason == "tenant" else stop.reason
        more = _MARGIN * _still_to_spend(state, unfinished, part) + 2 * _part(needed, part)
    more = _rounded_up(more or state.limits.amount.usd, whole=stop.reason in _UNITS)
    return Shortfall(stop.reason, first.worker if first else None, more)


def explained(shortfall: Shortfall) -> str:
    unit = _UNITS.get(shortfall.limit)
    more = f"{shortfall.more:,.0f} more {unit}" if unit else f"${shortfall.more:.4f} more"
    who = f"The first to run short was {shortfall.worker}. " if shortfall.worker else ""
    return f"{who}About {more} would probably finish it."


def _still_to_spend(state: RunState, unfinished: list[WorkerState], part: str) -> float:
    """Each is guessed to need what the finished ones did, or as much again as it has had."""

    def spent(worker: WorkerState) -> float:
        return _part(state.ledger[worker.id].spent, part)

    finished = [spent(worker) for worker in state.plan if worker not in unfinished]
    begun = [2 * spent(worker) for worker in unfinished if worker.exchanges]
    typical = mean(finished or begun or [0])
    return sum(max(typical - spent(worker), spent(worker)) for worker in unfinished)


def _part(amount: Amount, part: str) -> float:
    value: float = getattr(amount, part)
    return value


def _rounded_up(value: float, *, whole: bool) -> float:
    """To two figures, since it is a guess."""
    places = 1 - math.floor(math.log10(value))
    places = min(places, 0 if whole else 4)
    return float(round(math.ceil(value * 10**places) / 10**places, places))
