import json

import anyio
import msgspec
import pytest

from outlay import Budget, Plan, Subtask, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    job,
    lookup,
    of_type,
    part,
    recorded,
    requests_of,
    run,
    run_with_events,
    runaway,
    supervising,
)

pytestmark = pytest.mark.virtual_time


def planners(model):
    return [request for request in model.requests if "submit_plan" in request.tools]


async def test_independent_parts_run_together_and_dependants_get_their_results():
    plan = [part("a"), part("b"), part("c", "a", "b")]
    model = ScriptedModel(by_part(**{k: job(2, k) for k in "abc"}), plan=plan, latency=10)
    result = await run(model, plan=True)
    assert ended(result) == ("completed", "done")
    assert result.spent.seconds == pytest.approx(10 + 30 + 30 + 10)
    assert all(f"answer {key}" in requests_of(model, "c")[0].opening for key in "ab")
    assert all(f"answer {key}" in model.requests[-1].opening for key in "abc")
    assert not model.requests[-1].tools


async def test_only_so_many_work_at_once():
    model = ScriptedModel(plan=[part(str(n)) for n in range(6)], latency=10)
    result = await run(model, plan=True, workers=2)
    assert result.spent.seconds == pytest.approx(10 + 30 + 10)


async def test_shares_follow_weights_and_leave_only_the_cost_of_closing():
    model = ScriptedModel(plan=[part("a", weight=3), part("b", weight=1)])
    result, history = await run_with_events(model, Budget(usd=1), plan=True)
    a, b = (subtask.allocated.usd for subtask in result.subtasks)
    assert (a / b, a + b) == pytest.approx((3, 0.97), abs=0.01)
    assert of_type(history, "allocated")[0].amount.usd == 0.15


async def test_a_plan_of_one_part_needs_no_closing_call():
    model = ScriptedModel(by_part(a=["the answer"]), plan=[part("a")])
    assert ((await run(model, plan=True)).answer, model.calls) == ("the answer", 2)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ([part("a", "b"), part("b", "a")], "cycle"),
        ([part("a", "a")], "cycle"),
        ([part("a", "z")], "no subtask 'z'"),
        ([], "1 to 15"),
        ([part(str(n)) for n in range(16)], "1 to 15"),
        ([part("a"), part("a")], "used twice"),
        ([part("a", weight=0)], "weight"),
        ([part("(run)")], "id"),
        ([part("a", tools=["hammer"])], "no tool 'hammer'"),
        ("a, then b", "array"),
    ],
)
async def test_a_bad_plan_goes_back_twice_and_then_one_worker_takes_the_task(plan, reason):
    def script(request):
        return call("submit_plan", subtasks=plan) if "submit_plan" in request.tools else "whole"

    model = ScriptedModel(script)
    result = await run(model, plan=True)
    assert (result.status, result.answer, len(planners(model))) == ("completed", "whole", 3)
    assert reason in planners(model)[1].last_results[0]["errors"]["subtasks"]


async def test_a_planner_that_only_talks_is_told_to_submit():
    def script(request):
        return (
            "I would split it in two."
            if request.turn == 0 and "submit_plan" in request.tools
            else None
        )

    model = ScriptedModel(script, plan=[part("a")])
    assert [subtask.id for subtask in (await run(model, plan=True)).subtasks] == ["a"]
    assert "Call submit_plan now" in planners(model)[1].notes[-1]


async def test_the_planner_may_read_but_not_write_and_is_told_when_to_submit():
    edit, edits = recorded("edit")

    def script(request):
        if "submit_plan" not in request.tools or "submit_plan now" in str(request.notes):
            return None
        return Reply(
            calls=[("lookup", {"query": str(request.turn), "size": 9_000}), ("edit", {"text": "x"})]
        )

    model = ScriptedModel(script, plan=[part("a")])
    result, history = await run_with_events(model, Budget(usd=1), plan=True, tools=[lookup, edit])
    assert planners(model)[0].tools == ["lookup", "submit_plan"]
    assert (result.subtasks[0].id, edits) == ("a", [])
    costs = [e.cost.usd for e in of_type(history, "model_replied") if e.worker == "(planner)"]
    assert len(costs) > 2
    assert sum(costs) <= 0.15


async def test_a_partial_result_is_passed_on_marked_as_such():
    scripts = by_part(a=[call("lookup", query="again")], b=["b"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a")])
    result = await run(model, plan=True)
    assert (*ended(result), result.unfinished) == ("partial", "stuck", ["a"])
    assert "Result of a (PARTIAL, because it was stuck)" in requests_of(model, "b")[0].opening
    assert "Left to do: a: Do part-a." in result.answer


async def test_nothing_starts_on_a_failed_part():
    scripts = by_part(a=[Reply(status=400)], d=["answer d"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a"), part("c", "b"), part("d")])
    result = await run(model, plan=True)
    assert ended(result) == ("partial", "error")
    assert [s.status for s in result.subtasks] == ["failed", "failed", "failed", "completed"]
    assert not requests_of(model, "b") + requests_of(model, "c")
    assert "answer d" in result.answer


async def test_when_the_closing_call_fails_code_assembles_the_answer():
    def script(request):
        return None if request.tools else Reply(status=400)

    result = await run(ScriptedModel(script, plan=[part("a"), part("b")]), plan=True)
    assert ended(result) == ("completed", "done")
    assert result.answer.count("Done.") == 2
    assert result.warnings[0].startswith("The closing call failed")


async def test_a_plan_can_narrow_a_subtasks_tools():
    model = ScriptedModel(
        by_part(a=[call("nap", seconds=1), "a"]), plan=[part("a", tools=["lookup"])]
    )
    await run(model, plan=True)
    first, second = requests_of(model, "a")
    assert first.tools == ["lookup", "delegate"]
    assert second.last_results[0]["error_type"] == "unknown_tool"


async def test_a_given_plan_needs_no_planner():
    model = ScriptedModel()
    result = await run(
        model, plan=Plan([Subtask("a", "First."), Subtask("b", "Then.", after=["a"])])
    )
    assert ([subtask.id for subtask in result.subtasks], planners(model)) == (["a", "b"], [])
    async with supervising(model) as supervisor:
        with pytest.raises(UsageError, match=r"subtasks\[0\].after"):
            await supervisor.run("Do it.", plan=Plan([Subtask("a", "First.", after=["b"])]))


async def test_plan_only_stops_with_the_plan():
    model = ScriptedModel(plan=[part("a"), part("b", "a", weight=2)])
    result = await run(model, plan=True, plan_only=True)
    assert (result.status, model.calls) == ("completed", 1)
    assert json.loads(result.answer)["subtasks"][1] == part("b", "a", weight=2)


async def test_a_person_can_send_a_plan_back_and_edit_it_before_any_work():
    shown = []

    async def review(plan, shares):
        await anyio.sleep(5_000)
        shown.append((plan, shares, model.calls))
        return "Too many parts." if len(shown) == 1 else Plan([Subtask("mine", "Do part-mine.")])

    model = ScriptedModel(plan=[part("a", weight=3), part("b")])
    budget = Budget(usd=1, deadline=60)
    result = await run(model, budget, plan=True, review_plan=True, plan_reviewer=review)
    assert ([s.id for s in result.subtasks], result.status) == (["mine"], "completed")
    assert [calls for _, _, calls in shown] == [1, 2]
    assert shown[0][1]["a"].usd == pytest.approx(0.75 * 0.97, abs=0.005)
    assert "Too many parts." in planners(model)[1].notes[0]


class TestDelegation:
    async def test_children_and_grandchildren_are_counted_once(self):
        scripts = {
            "Do the task": [
                Reply(calls=[("delegate", {"goal": f"child {n}"}) for n in (1, 2)]),
                "all",
            ],
            "child 1": [call("delegate", goal="grandchild"), "from one"],
            "child 2": job(2, "two"),
            "grandchild": [call("delegate", goal="too deep"), "from below"],
        }
        model = ScriptedModel(scripts, latency=10)
        async with supervising(model, workers=2) as supervisor:
            result = await supervisor.run("Do the task.", Budget(usd=5), verify=True)
            tenant = await supervisor.tenants.get("default")
        assert result.spent.usd == tenant.spent_usd == pytest.approx(model.usd)
        assert (result.answer, result.spent.seconds) == ("all", pytest.approx(70))
        told = {r.opening[11:21]: r.last_results for r in model.requests if r.turn == 1}
        assert [result["data"] for result in told["Do the tas"]] == ["from one", "answer two"]
        assert "2 levels deep" in told["grandchild"][0]["error_message"]

    async def test_a_runaway_child_leaves_its_parent_enough_to_finish(self):
        scripts = {
            "Do the task": [call("delegate", goal="child"), "all"],
            "child": runaway(size=5_000),
        }
        model = ScriptedModel(scripts)
        result = await run(model, Budget(usd=0.5), workers=1)
        assert ended(result) == ("completed", "done")
        (report,) = model.requests[-1].last_results
        assert (report["is_complete"], "fact about k" in report["data"]) == (False, True)

    async def test_the_number_of_children_is_limited(self):
        many = Reply(calls=[("delegate", {"goal": f"child {n}"}) for n in range(10)])
        model = ScriptedModel({"Do the task": [many, "all"]})
        await run(model)
        statuses = [result["status"] for result in model.requests[-1].last_results]
        assert statuses == ["success"] * 8 + ["error"] * 2

    async def test_a_childs_findings_are_in_the_answer_of_a_run_that_runs_out_of_time(self):
        child = [call("lookup", query="deep"), call("nap", seconds=9_000)]
        model = ScriptedModel(
            {"Do the task": [call("delegate", goal="child"), Reply(delay=9_000)], "child": child}
        )
        result = await run(model, Budget(deadline=100))
        assert ended(result) == ("partial", "deadline")
        assert "fact about deep" in result.answer


class Offer(msgspec.Struct):
    name: str
    price: int


class TestTypedAnswer:
    async def test_it_is_validated_and_repaired(self):
        replies = [
            '{"name": "A", "price": "low"}',
            'Here:\n```json\n{"name": "A", "price": 3}\n```',
        ]
        model = ScriptedModel(replies)
        result = await run(model, output=Offer)
        assert result.output == Offer("A", 3)
        assert '"price"' in model.requests[0].opening
        assert "$.price" in model.requests[1].notes[0]

    async def test_repair_is_bounded(self):
        model = ScriptedModel(["prose"])
        result = await run(model, output=Offer)
        assert (*ended(result), result.output, model.calls) == ("partial", "unverified", None, 3)

    async def test_the_closing_call_writes_it_when_there_are_several_parts(self):
        def script(request):
            return None if request.tools else '[{"name": "B", "price": 1}]'

        model = ScriptedModel(script, plan=[part("a"), part("b")])
        assert (await run(model, plan=True, output=list[Offer])).output == [Offer("B", 1)]
        assert "schema" not in requests_of(model, "a")[0].opening


async def test_plan_only_asks_for_no_typed_answer():
    result = await run(ScriptedModel(), plan=True, plan_only=True, output=Offer)
    assert (result.status, result.output) == ("completed", None)


async def test_only_a_plan_approves_a_plan():
    async def refuse(plan, shares):
        return False

    model = ScriptedModel()
    result = await run(model, plan=True, review_plan=True, plan_reviewer=refuse)
    assert (result.stop_reason, model.calls) == ("error", 1)
