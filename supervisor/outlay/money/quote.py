"""What one request may cost, whatever `max_tokens` it is given."""

from typing import NamedTuple, Self

import msgspec

from outlay.money.prices import Tariff, Usage
from outlay_protocol.budget import Amount


class Need(NamedTuple):
    worst: Amount
    """What is held."""
    likely: Amount
    """The same, if the cache is hit as expected."""


class Quote(msgspec.Struct, frozen=True):
    tariff: Tariff
    prompt: int
    """A true upper bound, in tokens."""
    caching: bool
    refund: int = 0
    """The nano-dollars of the prompt's worst case that are expected to come back."""

    @classmethod
    def expecting(cls, tariff: Tariff, most: int, likely: int, cached: int, caching: bool) -> Self:
        """For a prompt of `likely` tokens, of which `cached` should be in the cache."""
        rest = max(likely - cached, 0)
        usage = Usage(cache_read=cached, cache_write=rest) if caching else Usage(input=likely)
        refund = tariff.worst(most, 0, caching=caching) - tariff.cost(usage)
        return cls(tariff, most, caching, max(refund, 0))

    def worst(self, output: int) -> Amount:
        nano_usd = self.tariff.worst(self.prompt, output, caching=self.caching)
        return Amount(nano_usd, self.prompt + output, steps=1)

    def need(self, output: int) -> Need:
        worst = self.worst(output)
        return Need(worst, worst - Amount(self.refund))

    def output_for(self, nano_usd: int) -> float:
        return self.tariff.affordable_output(nano_usd, self.prompt, caching=self.caching)

    def output_within(self, there: Amount, kept: Amount) -> float:
        """The most output whose worst case fits, and whose likely case leaves `kept` alone."""
        nano_usd = there.nano_usd - max(kept.nano_usd - self.refund, 0)
        tokens = there.tokens - kept.tokens - self.prompt
        return min(self.output_for(nano_usd), tokens) if there.steps > kept.steps else 0
