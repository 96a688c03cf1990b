"""Conversations that go on from one run into the next."""

import base64
import json

import pytest

from outlay import (
    Agent,
    Budget,
    Conflict,
    Plan,
    Subtask,
    ToolContext,
    UnknownRun,
    UsageError,
    events,
    tool,
)
from outlay.testing import Reply, ScriptedModel, call
from support.rig import by_part, lookup, part, picture, recorded, supervising

pytestmark = pytest.mark.virtual_time
PERSONA = "You answer for the shop. " * 300


def chatting():
    return ScriptedModel(lambda request: f"Reply {request.turn}." if is_work(request) else None)


def is_work(request):
    return not any(name.startswith("submit") for name in request.tools)


@pytest.mark.parametrize("tools", [[], [lookup]])
async def test_each_turn_is_one_call_that_reads_the_last_from_the_cache(tools):
    model, defaults = chatting(), {"plan": True, "verify": True, "delegate": False}
    async with supervising(model, tools, instructions=PERSONA, **defaults) as supervisor:
        result = await supervisor.run("Question 0.")
        for number in range(1, 5):
            result = await supervisor.run(f"Question {number}.", follows=result.run_id)
            assert (result.answer, result.spent.steps) == (f"Reply {number}.", 1)
        usage = (await supervisor.journal.state(result.run_id)).plan[0].conversation.last_usage
    assert model.requests[-1].notes[0] == "Question 4."
    assert usage.cache_read > 0.95 * usage.prompt


async def test_it_needs_nothing_of_the_earlier_run_once_it_has_begun(journal):
    send, _ = recorded("send", "irreversible")
    model = ScriptedModel(["Hello.", call("send", text="x"), "Sent."])
    async with supervising(model, [send], journal=journal) as supervisor:
        first = await supervisor.run("Question 0.")
        second = await supervisor.run("Send it.", follows=first.run_id)
        assert await supervisor.journal.prune(0) == 1
    async with supervising(model, [send], journal=journal) as supervisor:
        assert (await supervisor.resume(second.run_id, autonomy="full")).answer == "Sent."
    assert "Question 0." in model.requests[-1].opening


@pytest.mark.parametrize("change", [{"instructions": "Be curt."}, {"model": "claude-opus-5-6"}])
async def test_it_keeps_its_history_though_the_instructions_or_the_model_change(change):
    model = ScriptedModel([call("lookup", query="bolts"), "Twelve.", "Still twelve."])
    async with supervising(model) as supervisor:
        first = await supervisor.run("How many bolts?")
        second = await supervisor.run("Sure?", follows=first.run_id, **change)
    assert (second.answer, second.spent.steps) == ("Still twelve.", 1)
    assert "fact about bolts" in model.requests[-1].results[0]["data"]


async def test_after_a_plan_it_starts_from_the_task_the_results_and_the_answer():
    model = ScriptedModel(by_part(a="Alpha.", b="Beta."), plan=[part("a"), part("b")])
    async with supervising(model, plan=True) as supervisor:
        first = await supervisor.run("Study both.")
        second = await supervisor.run("Which is better?", follows=first.run_id)
    assert second.spent.steps == 1
    for told in ("Study both.", "Result of a: Alpha.", first.answer, "Which is better?"):
        assert told in model.requests[-1].opening


async def test_a_planner_is_used_if_asked_for_and_knows_the_conversation():
    model = ScriptedModel(["Reply 0.", "Reply 1."], plan=[part("a")])
    async with supervising(model) as supervisor:
        first = await supervisor.run("Question 0.")
        await supervisor.run("Go deeper.", follows=first.run_id, plan=True)
    [planning] = [each for each in model.requests if "submit_plan" in each.tools]
    assert "Question 0." in planning.opening and "Reply 0." in planning.opening
    assert model.requests[-1].notes[0] == "Go deeper.\n\nYour goal: Do part-a."


@pytest.mark.parametrize(
    ("acts", "options", "verified"),
    [(False, {}, None), (True, {}, True), (False, {"verify": True}, True)],
)
async def test_only_one_that_acts_is_verified_unless_that_is_asked_for(acts, options, verified):
    save, _ = recorded("save")
    model = ScriptedModel(["Hello.", *[call("save", text="x")] * acts, "Done."])
    async with supervising(model, [save], verify=True) as supervisor:
        first = await supervisor.run("Hello?")
        assert (await supervisor.run("Go.", follows=first.run_id, **options)).verified is verified


async def test_it_hears_of_a_repair_to_its_last_answer():
    async def is_five(answer):
        return answer == "Five."

    script = {"not accepted": "Five.", "Add": ["Four.", "Yes."]}
    model = ScriptedModel(
        lambda q: script["not accepted"] if "not accepted" in q.opening else script["Add"][q.turn]
    )
    async with supervising(model) as supervisor:
        first = await supervisor.run("Add 2 and 3.", checks=[is_five])
        assert (await supervisor.run("Sure?", follows=first.run_id)).answer == "Yes."
    assert "The answer was: Five." in model.requests[-1].notes[1]


async def test_a_call_that_awaits_approval_is_neither_lost_nor_made_by_the_follow_up():
    send, sent = recorded("send", "irreversible")
    model = ScriptedModel([call("send", text="x"), "It awaits approval."])
    async with supervising(model, [send]) as supervisor:
        first = await supervisor.run("Send it.")
        await supervisor.run("Any news?", follows=first.run_id)
        assert (len(await supervisor.approvals()), sent) == (1, [])
    assert model.requests[-1].last_results[0]["error_type"] == "waiting"


async def test_a_question_that_never_reached_the_model_is_not_dropped():
    down = {"Second."}
    model = ScriptedModel(lambda q: Reply(status=400) if q.notes[0] in down else "Fine.")
    async with supervising(model) as supervisor:
        result = await supervisor.run("First.")
        result = await supervisor.run("Second.", follows=result.run_id)
        down.clear()
        await supervisor.run("Third.", follows=result.run_id)
    assert {"Second.", "Third."} <= {*model.requests[-1].notes}


async def test_it_keeps_the_options_of_the_earlier_run_but_not_those_about_its_task():
    seen = []

    @tool(effect="read")
    async def whoami(context: ToolContext[int]) -> int:
        """Say who is signed in."""
        seen.append(context.data)
        return context.data

    model = ScriptedModel(["7", call("whoami"), "Not JSON."])
    own = {"context": 7, "instructions": "Be kind.", "deny": ["lookup"], "output": int}
    async with supervising(model, [whoami, lookup]) as supervisor:
        first = await supervisor.run("Who am I?", **own)
        second = await supervisor.run("Check.", follows=first.run_id, deny=["delegate"])
    last = model.requests[-1]
    assert (second.answer, seen, last.tools) == ("Not JSON.", [7], ["whoami"])
    assert "Be kind." in str(last.body["system"])


async def test_it_goes_to_the_same_agent():
    model, plan = chatting(), Plan([Subtask("a", "Read.", agent="reader")])
    agents = {"reader": Agent("Reads.", model="claude-haiku-5-5")}
    async with supervising(model, agents=agents) as supervisor:
        first = await supervisor.run("Read.", plan=plan)
        second = await supervisor.run("More.", follows=first.run_id)
    assert (second.answer, second.models[0].model) == ("Reply 1.", "claude-haiku-5-5")


async def test_each_picture_is_shown_once_at_its_own_turn():
    model = chatting()
    async with supervising(model) as supervisor:
        result = await supervisor.run("This?", attachments=[picture()])
        result = await supervisor.run("And this?", follows=result.run_id, attachments=[picture(50)])
        await supervisor.run("Compare.", follows=result.run_id)
    shown = [json.dumps(each).count('"image"') for each in model.requests[-1].messages[::2]]
    assert shown == [1, 1, 0]


async def test_a_long_conversation_is_summarised():
    def script(request):
        return (
            " ".join(f"w{request.turn}{n}" for n in range(500)) if request.may_call else "THE GIST"
        )

    model = ScriptedModel(script, context_window=8_000)
    async with supervising(model, context_window=8_000) as supervisor:
        result = await supervisor.run("Question 0.")
        for number in range(1, 14):
            result = await supervisor.run(f"Question {number}.", follows=result.run_id)
            assert (result.status, result.error) == ("completed", None)
    assert "THE GIST" in model.requests[-1].opening


async def test_only_an_ended_run_of_the_same_tenant_can_be_followed():
    async with supervising(ScriptedModel([Reply("Slow.", delay=5)])) as supervisor:
        await supervisor.tenants.set("other")
        run = await supervisor.start("Talk.")
        with pytest.raises(Conflict) as conflict:
            await supervisor.run("More.", follows=run.id)
        assert conflict.value.run_id == run.id
        await run.result()
        with pytest.raises(UnknownRun):
            await supervisor.run("More.", Budget(), tenant="other", follows=run.id)


def pictures_in(request):
    return json.dumps(request.messages).count('"type": "image"')


async def test_long_messages_on_a_small_budget_never_stall_it():
    model, earlier = chatting(), None
    async with supervising(model) as supervisor:
        for number in range(14):
            message = " ".join(f"w{number}x{n}" for n in range(1_400))
            result = await supervisor.run(message, Budget(usd=0.1), follows=earlier)
            assert result.status == "completed"
            assert json.dumps(model.requests[-1].messages).count(message) == 1
            earlier = result.run_id


@pytest.mark.slow
async def test_what_it_must_forget_is_said_to_the_model_and_in_the_result():
    model, shots = chatting(), [(f"{n}.png", picture(1_900, (n, 0, 0))) for n in range(9)]
    async with supervising(model) as supervisor:
        first = await supervisor.run("Look.", attachments=shots)
        second = await supervisor.run("The last?", Budget(usd=0.08), follows=first.run_id)
    assert "can no longer be shown" in model.requests[-1].opening
    assert first.run_id in second.warnings[0] and "8.png" in second.warnings[1]


@pytest.mark.parametrize("before", [0, 1])
async def test_attachments_that_never_reached_the_model_are_shown_next_time(before):
    replies, earlier = ["Fine."], None
    model = ScriptedModel(lambda _: replies[0])
    async with supervising(model) as supervisor:
        for shade, reply in enumerate([*["Fine."] * before, Reply(status=401), "Fine."]):
            replies[0], shown = reply, [picture(50, (shade, 0, 0))]
            earlier = (await supervisor.run("Look.", follows=earlier, attachments=shown)).run_id
    assert pictures_in(model.requests[-1]) == before + 2


async def test_every_worker_of_a_follow_up_sees_the_earlier_pictures_which_are_stored_once():
    model = ScriptedModel(plan=[part("a"), part("b")])
    async with supervising(model) as supervisor:
        first = await supervisor.run("Look.", attachments=[picture()])
        second = await supervisor.run("Again.", follows=first.run_id, plan=True, verify=True)
        await supervisor.run("And again.", follows=second.run_id)
        [started] = await supervisor.journal.page(second.run_id, 0, 1)
    assert [*map(pictures_in, model.requests)] == [1, 0, 1, 1, 0, 1, 1, 1]
    assert events.encode(started).count(base64.b64encode(picture())) == 1


@pytest.mark.parametrize("parts", ["a", "ab"])
async def test_it_knows_of_an_instruction_and_of_what_a_repair_did(parts):
    pay, _ = recorded("pay")

    def script(request):
        if "submit_verdict" in request.tools and not run.state.instructions:
            run.steer("Never use red.")
        elif "An earlier attempt" in request.opening:
            return [call("pay", text="seven"), "Sorted."][request.turn]
        return None

    model = ScriptedModel(script, plan=[*map(part, parts)])
    async with supervising(model, [pay]) as supervisor:
        run = await supervisor.start("Settle up.", plan=True, verify=True)
        await run.result()
        await supervisor.run("Well?", follows=run.id, verify=False)
    told = str(model.requests[-1].messages)
    assert "Never use red." in told and "did seven" in told


async def test_an_agent_that_is_gone_is_not_replaced_by_one_with_every_tool(journal):
    plan, agents = Plan([Subtask("a", "Read.", agent="reader")]), {"reader": Agent("R.", tools=[])}
    async with supervising(chatting(), agents=agents, journal=journal) as supervisor:
        first = await supervisor.run("Read.", plan=plan)
    async with supervising(chatting(), journal=journal) as supervisor:
        with pytest.raises(UsageError, match="there is no agent 'reader'"):
            await supervisor.run("More.", follows=first.run_id)
