"""The money policy's rules, for any purse."""

import msgspec
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from outlay import Budget, Price
from outlay.money import policy
from outlay.money.limits import limits_of
from outlay.money.policy import Appetite, Purse
from outlay.money.prices import Usage, tariff
from outlay.money.quote import Quote
from outlay_protocol.budget import NOTHING, Amount
from support.programs import EXAMPLES

TARIFFS = [
    *map(tariff, ["claude-sonnet-5-6", "claude-haiku-5-5", "claude-opus-5-6"]),
    tariff("free output", Price(5, 0)),
    tariff("free", Price(0, 0)),
]
SONNET, HAIKU, *_, FREE = TARIFFS

amounts = st.builds(
    Amount, st.integers(0, 5 * 10**9), st.integers(0, 10**6), st.integers(0, 50), st.integers(0, 50)
)
fractions = st.sampled_from([0, 0, 0.01, 0.3, 0.9, 1])


def seeded(test):
    return seed(2026)(settings(database=None, deadline=None, max_examples=2 * EXAMPLES)(test))


@st.composite
def calls(draw):
    """A quote, an appetite, and a purse that can pay for the least of it."""
    price, prompt = draw(st.sampled_from(TARIFFS)), draw(st.integers(1, 300_000))
    refund = int(price.worst(prompt, 0, caching=True) * draw(fractions))
    quote = Quote(price, prompt, True, refund)
    wanted, most = draw(st.integers(1, 200_000)), draw(st.integers(1_024, 128_000))
    appetite = Appetite(1_024, wanted, draw(st.sampled_from([4_096, 32_000])), most)
    unspent = quote.worst(appetite.least) + draw(amounts)
    held, kept, own = (unspent.scaled(draw(fractions)) for _ in range(3))
    lost = int(unspent.nano_usd * draw(fractions))
    purse = Purse(unspent, held, kept, own, draw(st.integers(1, 8)), lost)
    assume(not policy.lacking(quote.need(appetite.least), purse))
    return quote, appetite, purse


@seeded
@given(calls())
def test_a_call_that_goes_fits_beside_those_in_flight_and_spares_what_is_kept(call):
    quote, appetite, purse = call
    if output := policy.max_tokens(quote, appetite, purse):
        worst, likely = quote.need(output)
        assert appetite.least <= output <= appetite.most
        assert not (purse.unspent - purse.held).lacks(worst)
        assert not purse.spendable.lacks(likely)


@seeded
@given(calls())
def test_with_nothing_in_flight_a_call_never_waits_and_gets_what_it_wants_if_that_fits(call):
    quote, appetite, purse = call
    purse = msgspec.structs.replace(purse, held=NOTHING)
    output, wanted = policy.max_tokens(quote, appetite, purse), min(appetite.wanted, appetite.most)
    assert output
    assert output >= wanted or policy.lacking(quote.need(output + 1), purse)


@seeded
@given(amounts, amounts)
def test_a_loan_covers_the_shortfall_as_far_as_there_is_any_to_spare(shortfall, spare):
    loan = policy.loan(shortfall, spare)
    assert not spare.lacks(loan)
    assert not loan.lacks(shortfall.within(spare))
    assert all(
        short or not lent for short, lent in zip(shortfall.parts(), loan.parts(), strict=True)
    )


@seeded
@given(amounts, amounts, amounts)
def test_the_reserve_is_no_more_than_its_purpose_costs_and_leaves_most_for_the_work(
    closing, verifying, limit
):
    reserve = policy.reserve(closing, verifying, limit).whole
    assert not (closing + verifying).lacks(reserve)
    assert reserve.nano_usd <= policy.LARGEST_RESERVE * limit.nano_usd
    assert 2 * reserve.steps <= limit.steps


@seeded
@pytest.mark.parametrize("total", [Amount(1_000, 1_000, 100, 100), Amount(10**15, 10**15, 7, 1)])
@given(weights=st.lists(st.floats(1e-300, 1e300), min_size=1, max_size=15))
def test_shares_never_add_up_to_more_than_there_is(total, weights):
    shares = policy.split(total, dict(enumerate(weights)))
    left = total - sum(shares.values(), NOTHING)
    assert all(0 <= part < len(weights) for part in left.parts())


@pytest.mark.parametrize("price", [SONNET, HAIKU])
@pytest.mark.parametrize("usd", [0.05, 1, 1_000])
def test_the_money_runs_out_before_any_limit_that_nobody_stated(price, usd):
    limits = limits_of(Budget(usd=usd), [SONNET, price])
    money, tokens, steps, _ = limits.amount.parts()
    assert steps * price.cost(Usage(cache_read=600, input=30, output=20)) > money
    assert tokens / 1_000 * price.cost(Usage(cache_read=1_000)) > money
    assert limits.seconds * price.cost(Usage(output=11)) > money


def test_stated_limits_stand_and_a_free_model_still_has_some():
    limits = limits_of(Budget(usd=2, steps=5, tokens=9, tool_calls=3, deadline=7), [HAIKU])
    assert (*limits.amount.parts(), limits.seconds) == (2 * 10**9, 9, 5, 3, 7)
    assert limits_of(Budget(usd=1), [FREE]).amount.steps == 5_001
