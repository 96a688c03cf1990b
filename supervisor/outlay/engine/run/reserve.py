"""What a run keeps back from its workers: the cost of writing the answer, and of verifying it."""

from collections.abc import Sequence

from outlay.model.blocks import BYTES_PER_TOKEN, size_of_attachments
from outlay.money import policy
from outlay.money.prices import Tariffs
from outlay.money.quote import Quote
from outlay.state.run import RunState
from outlay_protocol.budget import NOTHING, Amount

_TYPICAL_RESULT = 2_000
"""In bytes, like the next."""
_PREAMBLE = 2_000
_VERIFYING_OUTPUT = 2_000
_READ_TO_VERIFY = 4_000
"""In tokens."""


def closing_cost(state: RunState, tariffs: Tariffs, brief: int) -> Amount:
    """The hold for the shortest closing call, with a brief of this many bytes."""
    told = _told(state)
    quote = Quote(tariffs(state.settings.model), _PREAMBLE + told + brief, caching=bool(told))
    return quote.worst(policy.LEAST_OUTPUT)


def reserve_for(state: RunState, tariffs: Tariffs, results: Sequence[str | None]) -> policy.Reserve:
    """For a plan with these results, of which those still to come are None."""
    tariff = tariffs(state.settings.model)
    sizes = (len(result.encode()) if result else _TYPICAL_RESULT for result in results)
    brief = len(state.task.encode()) + sum(sizes)
    closing = closing_cost(state, tariffs, brief)
    prompt = (_PREAMBLE + _told(state) + len(state.conventions) + brief) // BYTES_PER_TOKEN
    prompt += _READ_TO_VERIFY + size_of_attachments(state.attachments).likely
    verifying = Quote(tariff, prompt, caching=True).worst(_VERIFYING_OUTPUT)
    if len(results) == 1:  # It needs no closing call, and is either wrapped up or verified.
        verifying = verifying.beyond(closing)
    verifying = verifying if state.settings.verify else NOTHING
    return policy.reserve(closing, verifying, state.limits.amount)


def _told(state: RunState) -> int:
    """The bytes that every agent of the run is given."""
    return len((state.settings.instructions + state.recap).encode())
