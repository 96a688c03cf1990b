"""Going on with another model."""

import anyio
import pytest

from outlay import Budget
from outlay.testing import Reply, ScriptedModel
from support.rig import ended, job, noting_facts, of_type, run, run_with_events, supervising

pytestmark = pytest.mark.virtual_time
HAIKU, SONNET, OPUS = "claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6"


def failing(work, is_down, **failure):
    return ScriptedModel(lambda q: Reply(**failure) if is_down(q) else noting_facts(work)(q))


async def test_it_takes_the_conversation_along_and_each_call_is_held_at_its_own_price():
    model = failing(job(4), lambda q: q.model == SONNET and q.turn >= 2, status=529)
    result, history = await run_with_events(model, fallback=[OPUS])
    assert (result.answer, result.spent.tool_calls) == ("answer k", 4)
    assert [(use.model, use.spent.steps) for use in result.models] == [(SONNET, 2), (OPUS, 3)]
    assert result.warnings == [f"main went on with {OPUS}, because its model was not answering."]
    assert 10 <= result.spent.seconds < 11
    rates = {c.model: c.held.nano_usd / c.max_tokens for c in of_type(history, "model_called")}
    assert rates[OPUS] > 1.5 * rates[SONNET]


async def test_a_short_outage_is_sat_out():
    ends = anyio.current_time() + 3
    model = failing(job(1), lambda _: anyio.current_time() < ends, status=529)
    assert {use.model for use in (await run(model, fallback=[HAIKU])).models} == {SONNET}


async def test_a_long_wait_that_the_server_asks_for_is_not():
    model = failing(job(1), lambda q: q.model == SONNET, status=429, retry_after=3_600)
    result = await run(model, Budget(deadline=60), fallback=[HAIKU])
    assert (result.answer, result.spent.seconds) == ("answer k", 0)


async def test_a_lost_network_is_no_reason():
    ends = anyio.current_time() + 100
    model = failing(job(1), lambda _: anyio.current_time() < ends, fault="unreachable")
    assert (await run(model, fallback=[HAIKU])).warnings == []


async def test_if_all_are_down_it_goes_on_with_the_first_to_come_back():
    ends = anyio.current_time() + 300
    model = failing(job(1), lambda q: q.model != SONNET or anyio.current_time() < ends, status=529)
    result = await run(model, fallback=[HAIKU, OPUS])
    assert (result.answer, len(model.requests) < 100) == ("answer k", True)


async def test_the_next_run_tries_its_own_model_again():
    down = {SONNET}
    model = failing(job(0), lambda q: q.model in down, status=529)
    async with supervising(model, fallback=[HAIKU]) as supervisor:
        first, second = [await supervisor.run("Do it.") for _ in range(2)]
        down.clear()
        await anyio.sleep(60)
        third = await supervisor.run("Do it.")
    assert [each.models[0].model for each in (first, second, third)] == [HAIKU, HAIKU, SONNET]
    assert second.spent.seconds == 0


@pytest.mark.parametrize(
    ("usd", "fallback", "ending", "models"),
    [
        (0.15, [], ("partial", "usd"), [SONNET]),
        (0.15, [OPUS], ("partial", "usd"), [SONNET]),
        (0.15, [OPUS, HAIKU], ("completed", "done"), [SONNET, HAIKU]),
        (1, [HAIKU], ("completed", "done"), [SONNET]),
    ],
)
async def test_a_cheaper_one_finishes_what_the_money_could_not(usd, fallback, ending, models):
    model = ScriptedModel(noting_facts(job(25, thinking=600)))
    result = await run(model, Budget(usd=usd), fallback=fallback)
    assert (ended(result), [use.model for use in result.models]) == (ending, models)


async def test_another_models_count_of_the_conversation_is_not_trusted():
    def script(request):
        if request.model == SONNET:
            return Reply(status=529) if request.turn else job(2, size=15_000)(request)
        return Reply("Done.", usage={"input_tokens": len(str(request.body))})

    result = await run(ScriptedModel(script, cache=False), task="Long. " * 5_000, fallback=[OPUS])
    assert ended(result) == ("completed", "done")
