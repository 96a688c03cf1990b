"""Who gets how much. docs/budgets.md tells the same rules in words."""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import msgspec

from outlay.money.quote import Need, Quote
from outlay_protocol.budget import NOTHING, Amount, Part

PLANNER_SHARE = 0.15
LARGEST_RESERVE = 0.15
_USUAL_RESERVE = 0.05
_KEPT_FROM_PLANNER = 2 / 3
_FLOOR_SHARE = 0.25
_LEAST_FLOOR = Amount(steps=2, tool_calls=1)
_RESERVE_TIME_SHARE = 0.20
_LONGEST_RESERVE_TIME = 120.0

# Thinking counts as output, and a reply that is cut off is paid for and lost.
LEAST_OUTPUT = 1_024
USEFUL_OUTPUT = 4_096
ROOM_TO_THINK = 32_000
AMPLE_OUTPUT = 48_000
# A lost reply is charged all of `max_tokens`, so some is kept back, and more after each loss.
_RISKED = 0.8
_WARINESS = 4


class Purse(msgspec.Struct, frozen=True):
    """The run's budget, as one worker sees it."""

    unspent: Amount
    held: Amount
    """For the calls that are in flight."""
    kept: Amount
    """The reserve, and the other workers' floors."""
    own: Amount
    """Its share, the pool, and what those who wait for it can spare."""
    rivals: int = 1
    """How many workers could be thinking at once."""
    lost: int = 0
    """The nano-dollars that the run has been charged as a worst case."""

    @property
    def spendable(self) -> Amount:
        return self.unspent.beyond(self.kept)


class Reserve(NamedTuple):
    """What a run keeps back for its end."""

    whole: Amount = NOTHING
    closing: Amount = NOTHING
    """The part of it that writes the answer."""

    @property
    def kept_from_last_words(self) -> Amount:
        """A run whose worker was stopped is not verified, so they may use half of that part."""
        spare = (self.whole - self.closing).scaled(0.5)
        return self.whole - Amount(spare.nano_usd, spare.tokens)


class Appetite(msgspec.Struct, frozen=True):
    """How much output a call has a use for."""

    least: int
    """With less, it isn't made."""
    wanted: int
    """It gets this if the run can afford it, whatever the risk."""
    enough: int
    """It waits for other calls to end rather than go with less."""
    most: int
    ample: int = AMPLE_OUTPUT
    """Past this, it risks only half of its share of the room."""


def lacking(need: Need, purse: Purse) -> Part | None:
    """What the run is short of, even if every worker lends down to its floor."""
    return purse.unspent.lacks(need.worst) or purse.spendable.lacks(need.likely)


def may_go(need: Need, purse: Purse) -> bool:
    """If not, it waits until the workers that still have their shares have had their turn."""
    return not (lacking(need, purse) or purse.own.lacks(need.likely))


def max_tokens(quote: Quote, appetite: Appetite, purse: Purse) -> int | None:
    """None if it should wait for other calls to end. Nothing may be `lacking` for the least."""
    alone = quote.output_within(purse.unspent, purse.kept)
    now = quote.output_within(purse.unspent - purse.held, purse.kept)
    prudent = _RISKED * quote.output_within(
        purse.unspent - Amount(_WARINESS * purse.lost), purse.kept
    )

    wanted = max(appetite.least, min(appetite.wanted, appetite.most, alone))
    enough = max(wanted, min(appetite.enough, appetite.most, prudent))
    there = max(prudent - (alone - now), min(wanted, now))
    if there < enough and purse.held:
        return None
    share = prudent / purse.rivals
    ample = max(enough, min(share, appetite.ample), share / 2)
    return int(max(appetite.least, min(ample, there, appetite.most)))


def floor(share: Amount, free: Amount) -> Amount:
    """What a worker never lends, so that a runaway can't starve it."""
    return share.scaled(_FLOOR_SHARE).combine(max, _LEAST_FLOOR).within(free)


def loan(shortfall: Amount, spare: Amount) -> Amount:
    """The shortfall, and in those parts a slice more, so as not to borrow on every turn."""
    return shortfall.combine(lambda short, has: short and min(has, (3 * short + has) // 4), spare)


def split(amount: Amount, weights: Mapping[str, float]) -> dict[str, Amount]:
    """Shares by weight. What rounding leaves over stays in the pool."""
    total = sum(map(Fraction, weights.values()))
    return {
        name: Amount(*(int(part * Fraction(weight) / total) for part in amount.parts()))
        for name, weight in weights.items()
    }


def reserve(closing: Amount, verifying: Amount, limit: Amount) -> Reserve:
    """What they will cost, unless that would crowd out the work. Verifying gives way first."""

    def cut(cost: Amount, share: float) -> Amount:
        most = limit.scaled(share)
        return cost.within(Amount(most.nano_usd, most.tokens, limit.steps // 2))

    for_closing = cut(closing, LARGEST_RESERVE)
    return Reserve(for_closing.combine(max, cut(closing + verifying, _USUAL_RESERVE)), for_closing)


def reserve_time(seconds_left: float) -> float:
    return min(_RESERVE_TIME_SHARE * seconds_left, _LONGEST_RESERVE_TIME)


def kept_from_planner(left: Amount) -> Amount:
    # With fewer than five steps, a plan would leave none for the work.
    steps = Amount(steps=left.steps if left.steps < 5 else 0)
    return (left - left.scaled(1 - _KEPT_FROM_PLANNER)).combine(max, steps)
