"""Duplicates, retries, polling and loops, as a model meets them."""

import itertools

import anyio
import pytest

from outlay import Budget, RateLimited, Stale, Unavailable, tool
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    lookup,
    nap,
    of_type,
    part,
    recorded,
    run,
    run_with_events,
)

pytestmark = pytest.mark.virtual_time

BLOCKED = "duplicate_call_blocked"


async def statuses(replies, *tools):
    model = ScriptedModel([*replies, "done"])
    await run(model, tools=[lookup, nap, *tools])
    return [result["status"] for result in model.requests[-1].results]


def others(count):
    return [call("lookup", query=f"other {n}") for n in range(count)]


async def test_a_duplicate_does_not_run_whatever_the_order_of_its_keys():
    model = ScriptedModel(
        [
            call("lookup", query="a", size=100),
            call("lookup", size=100, query="a"),
            call("lookup", query="a"),
            "done",
        ]
    )
    result = await run(model)
    blocked = model.requests[-1].results[1]
    assert (blocked["status"], blocked["retryable"], result.spent.tool_calls) == (BLOCKED, False, 1)


async def test_only_the_last_five_calls_count():
    first = call("lookup", query="a")
    assert (await statuses([first, *others(4), first]))[-1] == BLOCKED
    assert (await statuses([first, *others(5), first]))[-1] == "success"


async def test_duplicates_in_one_reply_run_once():
    assert await statuses([Reply(calls=[("lookup", {"query": "a"})] * 2)]) == ["success", BLOCKED]


async def test_a_normaliser_says_which_calls_mean_the_same():
    search, _ = recorded("search", "read", normalise=lambda call: sorted(call.text.split()))
    replies = [call("search", text="red car"), call("search", text="car red")]
    assert await statuses(replies, search) == ["success", BLOCKED]


async def test_a_test_is_run_again_after_each_different_edit():
    (edit, _), (test, tested) = recorded("edit"), recorded("test", "read")
    replies = [
        r for n in range(5) for r in (call("edit", text=f"try {n}"), call("test", text="all"))
    ]
    assert await statuses(replies, edit, test) == ["success"] * 10
    assert len(tested) == 5


async def test_the_same_edit_with_the_same_failure_is_caught():
    (edit, edits), (test, _) = recorded("edit"), recorded("test", "read")
    turns = [call("edit", text="same"), call("test", text="all")]
    model = ScriptedModel({"Do": lambda request: turns[request.turn % 2]})
    assert ended(await run(model, tools=[edit, test])) == ("partial", "stuck")
    assert (edits, model.calls < 15) == (["same"], True)


async def test_another_workers_change_makes_a_repeat_worthwhile():
    edit, _ = recorded("edit")
    look = call("lookup", query="a")
    scripts = by_part(
        a=[look, call("nap", seconds=5), look, look, "a"],
        b=[call("nap", seconds=1), call("edit", text="x"), "b"],
    )
    model = ScriptedModel(scripts, plan=[part("a"), part("b")])
    await run(model, plan=True, tools=[lookup, nap, edit])
    assert [r["status"] for r in model.requests[-2].results] == ["success"] * 3 + [BLOCKED]


async def test_a_refused_stale_edit_allows_reading_again():
    def outdated(context, call):
        raise Stale("It changed.")

    edit, _ = recorded("edit", preview=outdated)
    look = call("lookup", query="a")
    assert await statuses([look, call("edit", text="x"), look], edit) == [
        "success",
        "error",
        "success",
    ]


async def test_code_enforces_the_wait_and_the_number_of_retries():
    times = []

    @tool(effect="read")
    async def search(text: str) -> str:
        """Search."""
        times.append(anyio.current_time())
        raise RateLimited("Slow down.", retry_after=20, max_retries=2)

    model = ScriptedModel([call("search", text="a")] * 4 + [call("search", text="b"), "done"])
    await run(model, tools=[search])
    results = model.requests[-1].results
    assert [time - times[0] for time in times] == [0, 20, 40, 60]
    assert [(r["retryable"], r.get("max_retries_remaining")) for r in results[:4]] == [
        (True, 2),
        (True, 1),
        (False, 0),
        (False, None),
    ]
    assert (results[0]["retry_after_ms"], results[3]["status"]) == (20_000, BLOCKED)


async def test_a_long_allowance_of_retries_is_not_taken_for_a_loop():
    tries = []

    @tool
    async def upload(text: str) -> str:
        """Upload."""
        tries.append(text)
        if len(tries) < 8:
            raise Unavailable("Down.", max_retries=10)
        return "stored"

    assert await statuses([call("upload", text="a")] * 8, upload) == ["error"] * 7 + ["success"]


async def test_a_wait_longer_than_the_time_left_is_refused():
    @tool(effect="read")
    async def search(text: str) -> str:
        """Search."""
        raise RateLimited("Tomorrow.", retry_after=86_400)

    model = ScriptedModel([call("search", text="a")] * 2 + ["done"])
    assert (await run(model, tools=[search])).spent.seconds < 1
    assert "longer than the time left" in model.requests[-1].last_results[0]["error_message"]


def polling(done_after):
    times = []

    @tool(effect="read", poll=True)
    async def job_status(job: int) -> str:
        """Say how the job is."""
        times.append(anyio.current_time())
        return "done" if len(times) > done_after else "running"

    def script(request):
        return (
            "over"
            if request.results and request.results[-1]["data"] == "done"
            else call("job_status", job=7)
        )

    return job_status, times, ScriptedModel({"Do": script})


async def test_polling_backs_off_and_is_not_taken_for_a_loop():
    job_status, times, model = polling(done_after=10)
    result, history = await run_with_events(model, tools=[job_status])
    assert (result.answer, of_type(history, "noted")) == ("over", [])
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert waits == pytest.approx([0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 30])


async def test_polling_without_end_is_warned_and_then_stopped():
    job_status, times, model = polling(done_after=10**9)
    assert (*ended(await run(model, tools=[job_status])), len(times)) == ("partial", "stuck", 21)
    assert any("seem stuck" in note for note in model.requests[-2].notes)


@pytest.mark.parametrize(("period", "most"), [(1, 7), (2, 12), (3, 15), (7, 25)])
async def test_a_cycle_is_warned_and_then_stopped_with_what_it_found(period, most):
    model = ScriptedModel({"Do": lambda request: call("lookup", query=f"q{request.turn % period}")})
    result = await run(model)
    assert ended(result) == ("partial", "stuck")
    assert model.calls <= most
    assert any("seem stuck" in note for r in model.requests if r.may_call for note in r.notes)
    assert result.subtasks[0].reclaimed.usd > 4


async def test_a_worker_that_heeds_the_warning_carries_on():
    flood = Reply(calls=[("lookup", {"query": "a"})] * 12)
    result = await run(ScriptedModel([flood, *others(6), "done"]))
    assert ended(result) == ("completed", "done")


async def test_reads_run_together_and_changes_in_order():
    edit, edits = recorded("edit", seconds=10)
    naps = [("nap", {"seconds": 10 + n}) for n in range(3)]
    changes = [("edit", {"text": text}) for text in "abc"]
    model = ScriptedModel([Reply(calls=[*naps, *changes, ("nap", {"seconds": 5})]), "done"])
    result = await run(model, Budget(), tools=[nap, edit])
    assert (result.spent.seconds, edits) == (pytest.approx(12 + 30 + 5), ["a", "b", "c"])
    assert [r["data"] for r in model.requests[1].results][2:4] == ["slept 12.0", "did a"]


async def test_an_unknown_tool_gets_the_list_of_real_ones():
    model = ScriptedModel([call("lokup", query="a"), "done"])
    await run(model)
    assert "lookup, nap, delegate" in model.requests[1].results[0]["error_message"]


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    ("effect", "error_type", "retryable"),
    [("read", "timeout", True), ("write", "outcome_unknown", False)],
)
async def test_a_call_past_its_limit_says_what_is_known(effect, error_type, retryable, host):
    slow, _ = recorded("slow", effect, seconds=99, timeout=2, host=host)
    model = ScriptedModel([call("slow", text="a"), "done"])
    result = await run(model, tools=[slow])
    (told,) = model.requests[1].results
    assert (told["error_type"], told["retryable"]) == (error_type, retryable)
    assert result.spent.seconds == pytest.approx(2, abs=0.2)


async def test_a_read_that_shared_a_killed_worker_runs_again():
    slow, _ = recorded("slow", "read", seconds=99, timeout=2)
    model = ScriptedModel([Reply(calls=[("nap", {"seconds": 5}), ("slow", {"text": "a"})]), "done"])
    result = await run(model, tools=[nap, slow])
    assert [r["status"] for r in model.requests[1].results] == ["success", "error"]
    assert result.spent.tool_calls == 2


async def test_restarts_are_limited():
    slow, begun = recorded("slow", "read", seconds=99, timeout=2)
    model = ScriptedModel({"Do": lambda request: call("slow", text=str(request.turn))})
    assert (*ended(await run(model, tools=[slow])), len(begun)) == ("partial", "stuck", 6)
