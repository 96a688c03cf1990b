"""Work that the budget can pay for gets finished, and a run that stops says what it lacked."""

import anyio
import pytest

from outlay import Budget
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    job,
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

pytestmark = [pytest.mark.virtual_time, pytest.mark.slow]

TEAM = {"plan": True, "verify": True}


def team(sizes, after=lambda name: (), **options):
    """Each part takes this many steps."""
    jobs = {name: job(steps, name, **options) for name, steps in sizes.items()}

    def work(request):
        own = [each for name, each in jobs.items() if f"goal: Do part-{name}." in request.opening]
        return own[0](request) if own else None

    plan = [part(name, *after(name)) for name in sizes]
    return ScriptedModel(noting_facts(work), plan=plan, latency=1)


def hub():
    sizes = {"hub": 25} | {f"s{n}": 1 for n in range(8)}
    return team(sizes, lambda name: ["hub"] * (name != "hub"), size=4_000, thinking=600)


def wide():
    return team({f"s{n}": 8 for n in range(15)}, size=500, thinking=100)


def chain():
    return team({"a": 20, "b": 2, "c": 12}, {"a": "", "b": "a", "c": "b"}.get, thinking=900)


def long_conversation():
    return team({"a": 45}, size=8_000, thinking=300)


@pytest.mark.parametrize("model", sweep(["claude-sonnet-5-6", "claude-haiku-5-5"]))
@pytest.mark.parametrize("work", [hub, wide, chain, long_conversation])
async def test_a_job_finishes_when_it_costs_four_fifths_of_its_cap(work, model):
    ample = await run(work(), Budget(usd=100), model=model, **TEAM)
    result = await run(work(), Budget(usd=round(ample.spent.usd / 0.8, 4)), model=model, **TEAM)
    assert (*ended(result), result.spent.tool_calls) == (
        "completed",
        "done",
        ample.spent.tool_calls,
    )


async def test_a_plan_finishes_in_exactly_the_steps_that_it_takes():
    ample = await run(wide(), **TEAM)
    result = await run(wide(), Budget(usd=5, steps=ample.spent.steps), **TEAM)
    assert (*ended(result), result.verified) == ("completed", "done", True)


async def test_those_that_wait_for_a_subtask_lend_to_it_before_any_other_does():
    scripts = by_part(a=job(40), b=job(1), c=job(60))
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a"), part("c", weight=4)], latency=1)
    _, history = await run_with_events(model, Budget(usd=50, steps=180), plan=True)
    assert {event.worker for event in of_type(history, "reclaimed") if event.to_pool} == {"b"}


async def test_a_runaway_leaves_a_floor_to_those_that_wait_for_it():
    scripts = by_part(a=runaway("a", thinking=2_000), b=job(3, "b"), c=job(3, "c"))
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a"), part("c", "a")])
    result = await run(model, Budget(usd=1), plan=True)
    assert [subtask.status for subtask in result.subtasks] == ["partial", "completed", "completed"]
    assert result.spent.usd > 0.9


async def test_floors_that_were_not_needed_go_to_the_one_that_ran_short():
    def work():
        sizes = {"a": 30} | {f"s{n}": 0 for n in range(9)}
        return team(sizes, lambda name: ["a"] * (name != "a"), thinking=3_000)

    ample = await run(work(), Budget(usd=50), plan=True)
    result, history = await run_with_events(
        work(), Budget(usd=round(ample.spent.usd / 0.85, 3)), plan=True
    )
    assert ended(result) == ("completed", "done")
    first, second = of_type(history, "reopened")
    assert (first.workers, len(second.workers)) == (["a"], 9)


@pytest.mark.parametrize("summarises", [True, False])
async def test_a_conversation_too_long_to_hold_for_goes_on_in_a_short_one(summarises):
    work = job(40, size=3_000)
    model = ScriptedModel(
        noting_facts(work)
        if summarises
        else lambda request: work(request) if request.may_call else ""
    )
    result, history = await run_with_events(model, Budget(usd=0.2))
    assert (result.answer, result.spent.tool_calls) == ("answer k", 40)
    shrunk = of_type(history, "compacted")[0]
    assert (shrunk.reason, shrunk.summary.startswith("- lookup")) == ("budget", not summarises)


@pytest.mark.parametrize("size", [1_500, 6_000])
@pytest.mark.parametrize("least", sweep([10, 12, 14, 16]))
async def test_one_that_grows_steadily_is_summarised_in_time_and_never_needs_a_digest(size, least):
    notes = set()
    for cents in range(least, 38, 8):
        model = ScriptedModel(noting_facts(runaway(size=size, thinking=200)))
        _, history = await run_with_events(model, Budget(usd=cents / 100))
        notes |= {event.summary[:12] for event in of_type(history, "compacted")}
    assert notes == {"fact about k"}


@pytest.mark.parametrize(
    "tight",
    [
        Budget(usd=0.3),
        Budget(usd=5, steps=25),
        Budget(usd=5, tool_calls=20),
        Budget(usd=5, tokens=250_000),
        Budget(usd=5, deadline=25),
    ],
)
async def test_a_run_that_stops_says_which_limit_which_worker_and_how_much_more(tight):
    limit = list(tight.stated)[-1]
    model = team({"quick": 2, "long": 32}, thinking=1_000)
    async with supervising(model, plan=True) as supervisor:
        first = await supervisor.run("Do it.", tight)
        short = first.shortfall
        assert (first.stop_reason, short.limit, short.worker) == (limit, limit, "long")
        assert "The first to run short was long. About " in first.answer
        assert short.more < 3 * tight.stated[limit]
        total = type(tight.stated[limit])(round(tight.stated[limit] + short.more, 9))
        assert f" {total:g}" in first.resume_command
        result = await supervisor.resume(first.run_id, {limit: total})
    assert (*ended(result), result.shortfall) == ("completed", "done", None)


async def test_slow_tools_do_not_meet_a_deadline_that_nobody_stated():
    model = ScriptedModel([*(call("nap", seconds=900 + n) for n in range(24)), "done"])
    assert (await run(model, Budget(usd=0.3))).answer == "done"


async def test_a_resume_starts_an_unstated_deadline_afresh():
    down = [Reply(status=429, retry_after=3_000)]
    async with supervising(
        ScriptedModel(lambda request: down[0] if down else "done")
    ) as supervisor:
        first = await supervisor.run("Do it.")
        assert (first.stop_reason, first.spent.seconds > 80_000) == ("deadline", True)
        down.clear()
        assert (await supervisor.resume(first.run_id)).answer == "done"


async def test_a_worker_does_not_wait_out_its_time_behind_anothers_slow_tool():
    scripts = by_part(a=job(30, thinking=1_200), b=[call("nap", seconds=600), "b"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b", weight=6)], latency=12)
    result = await run(model, Budget(usd=1.5, deadline=850), plan=True)
    assert ended(result) == ("completed", "done")


async def test_finished_parts_stay_so_while_what_they_built_on_stays_partial():
    model = team({"a": 900, "b": 1}, {"a": "", "b": "a"}.get, thinking=1_000)
    async with supervising(model, plan=True) as supervisor:
        first = await supervisor.run("Do it.", Budget(usd=0.5))
        again = await supervisor.resume(first.run_id, {"usd": 0.7})
    assert (first.unfinished, again.unfinished, again.spent.usd > 0.6) == (["a"], ["a"], True)
    assert len(requests_of(model, "b")) == 2


async def test_a_child_whose_parent_awaits_its_inputs_again_keeps_nobody_waiting():
    scripts = by_part(a=runaway("a"), b=[call("delegate", goal="Help."), "b"])
    model = ScriptedModel(
        scripts | {"Help": call("nap", seconds=9_000)}, plan=[part("a"), part("b", "a")]
    )
    async with supervising(model, plan=True) as supervisor:
        handle = await supervisor.start("Do it.", Budget(usd=5, steps=60))
        await anyio.sleep(10)
        handle.cancel()
        assert handle.state.workers["b/1"].activity == "nap"
        await handle.result()
        handle = await supervisor.reopen(handle.id, {"steps": 90})
        await anyio.sleep(10)
        assert handle.state.workers["a"].outcome.stop_reason == "steps"
        handle.cancel()


async def test_the_limit_that_is_named_is_the_one_that_keeps_a_short_conversation_from_going_on():
    model = ScriptedModel([call("lookup", query="a", size=30_000), Reply("never")])
    result = await run(model, Budget(usd=0.055, steps=3))
    assert ended(result) == ("partial", "steps")


@pytest.mark.parametrize("more", [None, {"usd": 0.3001}, {"steps": 9_000}, {"deadline": 9e4}])
async def test_a_resume_that_can_get_no_further_says_so_and_spends_nothing(more):
    model = team({"quick": 2, "long": 90}, thinking=1_000)
    async with supervising(model, **TEAM) as supervisor:
        first = await supervisor.run("Do it.", Budget(usd=0.3))
        billed = model.usd
        again = await supervisor.resume(first.run_id, more)
        assert (*ended(again), again.answer, model.usd) == ("partial", "usd", first.answer, billed)
        assert "could get no further" in again.error
        assert (await supervisor.resume(first.run_id, {"usd": 5})).status == "completed"
    assert len(requests_of(model, "quick")) == 3
