import anyio
import msgspec
import pytest

from outlay import Budget, Conflict, Decision, Journal, UnknownRun, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    assert_sound,
    by_part,
    ended,
    job,
    long_job,
    lookup,
    nap,
    of_type,
    part,
    recorded,
    requests_of,
    run_with_events,
    supervising,
)

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize(
    ("tight", "more"),
    [
        (Budget(usd=0.05), {"usd": 2}),
        (Budget(steps=8), {"steps": 40}),
        (Budget(tokens=30_000), {"tokens": 10**6}),
        (Budget(tool_calls=5), {"tool_calls": 20}),
        (Budget(deadline=10), {"deadline": 100}),
    ],
)
async def test_more_budget_carries_a_run_on_with_no_work_done_twice(tight, more):
    model = ScriptedModel({"Do": job(20, size=1_500)}, latency=1)
    async with supervising(model) as supervisor:
        first = await supervisor.run("Do it.", tight)
        assert ended(first) == ("partial", *more)
        await anyio.sleep(10_000)
        result = await supervisor.resume(first.run_id, more)
        await assert_sound(supervisor, model, result, msgspec.structs.replace(tight, **more))
    assert (result.answer, result.spent.tool_calls) == ("answer k", 20)
    assert result.spent.steps <= 23
    assert result.subtasks[0].allocated.usd <= max(tight.usd, more.get("usd", 0))
    assert (result.trace_id, result.spent.seconds < 25) == (first.trace_id, True)


async def test_earlier_spend_counts_exactly_once():
    send, _ = recorded("send", "irreversible")
    model = ScriptedModel([call("lookup", query="a"), call("send", text="hi"), "done"])
    async with Journal(":memory:") as journal:
        await journal.tenants.set("acme", usd=10)
        async with supervising(model, [lookup, send], journal=journal) as supervisor:
            first = await supervisor.run("Do it.", Budget(usd=10), tenant="acme")
        async with supervising(model, [lookup, send], journal=journal) as supervisor:
            await supervisor.decide(f"{first.run_id}-1", Decision(True))
            result = await supervisor.resume(first.run_id)
            assert await supervisor.resume(first.run_id) == result
        assert (await journal.tenants.get("acme")).spent_usd == result.spent.usd == model.usd
    assert (result.spent.steps, result.spent.tokens) == (3, model.tokens)


async def test_a_resume_with_nothing_added_spends_nothing_and_keeps_the_answer():
    async with supervising(ScriptedModel({"Do": job(20)})) as supervisor:
        first = await supervisor.run("Do it.", Budget(steps=5))
        again = await supervisor.resume(first.run_id)
    assert (again.answer, again.spent.usd) == (first.answer, first.spent.usd)


async def test_a_read_in_flight_runs_again_but_a_change_never_does():
    edit, edits = recorded("edit", seconds=50)
    scripts = by_part(a=[call("nap", seconds=50), "a"], b=[call("edit", text="x"), "b"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b")])
    async with supervising(model, [nap, edit], plan=True) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(5)
        run.cancel()
        await run.result()
        assert ended(await supervisor.resume(run.id)) == ("completed", "done")
    assert requests_of(model, "a")[1].results[0]["data"] == "slept 50.0"
    assert requests_of(model, "b")[1].results[0]["error_type"] == "outcome_unknown"
    assert edits == ["x"]


async def test_work_built_on_a_partial_result_is_brought_up_to_date():
    scripts = by_part(a=job(20, "a"), b=["b on part", "b on whole"], c=["c"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a"), part("c")])
    async with supervising(model, plan=True) as supervisor:
        first = await supervisor.run("Do it.", Budget(steps=14))
        assert [s.status for s in first.subtasks] == ["partial", "completed", "completed"]
        result = await supervisor.resume(first.run_id, {"steps": 50})
    assert [s.answer for s in result.subtasks] == ["answer a", "b on whole", "c"]
    assert (len(requests_of(model, "c")), "b on whole" in result.answer) == (1, True)


async def test_a_run_that_cannot_be_resumed_says_why_and_stays_resumable():
    async def check(answer):
        return True

    async with supervising(ScriptedModel({"Do": job(8)}, latency=1)) as supervisor:
        run = await supervisor.start("Do it.", Budget(steps=5), checks=[check])
        with pytest.raises(Conflict, match="running already"):
            await supervisor.resume(run.id)
        await run.result()
        with pytest.raises(UnknownRun):
            await supervisor.resume("nope")
        with pytest.raises(UsageError, match="used 5 steps already"):
            await supervisor.resume(run.id, {"steps": 3}, checks=[check])
        with pytest.raises(UsageError, match="checks="):
            await supervisor.resume(run.id, {"steps": 30})
        assert (await supervisor.resume(run.id, {"steps": 30}, checks=[check])).verified


async def test_saved_settings_win_over_the_new_supervisors():
    model = ScriptedModel({"Do": job(8)})
    async with Journal(":memory:") as journal:
        async with supervising(model, journal=journal, model="claude-haiku-5-5") as supervisor:
            first = await supervisor.run("Do it.", Budget(steps=5))
        async with supervising(model, journal=journal, model="claude-opus-5-6") as supervisor:
            await supervisor.resume(first.run_id, {"steps": 30})
    assert {request.model for request in model.requests} == {"claude-haiku-5-5"}


async def test_if_the_tools_have_changed_workers_go_on_from_their_notes():
    model = ScriptedModel({"Do": job(5)})
    async with Journal(":memory:") as journal:
        async with supervising(model, [lookup], journal=journal) as supervisor:
            first = await supervisor.run("Do it.", Budget(steps=4))
        async with supervising(model, [lookup, nap], journal=journal) as supervisor:
            result = await supervisor.resume(first.run_id, {"steps": 30})
        (resumed,) = of_type([e async for e in journal.events(first.run_id)], "run_resumed")
    assert (result.status, resumed.changed_tools) == ("completed", ["nap"])
    assert "fact about k 2" in model.requests[-1].opening


class TestLongRuns:
    async def test_a_summary_replaces_the_conversation_before_the_window_fills(self):
        model = ScriptedModel(long_job(60, size=4_000), context_window=20_000)
        result, history = await run_with_events(model, context_window=20_000)
        assert (result.answer, result.spent.tool_calls) == ("answer", 60)
        assert {event.reason for event in of_type(history, "compacted")} == {"context"}
        assert 0.6 < max(e.usage.prompt for e in of_type(history, "model_replied")) / 20_000 < 0.75
        asked = next(request for request in model.requests if not request.may_call)
        fresh = model.requests[model.requests.index(asked) + 1]
        assert (asked.tools, len(asked.last_results)) == (fresh.tools, 1)
        assert len(fresh.messages) == 1
        assert fresh.opening.startswith("Your goal: Do the task.")
        assert f"So far: {asked.turn} lookups." in fresh.opening

    @pytest.mark.slow
    async def test_it_comes_sooner_when_that_saves_money(self, monkeypatch):
        async def cost():
            model = ScriptedModel(long_job(120, size=6_000), keep_requests=False)
            result, history = await run_with_events(model, Budget(usd=20))
            return result.spent.usd, {event.reason for event in of_type(history, "compacted")}

        with_summaries, reasons = await cost()
        monkeypatch.setattr("outlay.engine.worker.compaction.SMALLEST_WORTH_SUMMARISING", 10**9)
        without, _ = await cost()
        assert (reasons, with_summaries < 0.85 * without) == ({"cost"}, True)

    async def test_a_prompt_that_is_too_long_goes_on_from_a_digest(self):
        model = ScriptedModel(long_job(20, size=4_000), context_window=12_000)
        result, history = await run_with_events(model)
        assert result.answer == "answer"
        assert {event.reason for event in of_type(history, "compacted")} == {"too_long"}
        assert "fact about item" in model.requests[-1].opening

    async def test_a_failed_summary_leaves_the_history_usable(self):
        work = long_job(12, size=4_000)
        model = ScriptedModel(lambda request: work(request) if request.may_call else Reply(""))
        result, history = await run_with_events(model, context_window=10_000)
        assert (result.answer, of_type(history, "compacted")) == ("answer", [])
        assert model.requests[-1].turn == 12
        assert 0 < sum(not request.may_call for request in model.requests) <= 2

    async def test_a_call_may_be_repeated_once_its_result_is_summarised_away(self):
        replies = iter([*(call("lookup", query=q, size=9_000) for q in "abb"), "done"])
        model = ScriptedModel(lambda request: next(replies) if request.may_call else "notes")
        result, _ = await run_with_events(model, context_window=8_000)
        assert result.spent.tool_calls == 3


@pytest.mark.parametrize(
    ("totals", "cap"), [(Budget(steps=500), 0.1), (Budget(usd=1.0, steps=500), 1)]
)
async def test_only_the_totals_that_are_stated_change(totals, cap):
    async with supervising(ScriptedModel(long_job(999, size=3_000))) as supervisor:
        first = await supervisor.run("Do it.", Budget(usd=0.1, steps=3))
        assert cap / 2 < (await supervisor.resume(first.run_id, totals)).spent.usd <= cap


async def test_new_rules_and_checks_add_to_the_saved_ones():
    async def check(answer):
        return True

    async with supervising(ScriptedModel({"Do": job(99)})) as supervisor:
        rules = {"deny": ["nap:1"], "checks": ["false", check]}
        first = await supervisor.run("Do it.", Budget(steps=2), **rules)
        run = await supervisor.reopen(first.run_id, {"steps": 3}, deny=["nap:2"], checks=[check])
    settings = run.state.settings
    assert (settings.deny, settings.checks) == (["nap:1", "nap:2"], ["false"])


async def test_a_repair_that_runs_out_of_budget_is_carried_on():
    fix, fixes = recorded("fix")

    def script(request):
        if "An earlier attempt" not in request.opening:
            return "broken"
        return call("fix", text=str(request.turn)) if request.turn < 10 else "repaired"

    async def repaired(answer):
        return answer == "repaired"

    async with supervising(ScriptedModel({"Do": script}), [fix], checks=[repaired]) as supervisor:
        first = await supervisor.run("Do it.", Budget(steps=9))
        result = await supervisor.resume(first.run_id, {"steps": 50})
    assert (*ended(first), first.verified, "did 6" in first.answer) == (
        "partial",
        "steps",
        False,
        True,
    )
    assert (result.verified, fixes) == (True, [str(n) for n in range(10)])


async def test_a_verifier_whose_claim_is_moot_does_not_keep_a_run_from_parking():
    send, _ = recorded("send", "irreversible")
    scripts = by_part(a=["claim", call("send", text="hi")])
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a")], latency=10)
    async with supervising(model, [send], plan=True, verify=True) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(25)
        assert "submit_verdict" in model.requests[-1].tools
        run.cancel()
        await run.result()
        await supervisor.steer(run.id, "Send it too.")
        assert ended(await supervisor.resume(run.id)) == ("waiting", "approval")


async def test_a_subtask_reopened_long_after_the_tools_changed_starts_afresh():
    errors = iter([Reply(status=400)])
    scripts = by_part(
        a=lambda r: job(4)(r) if r.turn != 2 else next(errors, "a"),
        b=[call("nap", seconds=99), "b"],
    )
    model = ScriptedModel(scripts, plan=[part("a"), part("b")])
    async with Journal(":memory:") as journal:
        async with supervising(model, journal=journal, plan=True, drain=10) as supervisor:
            run = await supervisor.start("Do it.")
        async with supervising(model, [nap, lookup, recorded("new")[0]], journal=journal) as later:
            assert (await later.resume(run.id)).unfinished == ["a"]
            assert (await later.resume(run.id)).status == "completed"


async def test_a_lone_worker_that_was_cancelled_can_be_resumed():
    async with supervising(ScriptedModel({"Do": job(5)}, latency=1)) as supervisor:
        handle = await supervisor.start("Do it.", Budget(usd=5))
        await anyio.sleep(2.5)
        handle.cancel("main")
        assert ended(await handle.result()) == ("cancelled", "cancelled")
        assert (await supervisor.resume(handle.id)).answer == "answer k"


async def test_more_budget_does_not_restart_what_a_person_cancelled():
    model = ScriptedModel(by_part(a=job(99), b=job(20)), plan=[part("a"), part("b")], latency=1)
    async with supervising(model, plan=True) as supervisor:
        run = await supervisor.start("Do it.", Budget(steps=15))
        await anyio.sleep(2.5)
        run.cancel("a")
        assert (await run.result()).stop_reason == "steps"
        result = await supervisor.resume(run.id, {"steps": 50})
    assert [subtask.status for subtask in result.subtasks] == ["cancelled", "completed"]
