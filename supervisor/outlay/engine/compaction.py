"""When a conversation should give way to its summary."""

from typing import Literal

import msgspec

from outlay.model.request import Conversation
from outlay.money.prices import Tariff, Usage

CONTEXT_SHARE = 0.65
SMALLEST_WORTH_SUMMARISING = 50_000
"""In tokens. A summary loses detail, which a small saving doesn't make up for."""
_TYPICAL_SUMMARY = 2_000
_BYTES_PER_TOKEN = 3


def reason_to_summarise(
    conversation: Conversation,
    unsent_bytes: int,
    window: int | None,
    tariff: Tariff,
    steps_left: int,
) -> Literal["context", "cost"] | None:
    # A conversation that is too long from its first turn would only be summarised over and over.
    if conversation.exchanges < 2 or steps_left < 3:
        return None
    size = conversation.tokens + unsent_bytes // _BYTES_PER_TOKEN
    if window and size >= CONTEXT_SHARE * window:
        return "context"
    if size < SMALLEST_WORTH_SUMMARISING:
        return None
    # The best guess at how many turns are to come is how many there have been.
    turns = min(conversation.exchanges, steps_left)
    last = conversation.last_usage
    carried = Usage(cache_read=last.cache_read) if last.cache_read else last
    saved = turns * tariff.cost(msgspec.structs.replace(carried, output=0))
    # Asking for no tool call misses the cache.
    price = tariff.cost(Usage(input=size, output=_TYPICAL_SUMMARY))
    return "cost" if saved > 2 * price and turns >= 10 else None
