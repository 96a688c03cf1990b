"""When a conversation should give way to its summary."""

from typing import Literal

from outlay.model.blocks import BYTES_PER_TOKEN
from outlay.model.request import Conversation
from outlay.money.prices import Tariff, Usage
from outlay.money.quote import Quote
from outlay_protocol.budget import Amount

CONTEXT_SHARE = 0.65
SMALLEST_WORTH_SUMMARISING = 50_000
"""In tokens. A summary loses detail, which a small saving doesn't make up for."""
TYPICAL_SUMMARY = 2_000
_TYPICAL_REPLY = 1_000
_FEWEST_TURNS_TO_SAVE_ON = 10


class Outlook:
    """A conversation as it stands before a turn, with `unsent` bytes of results."""

    def __init__(self, conversation: Conversation, unsent: int, tariff: Tariff) -> None:
        self._conversation, self._unsent, self._tariff = conversation, unsent, tariff
        self._new = unsent // BYTES_PER_TOKEN
        # The tools, system prompt and goal open every conversation, so no summary shrinks those.
        self._history = conversation.likely_tokens + self._new - conversation.opening_tokens

    def reason_to_summarise(
        self, window: int | None, left: Amount, output: int, rivals: int
    ) -> Literal["context", "cost", "budget"] | None:
        """`left` is what a hold can draw on, and `output` what a reply should have room for."""
        conversation = self._conversation
        if conversation.exchanges < 2 or left.steps < 3 or self._history < TYPICAL_SUMMARY:
            return None
        if window and self._history >= CONTEXT_SHARE * (window - conversation.opening_tokens):
            return "context"
        if self._rereading_costs_more(min(conversation.exchanges, left.steps)):
            return "cost"
        return "budget" if self._last_chance(left, output, rivals) else None

    def _rereading_costs_more(self, turns: int) -> bool:
        """The best guess at how many `turns` are to come is how many there have been."""
        if self._history < SMALLEST_WORTH_SUMMARISING or turns < _FEWEST_TURNS_TO_SAVE_ON:
            return False
        cached = self._conversation.last_usage.cache_read
        carried = Usage(cache_read=self._history) if cached else Usage(input=self._history)
        return turns * self._tariff.cost(carried) > 2 * self._turn(2 * TYPICAL_SUMMARY).nano_usd

    def _last_chance(self, left: Amount, output: int, rivals: int) -> bool:
        """Whether after one more turn, the hold for a cache miss may be more than is left."""
        conversation = self._conversation
        growth = max(conversation.longest_results, self._unsent) + _TYPICAL_REPLY
        if self._history < max(growth, 3 * TYPICAL_SUMMARY):  # A fresh one would be no shorter.
            return False
        hold = Quote(self._tariff, conversation.tokens + self._new + growth, True).worst(output)
        spent_by_then = self._turn(_TYPICAL_REPLY).scaled(rivals)
        return (left - spent_by_then).lacks(hold) in ("usd", "tokens")

    def _turn(self, output: int) -> Amount:
        """What the next turn is likely to cost."""
        read = self._conversation.cached
        new = self._conversation.likely_tokens + self._new - read
        usage = Usage(cache_read=read, cache_write=new, output=output)
        return Amount(self._tariff.cost(usage), usage.prompt + output)
