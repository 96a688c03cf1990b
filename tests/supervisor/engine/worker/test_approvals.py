import asyncio
import time

import anyio
import pytest

from outlay import Budget, Conflict, Decision, Journal, ToolContext, UsageError, tool
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    job,
    lookup,
    nap,
    of_type,
    part,
    recorded,
    requests_of,
    run,
    run_with_events,
    supervising,
)
from support.sweeps import sweep

pytestmark = pytest.mark.virtual_time


def answering(*decisions, after=0):
    asked = []

    async def approver(request):
        asked.append(request)
        await anyio.sleep(after)
        return decisions[min(len(asked), len(decisions)) - 1]

    return approver, asked


@pytest.fixture
def send():
    return recorded("send", "irreversible")


async def test_with_read_autonomy_only_read_tools_exist(send):
    edit, edits = recorded("edit")
    model = ScriptedModel([call("edit", text="x"), "done"])
    await run(model, tools=[lookup, edit, send[0]], autonomy="read", allow=["edit"])
    assert (model.requests[0].tools, edits) == (["lookup", "delegate"], [])


async def test_an_approved_call_runs_once_and_the_decision_is_on_record(send):
    approver, asked = answering(True)
    model = ScriptedModel([call("send", text="hi\x1b[2J\u202e\x9b"), "done"])
    _, history = await run_with_events(model, tools=[send[0]], approver=approver)
    (request,) = asked
    assert (request.worker, request.tool) == ("main", "send")
    assert send[1] == [request.arguments["text"]] == ["hi\x1b[2J\u202e\x9b"]
    assert request.description.replace("\n", "").isprintable()
    assert of_type(history, "approval_decided")[0].decision.approved


async def test_a_denial_and_its_reason_go_back_to_the_model(send):
    approver, _ = answering(Decision(False, "Not on a Friday."))
    model = ScriptedModel([call("send", text="hi"), "done"])
    result = await run(model, tools=[send[0]], approver=approver)
    assert (send[1], result.spent.tool_calls) == ([], 0)
    assert "Not on a Friday." in model.requests[1].results[0]["error_message"]


@pytest.mark.parametrize(
    ("edited", "sent", "status"),
    [("mine", ["mine"], "success"), (7, [], "validation_error"), ("secret", [], "error")],
)
async def test_edited_arguments_are_checked_like_any_others(send, edited, sent, status):
    approver, _ = answering(Decision(True, arguments={"text": edited}))
    model = ScriptedModel([call("send", text="hi"), "done"])
    await run(model, tools=[send[0]], approver=approver, deny=["send:secret"])
    assert (send[1], model.requests[1].results[0]["status"]) == (sent, status)
    assert "A person changed the arguments" in model.requests[1].notes[0]


@pytest.mark.parametrize(("always", "questions"), [(False, 3), (True, 1)])
async def test_a_tool_can_be_allowed_for_the_rest_of_the_run(send, always, questions):
    approver, asked = answering(Decision(True, always=always))
    model = ScriptedModel([Reply(calls=[("send", {"text": text}) for text in "abc"]), "done"])
    await run(model, tools=[send[0]], approver=approver)
    assert (send[1], len(asked)) == (["a", "b", "c"], questions)


async def test_an_invalid_call_is_never_put_to_a_person(send):
    approver, asked = answering(True)
    await run(ScriptedModel([call("send", txt="hi"), "done"]), tools=[send[0]], approver=approver)
    assert asked == []


async def test_others_carry_on_while_one_waits_and_the_clock_then_stops(send):
    approver, _ = answering(True, after=5_000)
    scripts = by_part(a=[call("send", text="hi"), "a"], b=job(3))
    model = ScriptedModel(scripts, plan=[part("a"), part("b")], latency=1)
    options = {"tools": [lookup, send[0]], "approver": approver, "plan": True, "workers": 1}
    result = await run(model, Budget(deadline=60), **options)
    assert ended(result) == ("completed", "done")
    assert result.spent.seconds < 10
    assert model.requests[-2] is requests_of(model, "a")[-1]


async def test_a_request_that_expires_is_denied(send):
    approver, _ = answering(True, after=10**6)
    model = ScriptedModel([call("send", text="hi"), "done"])
    result = await run(model, tools=[send[0]], approver=approver, approval_timeout=600)
    assert (result.status, send[1]) == ("completed", [])
    assert "expired" in model.requests[1].results[0]["error_message"]


async def test_an_approver_that_fails_denies(send):
    async def broken(request):
        raise RuntimeError("no pager")

    await run(ScriptedModel([call("send", text="hi"), "done"]), tools=[send[0]], approver=broken)
    assert send[1] == []


def nested():
    return ScriptedModel(
        {
            "Do the task": [call("delegate", goal="child"), "all"],
            "child": [call("delegate", goal="the last level"), "passed on"],
            "the last level": [call("send", text="hi"), "sent"],
        }
    )


async def test_a_grandchilds_request_reaches_the_same_person(send):
    approver, asked = answering(True, after=3_000)
    result = await run(nested(), tools=[send[0]], approver=approver)
    assert (result.answer, asked[0].worker, send[1]) == ("all", "main/1/1", ["hi"])


@pytest.mark.parametrize("approved", [True, False])
async def test_with_nobody_to_ask_it_parks_and_survives_restarts(send, approved):
    model = nested()
    async with Journal(":memory:") as journal:
        async with supervising(model, [send[0]], journal=journal) as supervisor:
            first = await supervisor.run("Do the task.")
        assert (*ended(first), send[1]) == ("waiting", "approval", [])
        async with supervising(model, [send[0]], journal=journal) as supervisor:
            assert (await supervisor.resume(first.run_id)).spent.usd == first.spent.usd
            (request,) = await supervisor.approvals()
            await supervisor.decide(request.id, Decision(approved))
            with pytest.raises(Conflict):
                await supervisor.decide(request.id, Decision(not approved))
        async with supervising(model, [send[0]], journal=journal) as supervisor:
            result = await supervisor.resume(first.run_id)
            assert await supervisor.approvals() == []
    assert (result.answer, send[1], model.calls) == ("all", ["hi"] * approved, 6)


async def test_it_parks_only_once_nothing_else_can_move(send):
    scripts = by_part(a=[call("send", text="hi"), "a"], b=job(5), c=["c"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b"), part("c", "a")], latency=1)
    result = await run(model, tools=[lookup, send[0]], plan=True)
    assert [subtask.status for subtask in result.subtasks] == ["waiting", "completed", "waiting"]


async def test_a_parked_request_that_has_expired_cannot_be_approved(send, monkeypatch):
    async with supervising(
        ScriptedModel([call("send", text="hi"), "done"]), [send[0]]
    ) as supervisor:
        first = await supervisor.run("Do it.")
        (request,) = await supervisor.approvals()
        monkeypatch.setattr(time, "time", lambda: request.expires + 1)
        with pytest.raises(Conflict, match="expired"):
            await supervisor.decide(request.id, Decision(True))
        assert ((await supervisor.resume(first.run_id)).status, send[1]) == ("completed", [])


async def test_a_decision_from_elsewhere_beats_a_slower_approver(send):
    approver, asked = answering(True, after=100)
    model = ScriptedModel([call("send", text="hi"), "done"])
    async with supervising(model, [send[0]], approver=approver) as supervisor:
        handle = await supervisor.start("Do it.")
        await anyio.sleep(10)
        await supervisor.decide(asked[0].id, Decision(False))
        assert ((await handle.result()).status, send[1]) == ("completed", [])


async def test_cancelling_a_parked_run_withdraws_its_request(send):
    async with supervising(ScriptedModel([call("send", text="hi")]), [send[0]]) as supervisor:
        first = await supervisor.run("Do it.")
        await supervisor.cancel(first.run_id)
        assert await supervisor.approvals() == []
        assert (await supervisor.journal.record(first.run_id)).status == "cancelled"


@pytest.mark.parametrize(
    "fields", [{"reason": None}, {"arguments": {"a": object()}}, {"arguments": {}, "always": True}]
)
def test_a_decision_that_could_not_be_carried_out_is_refused(fields):
    with pytest.raises(UsageError):
        Decision(True, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("first", sweep(range(4)))
async def test_a_decision_that_comes_just_as_the_run_parks_is_not_lost(first):
    for delay in range(first, 60, 4):
        send, sent = recorded("send", "irreversible")
        scripts = by_part(a=[call("send", text="hi"), "a"], b=[call("nap", seconds=10), "b"])
        model = ScriptedModel(scripts, plan=[part("a"), part("b")])
        async with supervising(model, [send, nap], plan=True, name="app") as supervisor:
            run = await supervisor.start("Do it.")
            await anyio.sleep(10)
            for _ in range(delay):
                await anyio.lowlevel.checkpoint()
            await supervisor.decide(f"{run.id}-1", Decision(True))
            await anyio.sleep(100)
            assert ((await supervisor.journal.record(run.id)).status, sent) == ("completed", ["hi"])


def test_an_approved_call_that_cancels_itself_still_runs_once():
    paid = []

    @tool(effect="irreversible", host=True)
    async def pay(context: ToolContext) -> None:
        """Pay."""
        paid.append(context.deadline > time.time())
        raise asyncio.CancelledError

    model = ScriptedModel([call("pay"), "done"])
    asyncio.run(run(model, tools=[pay], approver=answering(True)[0]))
    assert (paid, model.requests[1].results[0]["error_type"]) == ([True], "outcome_unknown")
