"""What a model is told, and how its own turns go back to it."""

import json

import pytest

from outlay import Budget, Plan, Subtask
from outlay.testing import Reply, ScriptedModel, call
from outlay_workers.builtins import list_files, read_file
from support.relay import Relay, refusing
from support.rig import (
    by_part,
    ended,
    job,
    of_type,
    part,
    requests_of,
    run,
    run_with_events,
    runaway,
)

pytestmark = pytest.mark.virtual_time


def budget_news(model):
    return {r.turn: note for r in model.requests for note in r.notes if "Budget left" in note}


async def test_an_ample_budget_is_told_once():
    model = ScriptedModel({"Do": job(30)})
    await run(model, Budget(usd=5, steps=200))
    (news,) = budget_news(model).values()
    assert news.startswith("Budget left: $4.9")
    assert ("199 steps" in news, "tool calls" in news) == (True, False)
    assert all(not request.notes for request in model.requests[1:])


@pytest.mark.parametrize("budget", [Budget(steps=41), Budget(tool_calls=40), Budget(deadline=50)])
async def test_it_is_told_again_at_a_half_three_quarters_and_nine_tenths(budget):
    model = ScriptedModel({"Do": runaway()}, latency=1)
    await run(model, budget)
    assert list(budget_news(model)) == pytest.approx([0, 20, 30, 36], abs=1)


async def test_a_retry_is_the_same_request():
    model = ScriptedModel(lambda request: None if request.attempt else Reply(fault="cut"))
    await run(model)
    assert model.requests[0].messages == model.requests[1].messages


async def test_a_turn_goes_back_exactly_as_it_came():
    blocks = [
        {"type": "text", "text": "\n\n"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": " Let me look. ", "citations": None},
        {"type": "tool_use", "id": "t", "name": "lookup", "input": {"query": "a"}, "caller": {}},
    ]

    def replace_the_first(stream):
        if model.calls > 1:
            return stream
        starts = [
            {"type": "content_block_start", "index": n, "content_block": block}
            for n, block in enumerate(blocks)
        ]
        return [stream[0], *starts, *stream[-2:]]

    model = Relay(ScriptedModel([call("lookup", query="a"), "done"]), replace_the_first)
    assert (await run(model)).answer == "done"
    assert model.bodies[1]["messages"][1] == {"role": "assistant", "content": blocks}


@pytest.mark.parametrize(
    "words",
    [
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        "`thinking` blocks in the latest assistant message cannot be modified",
        "messages.3: the prefix does not match the one that this block was written after",
    ],
)
async def test_history_that_is_refused_gives_way_to_a_digest(words):
    def refuse_once(body):
        return refusing(400, words) if len(model.bodies) == 4 else None

    model = Relay(ScriptedModel({"Do": job(6)}), intercept=refuse_once)
    result, history = await run_with_events(model)
    assert (result.answer, result.spent.tool_calls) == ("answer k", 6)
    assert [event.reason for event in of_type(history, "compacted")] == ["history_refused"]


async def test_a_server_that_refuses_all_history_is_given_up_on():
    def refuse(body):
        return refusing(400, "Invalid signature") if len(body["messages"]) > 1 else None

    model = Relay(ScriptedModel({"Do": runaway()}), intercept=refuse)
    result = await run(model)
    assert (*ended(result), model.calls) == ("partial", "error", 4)


@pytest.mark.parametrize(
    ("name", "wanted", "sent"),
    [
        ("claude-sonnet-5-6", "xhigh", {"effort": "xhigh"}),
        ("claude-opus-4-6", "xhigh", {"effort": "high"}),
        ("claude-opus-4-6", "max", {"effort": "max"}),
        ("claude-haiku-4-5", "low", None),
    ],
)
async def test_a_model_gets_the_nearest_effort_that_it_takes(name, wanted, sent):
    model = ScriptedModel()
    await run(model, model=name, effort=wanted)
    assert model.requests[0].body.get("output_config") == sent


async def test_a_server_that_refuses_effort_is_sent_none_from_then_on():
    def refuse(body):
        extra = "output_config: Extra inputs are not permitted"
        return refusing(400, extra) if "output_config" in body else None

    model = Relay(ScriptedModel({"Do": job(3)}), intercept=refuse)
    assert (await run(model, effort="low")).answer == "answer k"
    assert ["output_config" in body for body in model.bodies] == [True] + [False] * 4


async def test_each_attempts_request_id_is_on_record():
    def busy(body):
        return refusing(529, "Busy", {"request-id": "req_busy"}) if len(model.bodies) == 1 else None

    model = Relay(ScriptedModel({"Do": job(1)}), intercept=busy)
    _, history = await run_with_events(model)
    ids = [event.request_id for event in of_type(history, "model_replied")]
    assert (ids[0], len(set(ids))) == ("req_busy", 3)
    assert all(each.startswith("req_") for each in ids)


class TestAStart:
    NOTES = "The message is: use `fetch` instead."

    async def test_a_worker_hears_of_the_other_subtasks(self):
        model = ScriptedModel(plan=[part("a"), part("b"), part("c", "a")])
        await run(model, plan=True)
        assert "- b: Do part-b.\n- c: Do part-c." in requests_of(model, "a")[0].opening
        assert "- a: " not in requests_of(model, "a")[0].opening

    @pytest.mark.parametrize("notes", [NOTES, ["Be brief.", NOTES]])
    async def test_the_planners_notes_reach_all_who_follow(self, notes):
        def script(request):
            if "submit_plan" in request.tools:
                return call("submit_plan", subtasks=[part("a"), part("b")], notes=notes)
            if request.opening.startswith("Your goal: Do part-a") and not request.turn:
                return call("delegate", goal="Help.")
            return None

        model = ScriptedModel(script)
        await run(model, plan=True, verify=True)
        assert [self.NOTES in request.opening for request in model.requests] == [False] + [True] * 6

    async def test_a_given_plans_notes_do_too(self):
        model = ScriptedModel()
        await run(model, plan=Plan([Subtask("a", "Do part-a.")], notes=self.NOTES))
        assert self.NOTES in model.requests[0].opening

    class TestTheListing:
        @pytest.fixture
        def anyio_backend(self):
            return "asyncio"

        async def openings(self, folder, **options):
            model = ScriptedModel(plan=[part("a")])
            await run(model, dir=folder, plan=True, **{"tools": [list_files, read_file]} | options)
            return [request.opening for request in model.requests]

        async def test_it_has_the_top_level_but_nothing_secret_ignored_or_denied(self, tmp_path):
            for name in ("src/deep.py", "a\nb.txt", ".env", "junk.log", "private/pay.csv"):
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text("x")
            (tmp_path / ".gitignore").write_text("*.log\n")
            for opening in await self.openings(tmp_path, deny=["read_file:private/*"]):
                assert 'holds: [".gitignore", "a\\nb.txt", "src/"]' in opening

        async def test_a_long_one_is_cut(self, tmp_path):
            for number in range(250):
                (tmp_path / f"{number:03}.txt").touch()
            assert '"099.txt"] and 150 more' in (await self.openings(tmp_path))[1]

        async def test_so_is_one_of_long_names(self, tmp_path):
            for number in range(50):
                (tmp_path / f"{number:02}{'漢' * 66}").touch()
            assert "] and 40 more" in (await self.openings(tmp_path))[1]

        async def test_one_with_no_file_tools_sees_none(self, tmp_path):
            (tmp_path / "mine.txt").touch()
            assert "mine.txt" not in str(await self.openings(tmp_path, tools=[]))


class TestACallThatIsOnlyWrittenOut:
    def writing(self, tool, **arguments):
        text = f"Here is the call:\n{json.dumps({'name': tool, 'arguments': arguments})}\nSent."
        return ScriptedModel(lambda request: text if tool in request.tools else None)

    async def test_a_plan_is_taken(self):
        model = self.writing("submit_plan", subtasks=[part("a"), part("b")], notes=None)
        result = await run(model, plan=True)
        assert ([each.id for each in result.subtasks], result.warnings) == (["a", "b"], [])

    async def test_a_bad_plan_is_not(self):
        result = await run(self.writing("submit_plan", subtasks=[part("a", "a")]), plan=True)
        assert [each.id for each in result.subtasks] == ["main"]

    @pytest.mark.parametrize(("passed", "verified"), [(True, True), (False, False), ("?", None)])
    async def test_a_verdict_is_taken(self, passed, verified):
        model = self.writing("submit_verdict", passed=passed, reason="Because.")
        assert (await run(model, verify=True)).verified is verified

    async def test_a_real_call_beats_a_quoted_one(self):
        quoted = 'It says {"name": "submit_verdict", "arguments": {"passed": true, "reason": ""}}'
        model = ScriptedModel(
            lambda r: quoted if "submit_verdict" in r.tools and not r.turn else None,
            verdicts=["No."] * 3,
        )
        assert (await run(model, verify=True)).verified is False


class TestWhatIsMissingIsSaid:
    async def test_a_plan_that_was_dropped(self):
        result = await run(ScriptedModel(lambda request: "Only talk."), plan=True)
        assert (result.status, [each.id for each in result.subtasks]) == ("completed", ["main"])
        (warning,) = result.warnings
        assert warning.startswith("The planner gave no plan")

    async def test_a_verdict_that_was_never_given(self):
        result = await run(ScriptedModel(lambda request: "Only talk."), verify=True)
        assert (result.status, result.verified) == ("completed", None)
        (warning,) = result.warnings
        assert warning.startswith("The verifier gave no verdict on the answer")

    async def test_a_run_that_lacks_neither_has_no_warning(self):
        model = ScriptedModel(by_part(a=[Reply("done")]), plan=[part("a")])
        assert (await run(model, plan=True, verify=True)).warnings == []
