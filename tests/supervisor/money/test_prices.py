import genai_prices
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from outlay import Price, UsageError
from outlay.money.prices import Usage, tariff

MODELS = ["claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6", "claude-sonnet-4-5"]
counts = st.integers(0, 150_000)


def test_each_cache_lifetime_has_its_own_price_and_is_counted_once():
    reported = {
        "input_tokens": 0,
        "cache_read_input_tokens": 100_000,
        "cache_creation_input_tokens": 200_000,
        "cache_creation": {
            "ephemeral_5m_input_tokens": 100_000,
            "ephemeral_1h_input_tokens": 100_000,
        },
    }
    assert tariff("claude-sonnet-4-6").cost(Usage.reported(reported)) == 1_005_000_000


def test_usage_may_lack_the_cache_fields():
    reported = {"input_tokens": 7, "output_tokens": 2, "cache_creation_input_tokens": None}
    assert Usage.reported(reported) == Usage(input=7, output=2)


def test_a_long_prompt_reprices_the_whole_request():
    haiku = tariff("claude-haiku-5-5")
    assert haiku.cost(Usage(input=100_000, output=10)) == 10_005_000
    assert haiku.cost(Usage(input=100_000, cache_read=1, output=10)) == 50_025_050


def test_a_pinned_region_costs_a_tenth_more():
    sonnet = tariff("claude-sonnet-5-6")
    costs = [
        sonnet.cost(Usage.reported({"input_tokens": 1_000, "inference_geo": geo}))
        for geo in ("global", "us")
    ]
    assert costs == [2_000_000, 2_200_000]


def test_a_stated_price_assumes_no_discount_on_cache_reads():
    usage = Usage(input=1_000, output=1_000, cache_write=1_000, cache_read=1_000)
    assert tariff("mine", Price(2, 10)).cost(usage) == 16_500_000
    assert tariff("mine", Price(2, 10, cache_read=0.2)).cost(usage) == 14_700_000


@pytest.mark.parametrize("model", ["claude-sonet-5-6", "claude-sonnet-9", ""])
def test_a_model_with_no_price_is_refused(model):
    with pytest.raises(UsageError, match="--price"):
        tariff(model)


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "2"])
def test_a_price_must_be_a_number(rate):
    with pytest.raises(UsageError, match="price"):
        Price(rate, 1)


@seed(2026)
@settings(database=None, deadline=None)
@given(model=st.sampled_from(MODELS), parts=st.tuples(counts, counts, counts, counts, counts))
def test_costs_agree_with_the_price_library(model, parts):
    usage = Usage(*parts)
    theirs = genai_prices.Usage(
        input_tokens=usage.prompt,
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write + usage.cache_write_1h,
        cache_write_1h_tokens=usage.cache_write_1h,
    )
    expected = genai_prices.calc_price(theirs, model, provider_id="anthropic").total_price
    assert tariff(model).cost(usage) == expected * 10**9


@seed(2026)
@settings(database=None, deadline=None)
@given(
    model=st.sampled_from(MODELS),
    parts=st.tuples(counts, counts, counts, counts),
    regional=st.booleans(),
    slack=counts,
)
def test_no_call_costs_more_than_its_worst_case(model, parts, regional, slack):
    prices, usage = tariff(model), Usage(*parts, regional=regional)
    worst = prices.worst(usage.prompt + slack, usage.output, caching=True)
    assert prices.cost(usage) <= worst
    assert prices.affordable_output(worst, usage.prompt + slack, caching=True) == usage.output
