"""A long conversation is read from the cache, by summaries and after long waits too."""

import anyio
import pytest

from outlay import Budget, Decision
from outlay.testing import Reply, ScriptedModel, call
from support.relay import Relay, refusing
from support.rig import (
    ended,
    job,
    long_job,
    lookup,
    nap,
    of_type,
    recorded,
    run,
    run_with_events,
    runaway,
)

pytestmark = pytest.mark.virtual_time

READING = [call("lookup", query=str(n), size=15_000) for n in range(6)]


def usages(history, purpose):
    holds = {hold.seq for hold in of_type(history, "model_called") if hold.purpose == purpose}
    return [reply.usage for reply in of_type(history, "model_replied") if reply.hold in holds]


async def test_a_wrap_up_reads_the_history_from_the_cache():
    model = ScriptedModel({"Do": runaway(size=9_000)})
    _, history = await run_with_events(model, Budget(usd=5, steps=12))
    (usage,) = usages(history, "wrap_up")
    assert (usage.cache_read > 0.85 * usage.prompt, usage.cache_write) == (True, 0)


async def test_so_does_a_summary():
    model = ScriptedModel(long_job(20, size=9_000))
    _, history = await run_with_events(model, context_window=50_000)
    (usage,) = usages(history, "summary")
    assert (usage.cache_read > 0.85 * usage.prompt, usage.cache_write) == (True, 0)


async def test_a_model_that_calls_a_tool_all_the_same_is_then_forbidden_to():
    work = runaway(size=9_000, thinking=20)
    model = ScriptedModel(lambda request: work(request) if request.can_call else "Last words.")
    result = await run(model, Budget(usd=5, tool_calls=4))
    assert (result.answer.startswith("Last words."), result.spent.tool_calls) == (True, 4)
    choices = [request.body.get("tool_choice") for request in model.requests[-2:]]
    assert choices == [None, {"type": "none"}]


async def test_nothing_is_summarised_when_the_opening_is_what_fills_the_window():
    model = ScriptedModel({"Do": job(12)})
    task = "Do this. " + "Mind the long brief. " * 2_500
    result, history = await run_with_events(model, task=task, context_window=20_000)
    assert (result.answer, usages(history, "summary")) == ("answer k", [])


@pytest.mark.parametrize("wait", ["tool", "child", "person"])
async def test_the_cache_is_kept_alive_across_a_long_wait(wait):
    async def approver(request):
        await anyio.sleep(1_000)
        return Decision(True)

    send, _ = recorded("send", "irreversible")
    slow = {
        "tool": call("nap", seconds=1_000),
        "child": call("delegate", goal="Rest."),
        "person": call("send", text="it"),
    }
    scripts = {"Do": [*READING, slow[wait], "done"], "Rest": [call("nap", seconds=1_000), "ok"]}
    model = ScriptedModel(scripts)
    result, history = await run_with_events(model, tools=[lookup, nap, send], approver=approver)
    last = usages(history, "work")[-1]
    assert (result.answer, last.cache_read > 0.95 * last.prompt) == ("done", True)
    renewals = [usage for usage in usages(history, "renewal") if usage.prompt > 20_000]
    assert [usage.cache_read == usage.prompt for usage in renewals] == [True] * 3


async def test_it_is_let_go_once_keeping_it_would_cost_too_much():
    def costs(seconds):
        return ScriptedModel([*READING, call("nap", seconds=seconds), "done"])

    brief, endless = costs(1), costs(9_000)
    await run(brief)
    _, history = await run_with_events(endless)
    miss = usages(history, "work")[-1].cache_write * (2.5 - 0.1) / 10**6
    assert endless.renewals > 3
    assert miss < endless.usd - brief.usd < 1.55 * miss


async def test_a_renewal_that_is_refused_is_tried_again_in_time():
    def busy_once(body):
        first = body["max_tokens"] == 1 and model.bodies.count(body) == 1
        return refusing(529, "Overloaded") if first else None

    script = [*READING, call("nap", seconds=400), "done"]
    model = Relay(ScriptedModel(script), intercept=busy_once)
    _, history = await run_with_events(model)
    last = usages(history, "work")[-1]
    assert (model.renewals, last.cache_read > 0.95 * last.prompt) == (1, True)


@pytest.mark.parametrize(
    ("cache", "limits"), [(False, {}), (True, {"steps": 100}), (True, {"tokens": 10**6})]
)
async def test_nothing_is_renewed_with_no_cache_or_at_the_cost_of_a_scarcer_limit(cache, limits):
    model = ScriptedModel([*READING, call("nap", seconds=1_000), Reply("done")], cache=cache)
    result = await run(model, Budget(usd=5, **limits))
    assert (*ended(result), model.renewals) == ("completed", "done", 0)
