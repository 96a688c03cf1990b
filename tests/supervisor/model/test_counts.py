"""No report makes a call cheaper than it provably was, or much dearer than its known side."""

import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from genai_prices import data_snapshot, types

from outlay import Budget
from outlay.testing import Reply, ScriptedModel
from support.relay import Relay, reporting
from support.rig import (
    ended,
    job,
    noting_facts,
    of_type,
    run,
    run_with_events,
    runaway,
    supervising,
)

pytestmark = pytest.mark.virtual_time

PROMPT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
NO_COUNTS = [0, None, -5, 1, "many", [3], 5_000_000, 10**12]


def output_as(value):
    return lambda usage: usage | {"output_tokens": value, "output_tokens_details": None}


def prompt_as(value):
    return lambda usage: usage | dict.fromkeys(PROMPT_FIELDS, value) | {"cache_creation": None}


def talkative(request):
    calls = [("lookup", {"query": f"{request.turn} {len(request.opening)}"})]
    return Reply("Many words are said. " * 20, calls, thinking=request.max_tokens // 2)


@pytest.mark.parametrize("value", NO_COUNTS)
async def test_output_that_cannot_be_true_is_charged_at_its_bound(value):
    model = Relay(ScriptedModel(talkative), reporting(output_as(value), output_as(value)))
    result, history = await run_with_events(model, Budget(usd=1))
    assert ended(result) == ("partial", "usd")
    held, paid = of_type(history, "model_called")[0], of_type(history, "model_replied")[0]
    assert paid.unconfirmed == held.max_tokens * 10_000 < paid.cost.nano_usd
    assert (paid.usage.output, paid.usage.prompt > 0) == (0, True)


@pytest.mark.parametrize("value", NO_COUNTS)
async def test_a_prompt_that_cannot_be_true_is_charged_at_its_bound_and_no_more(value):
    model = Relay(ScriptedModel({"Do": job(6)}), reporting(prompt_as(value), prompt_as(value)))
    result = await run(model, Budget(usd=1))
    assert ended(result) == ("completed", "done")
    assert 0 < result.spent.unconfirmed_usd < result.spent.usd < 0.15


async def test_a_runaway_behind_a_gateway_that_counts_nothing_stays_under_the_cap():
    script = noting_facts(runaway(size=9_000, thinking=900))
    model = Relay(ScriptedModel(script), reporting(lambda usage: {}, lambda usage: None))
    assert ended(await run(model, Budget(usd=1))) == ("partial", "usd")


async def test_output_below_its_own_thinking_is_not_believed():
    model = Relay(
        ScriptedModel([Reply("ok", thinking=3_000)]),
        reporting(end=lambda usage: usage | {"output_tokens": 9}),
    )
    assert (await run(model)).spent.unconfirmed_usd > 0.03


@pytest.mark.parametrize("thinking", [3_000, 8_000])
async def test_thinking_that_the_next_prompt_shows_to_be_uncounted_stops_the_run(thinking):
    model = Relay(ScriptedModel({"Do": runaway(thinking=thinking)}), reporting(end=output_as(20)))
    async with supervising(model) as supervisor:
        result = await supervisor.run("Do it.", Budget(usd=1))
    assert (*ended(result), model.calls) == ("partial", "error", 2)
    assert "leaves the model's thinking out" in result.error
    assert result.spent.usd > 0.7 * thinking * 10 / 10**6


@pytest.mark.parametrize("count", [1, 2_000])
async def test_a_think_that_was_cut_at_its_limit_is_charged_that_limit(count):
    model = Relay(ScriptedModel([Reply(thinking=10**6)]), reporting(end=output_as(count)))
    result = await run(model, Budget(usd=1))
    assert result.spent.usd == pytest.approx(model.usd)


async def test_the_count_at_the_start_is_not_taken_for_the_whole_output():
    model = Relay(ScriptedModel([Reply("ok", thinking=3_000)]), reporting(end=lambda usage: {}))
    assert (await run(model)).spent.unconfirmed_usd > 0.03


@pytest.mark.parametrize("side", ["start", "end"])
async def test_a_prompt_that_is_counted_at_only_one_end_is_charged_exactly(side):
    seen = {}

    def start(usage):
        seen.update({name: usage[name] for name in PROMPT_FIELDS})
        return usage if side == "start" else prompt_as(0)(usage)

    def end(usage):
        return usage | seen if side == "end" else prompt_as(0)(usage)

    model = Relay(ScriptedModel({"Do": job(4, size=4_000)}), reporting(start, end))
    result = await run(model)
    assert (result.spent.usd, result.spent.unconfirmed_usd) == (pytest.approx(model.usd), 0)


async def test_cached_tokens_that_are_counted_twice_do_not_stop_the_run():
    def twice(usage):
        return usage | {"input_tokens": sum(usage.get(name) or 0 for name in PROMPT_FIELDS)}

    model = Relay(ScriptedModel({"Do": job(12, size=4_000)}), reporting(twice, twice))
    async with supervising(model) as supervisor:
        result = await supervisor.run("Do it.", Budget(usd=5))
    assert ended(result) == ("completed", "done")
    assert model.usd <= result.spent.usd


class TestPricesThatChange:
    MIDNIGHT = datetime(2031, 3, 1, tzinfo=UTC)

    @pytest.fixture
    def clock(self, monkeypatch):
        """A price list in which the default model costs three times as much from midnight on."""

        def price(times):
            return types.ModelPrice(input_mtok=Decimal(times), output_mtok=Decimal(5 * times))

        snapshot = data_snapshot.get_snapshot()
        _, listed = snapshot.find_provider_model("claude-sonnet-5-6", None, "anthropic", None)
        later = types.StartDateConstraint(self.MIDNIGHT.date())
        prices = [
            types.ConditionalPrice(prices=price(1)),
            types.ConditionalPrice(later, prices=price(3)),
        ]
        monkeypatch.setattr(listed, "prices", prices)
        now = [self.MIDNIGHT.timestamp() - 86_400]
        monkeypatch.setattr(time, "time", lambda: now[0])
        return now

    async def test_a_supervisor_that_stays_open_pays_the_new_price(self, clock):
        async with supervising(ScriptedModel(cache=False)) as supervisor:
            before = await supervisor.run("Do it.")
            clock[0] += 2 * 86_400
            after = await supervisor.run("Do it.")
        assert after.spent.usd == pytest.approx(3 * before.spent.usd, rel=0.02)

    async def test_a_call_that_spans_the_change_is_held_and_charged_at_the_dearer(self, clock):
        def script(request):
            clock[0] += 120
            return Reply("done", thinking=request.max_tokens - 50)

        clock[0] = self.MIDNIGHT.timestamp() - 60
        model = ScriptedModel(script, cache=False, price=(3, 15))
        result = await run(model, Budget(usd=0.2))
        assert (result.answer, result.spent.usd) == ("done", pytest.approx(model.usd))
