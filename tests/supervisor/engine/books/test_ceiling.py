"""The bill never passes the budget. `run` checks that against the model's own bill each time."""

import itertools

import anyio
import pytest

from outlay import Budget, Price, UsageError, tool
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    job,
    lookup,
    noting_facts,
    of_type,
    part,
    requests_of,
    run,
    run_with_events,
    runaway,
    supervising,
)
from support.sweeps import sweep

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("usd", [0.05, 0.25, 1])
async def test_a_runaway_stops_under_the_cap_with_what_it_found(usd, cache):
    model = ScriptedModel(noting_facts(runaway(size=6_000, thinking=600)), cache=cache)
    result = await run(model, Budget(usd=usd, steps=5_000))
    assert ended(result) == ("partial", "usd")
    assert "fact about k" in result.answer
    assert model.usd > 0.4 * usd
    total = round(usd + result.shortfall.more, 9)
    assert result.resume_command == f"outlay resume {result.run_id} --usd {total:g}"


async def test_a_model_that_uses_all_its_output_stays_under_the_cap():
    def greedy(request):
        arguments = {"query": str(request.turn)}
        return Reply(calls=[("lookup", arguments)], thinking=request.max_tokens - 60)

    model = ScriptedModel({"Do": greedy})
    assert ended(await run(model, Budget(usd=0.25))) == ("partial", "usd")
    assert model.calls > 2


@pytest.mark.parametrize("text", ["漢字", "🙂", "\x01", "a b"])
async def test_input_is_bounded_by_its_bytes_whatever_the_script(text):
    @tool(effect="read")
    async def page(number: int) -> str:
        """Read a page."""
        return f"{number}{text * 50_000}"

    numbers = itertools.count()
    model = ScriptedModel({"Do": lambda request: call("page", number=next(numbers))})
    result, history = await run_with_events(model, Budget(usd=0.3), tools=[page])
    assert ended(result) == ("partial", "usd")
    for held, replied in zip(
        of_type(history, "model_called"), of_type(history, "model_replied"), strict=True
    ):
        assert replied.usage.prompt <= held.held.tokens - held.max_tokens


async def test_the_cap_holds_across_a_price_tier():
    model = ScriptedModel({"Do": runaway(thinking=24_000)})
    result, history = await run_with_events(model, Budget(usd=0.5), model="claude-haiku-5-5")
    assert ended(result) == ("partial", "usd")
    assert max(event.usage.prompt for event in of_type(history, "model_replied")) > 100_000


async def test_the_cap_holds_under_a_regional_surcharge_that_nobody_asked_for():
    def regional(request):
        arguments = {"query": str(request.turn), "size": 9_000}
        thinking, usage = request.max_tokens - 60, {"inference_geo": "us"}
        return Reply(calls=[("lookup", arguments)], thinking=thinking, usage=usage)

    result = await run(ScriptedModel({"Do": regional}, cache=False), Budget(usd=0.5))
    assert ended(result) == ("partial", "usd")


async def test_the_token_limit_counts_cached_input_too():
    model = ScriptedModel({"Do": runaway(size=6_000)})
    assert ended(await run(model, Budget(usd=5, tokens=150_000))) == ("partial", "tokens")
    assert model.tokens > 100_000


async def test_a_worker_out_of_steps_still_reports_its_facts():
    model = ScriptedModel({"Do": runaway()})
    result = await run(model, Budget(steps=5))
    assert ended(result) == ("partial", "steps")
    assert model.calls == 5
    assert not model.requests[-1].may_call
    assert model.requests[-1].body["tools"] == model.requests[0].body["tools"]
    assert "fact about k 3" in result.answer
    assert "the steps ran out" in result.answer
    assert result.unfinished == ["main"]


async def test_with_no_call_left_code_writes_the_answer():
    model = ScriptedModel({"Do": runaway()})
    result = await run(model, Budget(steps=1))
    assert (*ended(result), model.calls) == ("partial", "steps", 1)
    assert "fact about k 0" in result.answer


async def test_a_wrap_up_that_is_too_dear_is_made_from_a_digest():
    model = ScriptedModel({"Do": runaway(size=12_000, thinking=3_000)})
    await run(model, Budget(usd=0.6, tokens=60_000))
    last = model.requests[-1]
    assert not last.tools
    assert len(last.messages) == 1
    assert "fact about k" in last.opening


async def test_a_parallel_batch_stops_at_the_last_tool_call():
    many = Reply(calls=[("lookup", {"query": str(n)}) for n in range(7)])
    model = ScriptedModel([many])
    result = await run(model, Budget(tool_calls=4))
    assert (*ended(result), result.spent.tool_calls) == ("partial", "tool_calls", 4)
    assert [r["status"] for r in model.requests[-1].results] == ["success"] * 4 + ["error"] * 3


@pytest.mark.parametrize("slow", [call("nap", seconds=9_000), Reply("late", delay=9_000)])
async def test_the_deadline_leaves_time_to_wrap_up(slow):
    model = ScriptedModel([call("lookup", query="first"), slow], latency=3)
    began = anyio.current_time()
    result = await run(model, Budget(deadline=100))
    assert ended(result) == ("partial", "deadline")
    assert 80 <= anyio.current_time() - began <= 100
    assert not model.requests[-1].may_call
    assert "fact about first" in result.answer


@pytest.mark.parametrize("size", sweep([6_000, 6_300, 6_600]))
@pytest.mark.slow
async def test_parallel_runaways_each_get_their_share(size):
    names = [f"s{n}" for n in range(8)]
    scripts = by_part(**{name: runaway(name, size=size, thinking=600) for name in names})
    model = ScriptedModel(scripts, plan=[part(name) for name in names], latency=1)
    result = await run(model, Budget(usd=2, steps=2_000), plan=True, workers=8)
    assert ended(result) == ("partial", "usd")
    assert min(subtask.spent.usd for subtask in result.subtasks) > 0.1
    assert not model.requests[-1].tools, "the reserve pays for a closing call"


async def test_a_runaway_cannot_starve_a_subtask_that_has_yet_to_start():
    scripts = by_part(a=runaway("a", thinking=1_500), b=job(25, "b"))
    model = ScriptedModel(scripts, plan=[part("a"), part("b")])
    result = await run(model, Budget(usd=1, steps=2_000), plan=True, workers=1)
    assert [subtask.status for subtask in result.subtasks] == ["partial", "completed"]


async def test_what_one_worker_leaves_goes_to_one_that_needs_it():
    sizes = {f"s{n}": 40 if n in (1, 6) else 2 for n in range(8)}

    def skewed():
        scripts = by_part(**{k: job(n, k, size=1_500, thinking=200) for k, n in sizes.items()})
        return ScriptedModel(scripts, plan=[part(name) for name in sizes], latency=1)

    ample = await run(skewed(), Budget(usd=50), plan=True, workers=8)
    tight = Budget(usd=round(ample.spent.usd / 0.78, 3), steps=2_000)
    result = await run(skewed(), tight, plan=True, workers=8)
    assert ended(result) == ("completed", "done")
    for each in result.subtasks:
        assert (each.spent.usd > each.allocated.usd) == (sizes[each.id] == 40)
        came_in = each.allocated.usd + each.borrowed.usd
        assert came_in == pytest.approx(each.spent.usd + each.reclaimed.usd)


async def test_shares_too_small_for_one_call_are_pooled():
    names = [f"s{n}" for n in range(12)]
    model = ScriptedModel(by_part(**{n: job(1, n) for n in names}), plan=[part(n) for n in names])
    result = await run(model, Budget(usd=0.15), plan=True)
    assert ended(result) == ("completed", "done")


async def test_a_worker_that_waits_for_money_gives_up_its_slot():
    order = []

    def first_is_long(request):
        order.append(request.opening[19])
        return job(12 if order[-1] == order[0] else 1)(request)

    model = ScriptedModel(by_part(a=first_is_long, b=first_is_long), plan=[part("a"), part("b")])
    result, history = await run_with_events(model, Budget(steps=20), plan=True, workers=1)
    assert ended(result) == ("completed", "done")
    assert [(e.worker, e.on) for e in of_type(history, "waiting")] == [(order[0], "budget")]
    assert [name == order[0] for name in order] == [True] * 9 + [False] * 2 + [True] * 4


async def test_a_server_that_reports_more_than_was_held_stops_the_run():
    inflated = Reply(calls=[("lookup", {"query": "b"})], usage={"input_tokens": 900_000})
    model = ScriptedModel([call("lookup", query="a"), inflated, "never"])
    async with supervising(model) as supervisor:
        result = await supervisor.run("Do it.", Budget(usd=1))
    assert (*ended(result), model.calls) == ("partial", "error", 2)
    assert result.spent.usd == pytest.approx(model.usd)
    assert "reported more" in result.error


@pytest.mark.parametrize(
    ("budget", "options", "complaint"),
    [
        (Budget(), {"model": "claude-sonet-5-6"}, "--price"),
        (Budget(), {"worker_model": "brand-new"}, "--price"),
        (Budget(usd=0.001), {}, "at least --usd 0.0"),
        (Budget(tokens=100), {}, "at least --tokens"),
    ],
)
async def test_a_run_that_cannot_be_paid_for_is_refused_before_any_call(budget, options, complaint):
    model = ScriptedModel()
    async with supervising(model) as supervisor:
        with pytest.raises(UsageError, match=complaint):
            await supervisor.run("Do it.", budget, **options)
        assert not await supervisor.journal.runs()
    assert not model.requests


async def test_the_least_budget_that_the_error_names_is_enough():
    async with supervising(ScriptedModel(), tools=[lookup]) as supervisor:
        with pytest.raises(UsageError) as refusal:
            await supervisor.run("Do it.", Budget(usd=0.001))
        enough = float(str(refusal.value).rpartition(" ")[2].rstrip("."))
        result = await supervisor.run("Do it.", Budget(usd=enough), plan=True, verify=True)
    assert ended(result) == ("completed", "done")


async def test_a_stated_price_is_charged():
    model = ScriptedModel({"Do": job(3, size=4_000)}, price=(7, 21))
    result = await run(model, model="local", prices={"local": Price(7, 21, 0.7)})
    assert result.spent.usd == pytest.approx(model.usd)


async def test_workers_may_use_a_cheaper_model_and_a_set_effort():
    model = ScriptedModel(by_part(a=job(1), b=job(1)), plan=[part("a"), part("b")])
    await run(model, plan=True, verify=True, worker_model="claude-haiku-5-5", effort="low")
    workers = requests_of(model, "a") + requests_of(model, "b")
    assert {request.model for request in workers} == {"claude-haiku-5-5"}
    assert [r.model for r in model.requests if r not in workers] == ["claude-sonnet-5-6"] * 3
    assert all(request.body["output_config"] == {"effort": "low"} for request in model.requests)
