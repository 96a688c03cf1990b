"""Who gets how much."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from outlay_protocol.budget import Amount

PLANNER_SHARE = 0.15
RESERVE_SHARE = 0.10
RESERVE_TIME_SHARE = 0.20
LONGEST_RESERVE_TIME = 120.0

MOST_OUTPUT = 16_000
# Thinking counts as output, so a low `max_tokens` often buys no answer.
USEFUL_OUTPUT = 4_096
LEAST_OUTPUT = 1_024
LEAST_LAST_WORDS = 512


def max_tokens(room: float, least: int, *, last_call: bool) -> int:
    """Of the output that there is `room` for, a share that leaves enough if the call is lost."""
    share = room / (2 if last_call else 4)
    return int(max(least, min(room, max(share, USEFUL_OUTPUT), MOST_OUTPUT)))


def reserve(left: Amount, closing_steps: int) -> Amount:
    """What the run keeps back for wrapping up, closing and verifying."""
    share = left.scaled(RESERVE_SHARE)
    return Amount(share.nano_usd, share.tokens, min(closing_steps, left.steps // 2))


def reserve_time(seconds_left: float) -> float:
    return min(RESERVE_TIME_SHARE * seconds_left, LONGEST_RESERVE_TIME)


def planner_share(left: Amount) -> Amount:
    share = left.scaled(PLANNER_SHARE)
    # With fewer than five steps, a plan would leave none for the work.
    return share.combine(max, Amount(steps=left.steps >= 5))


def split(amount: Amount, weights: Mapping[str, float]) -> dict[str, Amount]:
    """Exclusive shares by weight. What rounding leaves over stays in the pool."""
    total = sum(map(Fraction, weights.values()))
    return {
        name: Amount(*(int(part * Fraction(weight) / total) for part in amount.parts()))
        for name, weight in weights.items()
    }


def loan(shortfall: Amount, pool: Amount, borrowers: int) -> Amount:
    """The shortfall, and in those parts a fair slice more, so as not to borrow on every turn."""
    spare = (pool - shortfall).parts()
    return Amount(
        *(
            short + rest // (2 * borrowers - 1) if short else 0
            for short, rest in zip(shortfall.parts(), spare, strict=True)
        )
    )


def feed(pool: Amount, needs: Sequence[tuple[str, Amount]]) -> dict[str, Amount]:
    """Meet each need in turn, passing over those that no longer fit."""
    fed = {}
    for name, need in needs:
        if not pool.lacks(need):
            fed[name] = need
            pool -= need
    return fed
