import anyio
import pytest

from outlay import Budget, Conflict, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    job,
    long_job,
    nap,
    part,
    recorded,
    requests_of,
    runaway,
    supervising,
)

pytestmark = pytest.mark.virtual_time


def heard(requests, text):
    return [r.turn for r in requests if any(text in note for note in r.notes)]


async def test_an_instruction_reaches_all_workers_or_one_at_the_next_turn():
    plan = [part("a"), part("b"), part("c", "a")]
    model = ScriptedModel(by_part(a=job(4), b=job(4)), plan=plan, latency=10)
    async with supervising(model, plan=True) as supervisor:
        run = await supervisor.start("Do it.", Budget(usd=5))
        await anyio.sleep(15)
        run.steer("In French.")
        await anyio.sleep(10)
        await supervisor.steer(run.id, "Briefly.", worker="b")
        with pytest.raises(UsageError, match="no worker 'z'"):
            run.steer("Hello?", worker="z")
        await run.result()
        with pytest.raises(Conflict):
            run.steer("Too late.")
    assert [heard(requests_of(model, name), "In French.") for name in "abc"] == [[1], [1], [0]]
    assert [heard(requests_of(model, name), "Briefly.") for name in "abc"] == [[], [2], []]
    assert "In French." in model.requests[-1].opening


async def test_an_instruction_during_the_last_turn_is_not_lost():
    model = ScriptedModel(["Hello.", "Bonjour."], latency=10)
    async with supervising(model) as supervisor:
        run = await supervisor.start("Greet.")
        await anyio.sleep(5)
        run.steer("In French.")
        assert (await run.result()).answer == "Bonjour."


async def test_an_instruction_survives_a_summary():
    model = ScriptedModel(long_job(12, size=4_000), latency=1)
    async with supervising(model, context_window=8_000) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(1.5)
        run.steer("In French.")
        await run.result()
    assert "So far" in model.requests[-1].opening
    assert model.requests[-1].opening.count("In French.") == 1


async def test_every_interrupted_call_gets_its_result():
    edit, edits = recorded("edit", seconds=10)
    model = ScriptedModel([Reply(calls=[("edit", {"text": text}) for text in "abc"]), "done"])
    async with supervising(model, [edit]) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(15)
        run.steer("Leave the rest.", interrupt=True)
        result = await run.result()
    kinds = [each.get("error_type") for each in model.requests[1].results]
    assert (kinds, edits) == ([None, "outcome_unknown", "interrupted"], ["a", "b"])
    assert heard(model.requests, "Leave the rest.") == [1]
    assert result.spent.seconds < 16


async def test_interrupted_parallel_reads_keep_the_results_that_they_have():
    model = ScriptedModel([Reply(calls=[("nap", {"seconds": s}) for s in (1, 50, 2)]), "done"])
    async with supervising(model, [nap]) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(5)
        run.steer("Enough.", interrupt=True)
        await run.result()
    assert [each.get("error_type") for each in model.requests[1].results] == [
        None,
        "interrupted",
        None,
    ]


async def test_a_paused_run_starts_nothing_and_its_clock_stands_still():
    model = ScriptedModel({"Do": job(3)}, latency=2)
    async with supervising(model) as supervisor:
        run = await supervisor.start("Do it.", Budget(deadline=30))
        await anyio.sleep(1)
        run.pause()
        await anyio.sleep(1_000)
        assert (model.calls, run.state.ledger.run.spent.tool_calls) == (1, 0)
        run.unpause()
        result = await run.result()
    assert (result.status, result.spent.seconds) == ("completed", pytest.approx(7))


async def test_one_worker_can_be_cancelled_and_its_budget_goes_to_another():
    scripts = by_part(a=[call("lookup", query="from a"), call("nap", seconds=9_000)], b=job(20))
    model = ScriptedModel(scripts, plan=[part("a"), part("b")], latency=1)
    async with supervising(model, plan=True) as supervisor:
        run = await supervisor.start("Do it.", Budget(steps=30))
        await anyio.sleep(60)
        assert run.state.workers["b"].activity == "waiting for budget"
        await supervisor.cancel(run.id, "a")
        result = await run.result()
    assert ended(result) == ("partial", "cancelled")
    assert [subtask.status for subtask in result.subtasks] == ["cancelled", "completed"]
    assert "fact about from a" in result.subtasks[0].answer


async def test_a_cancelled_run_answers_with_what_was_found_and_calls_no_more():
    model = ScriptedModel({"Do": runaway()}, latency=1)
    async with supervising(model) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(3.5)
        run.cancel()
        result = await run.result()
    assert (*ended(result), model.calls) == ("cancelled", "cancelled", 4)
    assert "fact about k 2" in result.answer
