"""A program's calls when they fail, are left, or come all at once."""

import contextlib
import json
import random

import anyio
import pytest

from outlay import Budget, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.outside import LOOKUP, asking, at_once, bound, on_account, task, visiting
from support.rig import supervising
from support.sweeps import sweep

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_is_passed_on_and_never_retried(stream):
    # The status that is seen, whether the response ends cleanly, and whether it is charged.
    cases = {
        Reply("Busy", status=529, retry_after=7): (529, True, False),
        Reply("No", status=400): (400, True, False),
        Reply("Late", status=504): (504, True, True),
        Reply("Hi", fault="cut"): (200, False, True),
        Reply("Hi", fault="eof"): (200, True, True),
        Reply("Hi", fault="stall"): (200, False, True),
        Reply("Hi", fault="drop"): (502, True, True),
        Reply("Hi", fault="unreachable"): (502, True, False),
        Reply("Hi", fault="overloaded"): (200 if stream else 529, True, False),
        Reply("Hi", fault="error"): (200 if stream else 504, True, True),
    }
    model = ScriptedModel(lambda request: list(cases)[request.attempt])
    async with on_account(model) as program:
        seen = [await program.send(asking(stream=stream)) for _ in cases]
    charged = [bool(reply.unconfirmed) for _, reply in program.calls]
    assert [(r.status, r.whole, c) for r, c in zip(seen, charged, strict=True)] == [*cases.values()]
    busy = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
    assert (seen[0].body, seen[0].headers["retry-after"]) == (json.dumps(busy).encode(), "7")
    assert {r.headers["x-should-retry"] for r in seen if r.status == 502} == {"true"}
    assert (len(model.requests), program.result.stop_reason) == (len(cases), "done")


@pytest.mark.parametrize(
    ("result", "reply"),
    [([], Reply(fault="drop")), ("word " * 2_000, Reply("Hi.", usage={"input_tokens": 1}))],
    ids=["missing", "too low"],
)
async def test_a_prompt_that_ends_in_results_costs_its_bound_if_its_count_is_no_good(result, reply):
    async with on_account(ScriptedModel([call("lookup"), reply])) as program:
        await program.turn(body := task())
        body["messages"][-1]["content"][0]["content"] = result
        await program.send(body)
    held, paid = program.calls[-1]
    assert paid.unconfirmed and paid.cost.tokens > bound(held)


async def test_hanging_up_is_free_while_waiting_and_costs_the_real_price_in_mid_stream():
    model = ScriptedModel([Reply("Slowly.", delay=10)])
    body = asking(stream=True, max_tokens=16_000)
    async with on_account(model, Budget(usd=0.25)) as program:
        responses = await at_once(program.send(body, patience=n) for n in (3.5, 3.5, 3.5))
        assert (await program.send(body)).whole
    assert sorted(r.body.count(b"event: ping") for r in responses) == [0, 0, 3]
    spent = program.result.spent
    assert (model.calls, spent.usd, spent.unconfirmed_usd) == (2, pytest.approx(model.usd), 0)


@pytest.mark.parametrize(("usd", "cap"), [(1, None), (100, 1)])
async def test_fifty_at_once_wait_for_room(usd, cap):
    model = ScriptedModel([Reply("Hi.", thinking=1_000)], latency=0.1)
    async with on_account(model, Budget(usd=usd), cap=cap) as program:
        responses = await at_once(program.send(asking(max_tokens=8_000)) for _ in range(50))
    assert {(r.status, r.json["stop_reason"]) for r in responses} == {(200, "end_turn")}
    assert 0.5 < program.result.spent.seconds < 2.5  # In neither one wave nor fifty.
    assert (program.result.stop_reason, program.result.spent.usd) == (
        "done",
        pytest.approx(model.usd),
    )


async def test_a_slight_call_does_not_wait_behind_large_ones():
    async def slight():
        await anyio.sleep(1)
        return await program.send(asking("Quick.", max_tokens=20))

    model = ScriptedModel({"Quick": "Hi.", "Hello": Reply("Slowly.", delay=10)})
    async with on_account(model, cap=5) as program:
        began, large = anyio.current_time(), asking(max_tokens=64_000)
        *others, quick = await at_once([*(program.send(large) for _ in range(20)), slight()])
    assert quick.times[-1] - began < 2 < 15 < max(each.times[-1] for each in others) - began


async def test_an_accounts_result_comes_after_its_block_and_says_what_that_raised():
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match="only after its block"):
            async with supervisor.account() as account:
                await account.result()
        assert (await account.result()).error.startswith("Its block raised UsageError(")


async def test_a_call_in_flight_when_the_account_closes_is_cut_and_charged_in_full():
    model = ScriptedModel([Reply("Slowly.", delay=100)])
    async with anyio.create_task_group() as group, on_account(model) as program:
        group.start_soon(program.send, asking())
        await anyio.sleep(1)
    ((hold, reply),) = program.calls
    assert reply.cost == hold.held


async def test_a_server_that_reports_more_than_was_held_stops_the_run():
    model = ScriptedModel([Reply("Hi.", usage={"output_tokens": 50_000})])
    async with supervising(model) as supervisor, visiting(supervisor) as program:
        assert (await program.send(asking())).status == 200
        assert (await program.send(asking())).refusal[:2] == (429, "billing_error")
    assert (program.result.stop_reason, model.calls) == ("error", 1)
    assert "reported more" in program.result.error
    assert program.result.spent.usd == pytest.approx(model.usd)


@pytest.mark.parametrize("seed", sweep(range(20), 8))
async def test_no_mix_of_conversations_edits_and_faults_passes_a_hold(seed, monkeypatch):
    dice = random.Random(seed)
    if seed % 2:  # The worst that a tokenizer may do.
        monkeypatch.setattr("outlay.testing.prompt.BYTES_PER_TOKEN", 1)

    def script(request):
        faults = ["cut", "eof", "drop", "overloaded", "unreachable", "error"]
        arguments = {"query": dice.random(), "size": dice.choice([10, 3_000, 40_000])}
        return Reply(
            "word " * dice.choice([0, 5, 500]),
            [("lookup", arguments)] * dice.choice([0, 1, 1, 1, 1]),
            thinking=dice.choice([1, 20, 3_000, 30_000]),
            delay=dice.random(),
            fault=dice.choice(faults) if dice.random() < 0.15 else None,
            usage={"inference_geo": dice.choice(["us", "global"])},
        )

    def edit(body):
        change = dice.choice(
            [
                {"system": "rule " * dice.randrange(1, 3_000)},
                {"tools": [LOOKUP, LOOKUP | {"name": "more", "description": "é" * 4_000}]},
                {"messages": body["messages"][:1] + body["messages"][3:]},
                {"model": dice.choice(["claude-haiku-4-5", "claude-opus-5-6"])},
                {"cache_control": {"type": "ephemeral", "ttl": dice.choice(["5m", "1h"])}},
            ]
        )
        body |= change
        if change.keys() & {"system", "tools", "messages"}:  # Thinking is bound to those.
            for message in body["messages"][1::2]:
                rest = [block for block in message["content"] if block["type"] != "thinking"]
                message["content"] = rest or [{"type": "text", "text": "Hm."}]

    async def talk(name):
        body = task(dice.choice("AB"), max_tokens=dice.choice([1_500, 16_000, 64_000]))
        headers = {"x-claude-code-agent-id": str(name)} if name % 2 else {}
        for _ in range(10):
            if dice.random() < 0.25:
                edit(body)
            if dice.random() < 0.25:
                await program.send(body | {"stream": True}, headers=headers, patience=dice.random())
            with contextlib.suppress(ValueError):  # The reply was cut.
                response = await program.turn(body, headers)
                assert response.status in (200, 429, 502, 504, 529), response.body
                if response.status == 429:
                    return
            if body["messages"][-1]["role"] == "assistant":
                body["messages"].append({"role": "user", "content": "Go on."})

    usd, model = dice.choice([0.05, 0.3, 1, 4]), ScriptedModel(script)
    budget = Budget(usd=usd, **dice.choice([{}, {}, {"tokens": 150_000}, {"steps": 9}]))
    async with on_account(model, budget, cap=dice.choice([None, None, usd / 2])) as program:
        await at_once(map(talk, range(dice.randint(1, 4))))
    assert program.result.stop_reason != "error"
    assert all(reply.usage.prompt <= bound(hold) for hold, reply in program.calls)
