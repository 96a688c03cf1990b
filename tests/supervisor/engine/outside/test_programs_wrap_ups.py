"""A program that must stop gets to end in words, and is then refused."""

import copy

import anyio
import pytest

from outlay import Budget
from outlay.testing import Reply, ScriptedModel, call
from support.outside import asking, at_once, on_account, task, visiting
from support.relay import Relay, refusing
from support.rig import ended, job, runaway, supervising

pytestmark = pytest.mark.virtual_time

CACHED = {"cache_control": {"type": "ephemeral"}}
CIRCLES = [call("lookup", query="again")]


def words(response):
    assert (response.status, response.json["stop_reason"]) == (200, "end_turn"), response.body
    return response.json["content"][-1]["text"]


def purposes(program):
    return [call.purpose for call, _ in program.calls]


@pytest.mark.parametrize(
    ("limits", "reason", "why"),
    [
        ({"usd": 0.1}, "usd", "the money ran out"),
        ({"steps": 4}, "steps", "the steps ran out"),
        ({"tokens": 40_000}, "tokens", "the tokens ran out"),
        ({"tool_calls": 3}, "tool_calls", "the tool calls ran out"),
        ({"deadline": 50}, "deadline", "the time ran out"),
        ({}, "tenant", "the tenant's cap was reached"),
        ({}, "stuck", "it was stuck"),
    ],
)
async def test_the_last_call_is_a_wrap_up_and_the_next_is_refused(limits, reason, why):
    script = CIRCLES if reason == "stuck" else runaway(size=3_000, thinking=1_000)
    model, cap = ScriptedModel({"Do": script}, latency=7), 0.1 * (reason == "tenant")
    async with on_account(model, Budget(**{"usd": 5} | limits), cap=cap) as program:
        assert "fact about" in words(await program.work(task()))
        for body in (task(), asking()):
            status, kind, said = (await program.send(body)).refusal
            assert (status, kind) == (429, "billing_error") and why in said
        assert program.account.stopped == reason
    *work, last = model.requests
    assert why in last.notes[-1] and not last.can_call
    assert last.messages[: len(work[-1].messages)] == work[-1].messages
    assert purposes(program) == ["proxied"] * len(work) + ["proxied_wrap_up"] and len(work) > 1
    assert ended(program.result) == ("partial", reason) and "fact about" in program.result.answer
    assert program.result.spent.usd == pytest.approx(model.usd)


@pytest.mark.parametrize("caching", [{}, CACHED])
async def test_a_runaway_uses_most_of_its_budget_and_work_that_fits_finishes(caching):
    def script(steps):
        return ScriptedModel({"Do": job(steps, size=8_000, thinking=8_000)})

    async with on_account(model := script(10**9)) as program:
        assert "fact about" in words(await program.work(task(max_tokens=128_000, **caching)))
    assert model.usd > 4.4 and len(model.requests[-1].messages) > 1
    async with on_account(script(5), Budget(usd=1)) as program:
        assert words(await program.work(task(max_tokens=128_000, **caching))) == "answer k"
    assert ended(program.result) == ("completed", "done")


async def test_a_giant_result_is_wrapped_up_from_an_excerpt():
    model = ScriptedModel({"Do": runaway(size=900_000)})
    async with on_account(model, Budget(usd=0.5)) as program:
        assert words(await program.work(task(system="Rules.")))
    last = model.requests[-1]
    assert "Do the task." in last.opening and "fact about k 0." in last.opening
    assert (len(last.messages), last.tools, program.result.stop_reason) == (1, [], "usd")


async def test_a_first_request_that_is_too_dear_does_not_stop_a_smaller_one():
    async with on_account(ScriptedModel(), Budget(usd=0.1)) as program:
        assert "$0.1000 is left" in (await program.send(task("x" * 100_000))).refusal[2]
        assert words(await program.send(task("x" * 35_000))) != "Done."  # Only a wrap-up fits.
        assert words(await program.send(task())) == "Done."
    assert ended(program.result) == ("completed", "done")


async def test_a_wrap_up_that_fails_may_be_tried_again():
    def script(request):
        if request.may_call:
            return runaway()(request)
        return "Last words." if request.attempt else Reply(status=529)

    async with on_account(ScriptedModel(script), Budget(usd=5, steps=3)) as program:
        assert (await program.work(body := task())).status == 529
        assert words(await program.send(body)) == "Last words."


async def test_the_same_work_in_parallel_is_not_circles_even_from_a_shared_start():
    async def branch(n):
        await anyio.sleep(n / 3)
        return words(await program.work(copy.deepcopy(start) if n % 2 else task()))

    async with on_account(ScriptedModel({"Do": job(4)}, latency=1), Budget(usd=50)) as program:
        await program.turn(start := task())
        assert await at_once(map(branch, range(14))) == ["answer k"] * 14
    assert ended(program.result) == ("completed", "done")


async def test_a_sub_agent_in_circles_is_wrapped_up_alone():
    model = ScriptedModel({"Do": job(2), "Help": CIRCLES})
    helper = {"x-claude-code-agent-id": "b", "x-claude-code-parent-agent-id": "a"}
    async with on_account(model) as program:
        await program.turn(main := task())
        assert "fact about again" in words(await program.work(task("Help."), helper))
        assert words(await program.work(main)) == "answer k"
    assert [c.sub_agent for c, _ in program.calls if c.purpose != "proxied"] == [("a", "b")]
    assert ended(program.result) == ("completed", "done")


async def test_a_runaway_sub_agent_leaves_enough_for_the_main_conversation_to_end_in_words():
    model = ScriptedModel({"Do": runaway(), "Help": runaway("h", size=3_000, thinking=2_000)})
    async with on_account(model, Budget(usd=0.3)) as program:
        await program.turn(main := task())
        helper = {"x-claude-code-agent-id": "a"}
        assert "fact about h" in words(await program.work(task("Help."), helper))
        assert "fact about k" in words(await program.work(main))
    assert program.result.stop_reason == "usd"


async def test_a_conversation_goes_on_after_its_wrap_up_on_a_new_account():
    model, body = ScriptedModel({"Do": job(5)}), task()
    async with supervising(model) as supervisor:
        async with visiting(supervisor, Budget(usd=5, steps=3)) as program:
            assert "fact about" in words(await program.work(body))
        body["messages"].append({"role": "user", "content": "Go on."})
        async with visiting(supervisor, Budget(usd=0.5)) as program:
            assert words(await program.work(body)) == "answer k"
    assert ended(program.result) == ("completed", "done")


@pytest.mark.parametrize(("deadline", "latency"), [(120, 18), (120, 22), (40, 6), (20, 7), (9, 4)])
async def test_a_wrap_up_starts_while_there_is_time_for_it(deadline, latency):
    model = ScriptedModel({"Do": runaway()}, latency=latency)
    async with on_account(model, Budget(usd=5, deadline=deadline)) as program:
        assert "fact about" in words(await program.work(task()))
    assert (program.result.stop_reason, program.result.spent.unconfirmed_usd) == ("deadline", 0)
    assert program.result.spent.seconds > deadline - 1.3 * latency


async def test_one_slow_tool_is_no_reason_to_stop_early():
    async with on_account(ScriptedModel({"Do": job(4)}), Budget(deadline=100)) as program:
        body = task()
        for seconds in (1, 60, 1):
            await program.turn(body)
            await anyio.sleep(seconds)
        assert words(await program.work(body)) == "answer k"


async def test_an_agent_that_is_stuck_inside_anothers_tool_is_wrapped_up_alone():
    async with on_account(ScriptedModel({"Do": job(2), "Help": CIRCLES})) as program:
        await program.turn(outer := task())
        assert "fact about again" in words(await program.work(task("Help.")))
        assert words(await program.work(outer)) == "answer k"
    assert ended(program.result) == ("completed", "done")


@pytest.mark.slow
async def test_each_of_many_conversations_ends_in_words():
    model = ScriptedModel({"Do": runaway(size=3_000, thinking=300)}, latency=1)
    async with on_account(model, Budget(usd=2)) as program:
        responses = await at_once(program.work(task(f"Do {n}.")) for n in range(30))
    assert all(map(words, responses)) and model.usd > 1.5


async def test_a_main_conversation_that_its_sub_agents_wake_again_still_ends_in_words():
    model = ScriptedModel({"Do": runaway(size=3_000, thinking=500)})
    async with on_account(model, Budget(usd=0.5)) as program:
        await program.turn(main := task())
        await at_once(program.work(task(), {"x-claude-code-agent-id": name}) for name in "ab")
        for news in ("A is done.", "B is done."):
            assert words(await program.work(main))
            main["messages"].append({"role": "user", "content": news})
        assert words(await program.work(main))
    assert program.result.stop_reason == "usd"


async def test_a_call_that_is_made_to_use_one_tool_is_never_wrapped_up():
    forced = task(tool_choice={"type": "tool", "name": "lookup"})
    relay = Relay(ScriptedModel(), intercept=lambda _: refusing(400, "The server's own."))
    async with on_account(relay, Budget(steps=1)) as program:
        await program.send(forced)
    assert relay.bodies == [forced]
