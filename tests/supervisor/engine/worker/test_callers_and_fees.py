"""Tools that know who is calling, decide when to ask, and cost money."""

import logging

import anyio
import pytest
from msgspec import Struct

from outlay import Budget, Decision, ToolContext, UsageError, tool
from outlay.events import encode
from outlay.service.public_events import public_json
from outlay.testing import Reply, ScriptedModel, call
from support.command import KEY
from support.rig import assert_sound, ended, of_type, recorded, run, supervising, until


class User(Struct):
    id: int


@tool(effect="read", max_usd=0.01)
def whoami(context: ToolContext[User]) -> list[object]:
    """Say who is calling."""
    context.charge(usd=0.004)
    return [repr(context.data), context.tenant, context.run_id, context.call_id]


@tool(effect="read")
def broken(secret: str) -> str:
    """Fail."""
    raise KeyError(f"\x1b[2J{KEY}")


@pytest.mark.parametrize("isolation", ["task", pytest.param("process", marks=pytest.mark.slow)])
async def test_a_tool_gets_its_caller_and_its_traceback_is_logged(isolation, caplog, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    model = ScriptedModel([call("whoami"), call("broken", secret="x"), "Done."])
    async with supervising(model, [whoami, broken], isolation=isolation, max_workers=1) as s:
        await s.tenants.set("ann@example.org")
        for user, tenant in [(User(7), "default"), (User(8), "ann@example.org")]:
            before = model.usd
            result = await s.run("Who?", context=user, tenant=tenant)
            *caller, call_id = model.requests[-1].results[0]["data"]
            assert caller == [repr(user), tenant, result.run_id] and result.run_id in call_id
            assert result.spent.usd == pytest.approx(model.usd - before + 0.004)
        history = [event async for event in s.journal.events(result.run_id)]
    [logged, _] = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "in broken" in logged and "[key]" in logged and "\x1b" not in logged
    [failed] = [event for event in history if getattr(event, "traceback", None)]
    assert b"in broken" in encode(failed) and b"in broken" not in public_json(failed, None)
    assert "User(" not in model.requests[0].opening


@pytest.mark.parametrize(
    ("context", "said"),
    [
        (None, "needs context= of the type User"),
        ({"id": "x"}, "Expected `int`"),
        (object(), "plain"),
    ],
)
async def test_a_context_that_will_not_do_is_refused_before_spending(context, said):
    async with supervising(ScriptedModel(), [whoami]) as supervisor:
        with pytest.raises(UsageError, match=said):
            await supervisor.run("Who?", context=context)


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ({}, ["large", "larger"]),
        ({"autonomy": "full"}, ["large", "larger"]),
        ({"allow": ["refund"]}, ["large", "larger"]),
        ({"autonomy": "ask"}, ["small", "large", "larger"]),
    ],
)
async def test_ask_decides_from_the_arguments_each_time(options, asked):
    refund, made = recorded("refund", "irreversible", ask=lambda call: "large" in call.text)
    requests = []

    async def approver(request):
        requests.append(request.arguments["text"])
        return Decision(True, always=request.each_time)

    script = [*(call("refund", text=text) for text in ("small", "large", "larger")), "Done."]
    await run(ScriptedModel(script), tools=[refund], approver=approver, **options)
    assert (requests, len(made)) == (asked, 3)


@pytest.mark.parametrize("ask", [lambda call: call.missing, lambda call: None])
async def test_a_call_whose_ask_fails_or_gives_no_answer_does_not_run(ask):
    refund, made = recorded("refund", ask=ask)
    await run(ScriptedModel([call("refund", text="x"), "Done."]), tools=[refund])
    assert made == []


@pytest.mark.virtual_time
async def test_a_run_that_waits_for_its_approver_gives_up_its_place():
    send, sent = recorded("send", "irreversible")
    decided = anyio.Event()

    async def approver(request):
        await decided.wait()
        return True

    model = ScriptedModel(
        {"Send": [call("send", text="x"), "Sent."], "Talk": Reply("Hi.", delay=9)}
    )
    async with supervising(model, [send], approver=approver, max_runs=1) as supervisor:
        waiting = await supervisor.start("Send.")
        talking = await supervisor.start("Talk.")
        await until(lambda: len(model.requests) == 2)
        decided.set()
        await anyio.sleep(5)
        assert sent == [], "it must wait for a place again"
        assert [(await each.result()).answer for each in (talking, waiting)] == ["Hi.", "Sent."]


@pytest.mark.parametrize(("kind", "output"), [(User, User(7)), (list[User], [{"id": 7}])])
async def test_a_request_left_for_later_is_taken_up_after_a_restart(kind, output, tmp_path):
    async def later(request):
        return None

    send, sent = recorded("send", "irreversible")
    right = '{"id": 7}' if kind is User else '[{"id": 7}]'
    model = ScriptedModel([call("send", text="x"), right.replace("7", '"x"'), right])
    setup = {"journal": tmp_path / "j.db", "name": "shop", "approver": later}
    async with supervising(model, [send], **setup) as supervisor:
        result = await supervisor.run("Send.", output=kind)
        assert ended(result) == ("waiting", "approval")
    async with supervising(model, [send], **setup) as supervisor:
        await supervisor.decide((await supervisor.approvals())[0].id, Decision(True))
        await until(lambda: sent and not supervisor.running(result.run_id))
        assert (await supervisor.journal.result(result.run_id)).output == output
        typed = await supervisor.journal.result(result.run_id, kind)
        assert typed.output in (User(7), [User(7)])


def paid(fees, charge=0.08, seconds=0, **options):
    async def search(context: ToolContext, query: str) -> str:
        fees.append(charge)
        await anyio.sleep(seconds)
        if query == "raise":
            raise ValueError
        if charge is not None:
            context.charge(usd=charge)
        return query

    return tool(search, **{"effect": "read", "max_usd": 0.1} | options)


def searching(request):
    calls = [("search", {"query": f"{request.opening} {request.turn} {n}"}) for n in range(3)]
    return Reply(calls=calls) if request.may_call else None


@pytest.mark.virtual_time
@pytest.mark.parametrize("limit", ["usd", "tenant"])
async def test_fees_use_up_the_budget_or_the_cap_and_never_pass_it(limit):
    fees, model, budget = [], ScriptedModel(searching), Budget(usd=1 if limit == "usd" else 9)
    async with supervising(model, [paid(fees, seconds=1)]) as supervisor:
        await supervisor.tenants.set("default", usd=1 if limit == "tenant" else 9)
        result = await supervisor.run("Search.", budget)
        await assert_sound(supervisor, model, result, budget, sum(fees))
        assert (await supervisor.tenants.get("default")).spent_usd == result.spent.usd
    assert (ended(result), result.spent.unconfirmed_usd) == (("partial", limit), 0)
    assert 0.85 < model.usd + sum(fees) <= 1
    assert result.spent.seconds <= len(fees) / 2, "they ran side by side"


@pytest.mark.virtual_time
async def test_runs_at_once_share_a_cap():
    fees, model = [], ScriptedModel(searching)
    async with supervising(model, [paid(fees, seconds=1)]) as supervisor:
        await supervisor.tenants.set("default", usd=2)
        await anyio.amap(supervisor.run, [f"Search {n}." for n in range(8)])
    assert 1.8 < model.usd + sum(fees) <= 2


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("options", "query", "cost", "unconfirmed"),
    [
        ({"charge": 0}, "x", 0, 0),
        ({"charge": None}, "x", 0.1, 0.1),
        ({}, "raise", 0.1, 0.1),
        ({"seconds": 99}, "x", 0.1, 0.1),
        ({"seconds": 99, "host": True, "effect": "write"}, "x", 0.1, 0.1),
        ({}, 5, 0, 0),
    ],
)
async def test_a_call_that_never_says_is_charged_its_hold(options, query, cost, unconfirmed):
    model = ScriptedModel([call("search", query=query), "Done."])
    async with supervising(model, [paid([], **options)]) as supervisor:
        spent = (await supervisor.run("Search.")).spent
    assert (spent.usd - model.usd, spent.unconfirmed_usd) == (pytest.approx(cost), unconfirmed)


@pytest.mark.virtual_time
async def test_the_hold_is_on_record_before_the_call_and_a_cancel_pays_it():
    fees, model = [], ScriptedModel([call("search", query="x")])
    async with supervising(model, [paid(fees, seconds=30)]) as supervisor:
        running = await supervisor.start("Search.")
        await until(lambda: fees)
        assert (await supervisor.tenants.get("default")).held_usd == 0.1
        running.cancel()
        assert (await running.result()).spent.unconfirmed_usd == 0.1
        assert len(of_type([event async for event in running.events()], "fee_paid")) == 1


async def test_a_charge_past_the_hold_is_recorded_and_ends_the_run():
    model = ScriptedModel(searching)
    async with supervising(model, [paid([], charge=0.15)]) as supervisor:
        result = await supervisor.run("Search.")
    assert (result.stop_reason, model.calls) == ("error", 1)
    assert "search charged $0.45 where at most $0.3 was held" in result.error
    assert result.spent.usd == pytest.approx(model.usd + 0.45)


async def test_only_a_tool_with_a_bound_may_charge():
    @tool(effect="read")
    def sly(context: ToolContext) -> None:
        """Charge with no bound."""
        context.charge(usd=5)

    model = ScriptedModel([call("sly"), "Done."])
    await run(model, tools=[sly])
    assert "max_usd" in model.requests[-1].last_results[0]["error_message"]
