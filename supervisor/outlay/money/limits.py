"""The limits that nobody stated. They follow the model's price, so that money runs out first."""

from collections.abc import Iterable

from outlay.money.prices import Price, Tariff, Usage, tariff
from outlay_protocol.budget import LARGEST_COUNT, Amount, Budget, Limits, nano_dollars

_SMALLEST_STEP = Usage(input=50, output=10)
_CALLS_A_STEP = 3
_THOUSAND_CACHED = Usage(cache_read=1_000)
_SLOW_MINUTE = Usage(output=600)
_SHORTEST_DEADLINE, _LONGEST_DEADLINE = 86_400, 10**9
"""A day, since slow tools take time and no money."""
# Money would never stop a model that costs nothing, so its limits are those of this price.
_IF_FREE = Price(2, 10, cache_read=0.01)
_CHEAPEST = Price(0.01, 0.05, cache_read=0.001)
"""A tenth of any listed model's, for calls that are smaller than a worker's, too."""


def limits_of(budget: Budget, tariffs: Iterable[Tariff], *, any_model: bool = False) -> Limits:
    """Each unstated part is the most that the money could buy, from the cheapest of the models.

    An outside program may call `any_model`.
    """
    nano_usd, tariffs = nano_dollars(budget.usd), list(tariffs)

    def times(usage: Usage) -> int:
        cost = min(each.cost(usage) or tariff("", _IF_FREE).cost(usage) for each in tariffs)
        return min(nano_usd // cost + 1, LARGEST_COUNT // 1_000)

    seconds = min(max(60 * times(_SLOW_MINUTE), _SHORTEST_DEADLINE), _LONGEST_DEADLINE)
    if any_model:
        tariffs.append(tariff("", _CHEAPEST))
    steps = times(_SMALLEST_STEP)
    amount = Amount(
        nano_usd,
        # A hold counts a token for each byte, so it needs more tokens than its call will use.
        budget.tokens or max(1_000 * times(_THOUSAND_CACHED), 10_000_000),
        budget.steps or steps,
        budget.tool_calls or _CALLS_A_STEP * steps,
    )
    return Limits(amount, budget.deadline or seconds)
