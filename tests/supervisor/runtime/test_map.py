"""Many tasks under one budget."""

import os
import random
import re
import sys
from collections import Counter

import anyio
import pytest
from pexpect.fdpexpect import fdspawn

from outlay import Budget, Conflict, Decision, ToolContext, UsageError, tool
from outlay.testing import Reply, ScriptedModel, call
from support.rig import job, recorded, runaway, supervising
from support.sweeps import sweep

pytestmark = pytest.mark.virtual_time


def rows(count):
    return [f"Label row {n}." for n in range(count)]


def number_in(request):
    return int(re.search(r"row (\d+)", request.opening)[1])


def labelling(thinking=900):
    return ScriptedModel(
        lambda q: Reply(str(number_in(q)), thinking=thinking, delay=random.random())
    )


async def test_results_are_typed_and_in_order_for_one_call_each():
    model = labelling()
    async with supervising(model, [], plan=False) as supervisor:
        results = await supervisor.map(iter([*rows(40), "Label row 0."]), Budget(usd=5), output=int)
    assert ([each.output for each in results], model.calls) == ([*range(40), 0], 41)


async def test_a_second_call_carries_on_in_any_order_and_pays_for_nothing_twice(journal):
    model, setup = labelling(), {"journal": journal, "name": "batch"}
    async with supervising(model, **setup) as supervisor:
        first = await supervisor.map(rows(60), Budget(usd=0.3), key="night", output=int)
        assert 0.25 < model.usd <= 0.3 and first[-1].stop_reason == "usd"
        spent = model.usd
        await supervisor.map(rows(60)[40:], Budget(usd=0.3), key="night", output=int)
        assert model.usd == spent, "the rows that were left out still count"
    async with supervising(model, **setup) as supervisor:
        second = await supervisor.map(rows(70)[::-1], Budget(usd=2), key="night", output=int)
    assert ([each.output for each in second], model.calls) == ([*range(70)][::-1], 70)
    assert sum(each.spent.usd for each in second) == pytest.approx(model.usd)


@pytest.mark.parametrize("seed", sweep(range(6), 2))
@pytest.mark.slow
async def test_the_budget_holds_through_interruptions_and_rows_of_every_size(seed):
    dice, answered = random.Random(seed), Counter()

    def script(request):
        row = number_in(request)
        if row % 10 == 3:
            return runaway(size=3_000)(request) if request.may_call else "Some."
        answered[row] += 1
        fault = dice.choice([None] * 9 + ["cut"])
        return Reply("ok", thinking=dice.choice([20, 900, 9_000]), delay=dice.random(), fault=fault)

    model, budget = ScriptedModel(script, keep_requests=False), Budget(usd=dice.choice([0.4, 2]))
    async with supervising(model) as supervisor:
        for _ in range(3):
            with anyio.move_on_after(2 * dice.random()):
                await supervisor.map(rows(20), budget, key="k")
        results = await supervisor.map(rows(20), budget, key="k")
        charged = (await supervisor.tenants.get("default")).spent_usd
    assert model.usd <= charged <= budget.usd
    assert charged > budget.usd - 0.15 or "usd" not in [each.stop_reason for each in results]
    assert sum(each.spent.usd for each in results) == pytest.approx(charged)


async def test_a_runaway_starves_no_other_row_and_a_long_row_gets_more():
    def script(request):
        row = number_in(request)
        answer = Reply("ok", thinking=20_000 if row == 1 else 20)
        return answer if row else runaway(thinking=900)(request)

    async with supervising(ScriptedModel(script)) as supervisor:
        results = await supervisor.map(rows(30), Budget(usd=2.5))
    assert [each.stop_reason for each in results] == ["usd"] + ["done"] * 29


async def test_if_every_row_is_large_the_money_goes_on_finishing_some():
    model = labelling(12_000)
    async with supervising(model) as supervisor:
        results = await supervisor.map(rows(200), Budget(usd=3))
    assert sum(each.status == "completed" for each in results) * 0.12 > 0.8 * 3


@pytest.mark.parametrize(
    ("budget", "reason", "done"),
    [(Budget(steps=12), "steps", 12), (Budget(usd=0.3, deadline=5), "deadline", None)],
)
async def test_the_other_limits_are_the_whole_batchs_too(budget, reason, done):
    model, began = labelling(20), anyio.current_time()
    async with supervising(model) as supervisor:
        results = await supervisor.map(rows(50), budget)
    assert results[-1].stop_reason == reason and model.calls == (done or model.calls)
    assert anyio.current_time() - began <= (budget.deadline or 99) + 0.01


async def test_a_tenants_limits_hold():
    model = labelling()
    async with supervising(model) as supervisor:
        await supervisor.tenants.set("acme", usd=0.2, runs_at_once=2)
        results = await supervisor.map(rows(50), Budget(usd=9), tenant="acme")
    assert 0.15 < model.usd <= 0.2
    assert {each.stop_reason for each in results} == {"done", "tenant"}


async def test_a_fault_that_every_row_would_meet_stops_it_and_the_next_call_goes_on():
    replies = [Reply(status=401)]
    model = ScriptedModel(lambda _: replies[0])
    async with supervising(model) as supervisor:
        results = await supervisor.map(rows(40), key="k")
        assert len(model.requests) < 15 and all("401" in each.error for each in results)
        replies[0] = "ok"
        assert {each.answer for each in await supervisor.map(rows(40), key="k")} == {"ok"}


async def test_a_row_that_awaits_approval_is_taken_up_by_the_next_call():
    send, sent = recorded("send", "irreversible")
    model = ScriptedModel({"row 1": [call("send", text="x"), "Sent."]})
    async with supervising(model, [send]) as supervisor:
        first = await supervisor.map(rows(3), key="k")
        await supervisor.decide((await supervisor.approvals())[0].id, Decision(True))
        second = await supervisor.map(rows(3), key="k")
    assert (first[1].status, second[1].answer, sent) == ("waiting", "Sent.", ["x"])


async def test_one_key_has_one_call_at_a_time():
    async with supervising(labelling()) as supervisor, anyio.create_task_group() as group:
        group.start_soon(lambda: supervisor.map(rows(9), key="k"))
        await anyio.sleep(0.01)
        with pytest.raises(Conflict, match="Another call"):
            await supervisor.map(rows(9), key="k")


@pytest.mark.parametrize(
    ("tasks", "options", "said"),
    [
        ("One task.", {}, "a list of tasks"),
        (["Fine.", None], {}, "task at index 1 must be text"),
        (["Fine."], {"key": 7}, "key must be a string"),
        (["Fine."], {"tenant": "nobody"}, "no tenant"),
        (["Fine."], {"budget": Budget(usd=0.001)}, "doesn't cover one call"),
    ],
)
async def test_mistakes_are_refused_before_spending(tasks, options, said):
    async with supervising(model := ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match=said):
            await supervisor.map(tasks, **options)
    assert not model.calls


async def test_a_terminal_gets_a_progress_bar(monkeypatch):
    near, far = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with fdspawn(near, timeout=60) as screen, os.fdopen(far, "w") as terminal:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            async with supervising(labelling()) as supervisor:
                await supervisor.map(rows(3))
        screen.expect_exact("3/3")  # A terminal hands on what is written to it later, in pieces.


async def test_of_two_calls_that_start_together_one_is_refused():
    model, refused = labelling(), []

    async def attempt(tasks):
        try:
            await supervisor.map(tasks, Budget(usd=0.2), key="k")
        except Conflict as conflict:
            refused.append(conflict)

    async with supervising(model) as supervisor:
        await anyio.amap(attempt, [rows(40), rows(40)[::-1]])
    assert (len(refused), model.usd <= 0.2) == (1, True)


async def test_another_context_gets_rows_of_its_own():
    async with supervising(labelling()) as supervisor:
        [one], [other], [again] = [
            await supervisor.map(rows(1), key="k", context=user) for user in "aba"
        ]
    assert one.run_id == again.run_id != other.run_id


async def test_a_slice_running_out_is_no_reason_to_skimp_or_to_warn(caplog):
    model = ScriptedModel(lambda q: job(30 if number_in(q) else 1, thinking=900)(q))
    async with supervising(model, fallback=["claude-haiku-5-5"]) as supervisor:
        results = await supervisor.map(rows(3), Budget(usd=1.2))
    assert [each.answer for each in results] == ["answer k"] * 3
    assert (model.calls, {r.model for r in model.requests}) == (64, {"claude-sonnet-5-6"})
    assert not caplog.records


async def test_the_batchs_last_money_goes_to_a_cheaper_model():
    async with supervising(model := labelling(), fallback=["claude-haiku-5-5"]) as supervisor:
        results = await supervisor.map(rows(20), Budget(usd=0.15))
    assert [results[n].models[0].model for n in (0, -1)] == [
        "claude-sonnet-5-6",
        "claude-haiku-5-5",
    ]
    assert model.usd <= 0.15


async def test_an_ample_budget_cuts_no_long_reply():
    async with supervising(model := labelling(9_000)) as supervisor:
        await supervisor.map(rows(10), Budget(usd=20))
    assert model.calls == 10


async def test_a_tool_that_overcharges_stops_it():
    @tool(effect="read", max_usd=0.01)
    async def pay(context: ToolContext) -> None:
        """Pay."""
        context.charge(usd=0.02)

    async with supervising(model := ScriptedModel([call("pay")]), [pay]) as supervisor:
        results = await supervisor.map(rows(40), Budget(usd=5))
    assert model.calls <= 4 and "raise its max_usd" in results[-1].error


@pytest.mark.parametrize("bad", [range(6), range(10, 16)])
async def test_a_stretch_of_bad_rows_does_not_block_the_rest(bad):
    model = ScriptedModel(lambda q: Reply(status=400) if number_in(q) in bad else "ok")
    async with supervising(model) as supervisor:
        for _ in range(2):
            results = await supervisor.map(rows(40), Budget(usd=0.3), key="k")
    assert [n for n, each in enumerate(results) if each.status != "completed"] == [*bad]


async def test_waiting_for_a_tenant_ends_with_a_row_or_at_the_deadline():
    async with supervising(labelling(20)) as supervisor:
        await supervisor.tenants.set("default", runs_at_once=2, runs_per_minute=6)
        began = anyio.current_time()
        results = await supervisor.map(rows(9), Budget(usd=5, deadline=4))
    assert Counter(each.stop_reason for each in results) == {"done": 6, "deadline": 3}
    assert anyio.current_time() - began < 4.1


async def test_closing_the_supervisor_lets_the_rows_in_flight_finish():
    model = labelling()
    async with anyio.create_task_group() as group, supervising(model) as supervisor:
        batch = group.start_soon(supervisor.map, rows(99), Budget(usd=5))
        await anyio.sleep(1)
    done = [each for each in batch.return_value if each.run_id]
    assert {each.status for each in done} == {"completed"} and len(done) == model.calls < 99
