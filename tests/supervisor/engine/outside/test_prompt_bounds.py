"""What is held for a program's request: never less than it costs, and seldom much more."""

import base64

import pytest

from outlay import Budget, Price
from outlay.testing import Reply, ScriptedModel
from support.outside import LOOKUP, asking, bound, on_account, task, visiting
from support.rig import job, picture, supervising

pytestmark = pytest.mark.virtual_time

WINDOW = 1_000_000
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
LINKED = {"type": "document", "source": {"type": "url", "url": "http://example.invalid/a.pdf"}}


def slack(program):
    return [bound(call) - reply.usage.prompt for call, reply in program.calls]


def go_on(body, content="Go on."):
    body["messages"].append({"role": "user", "content": content})
    return body


async def test_a_conversation_that_is_recognised_is_held_tightly_with_its_hidden_thinking():
    model, body = ScriptedModel({"Do": job(4, thinking=5_000)}), task(system="rule " * 10_000)
    async with on_account(model) as program:
        for _ in range(5):
            # As programs do, it moves its mark for the cache on each turn.
            marked = body["messages"][-1]["content"][-1] if body["messages"][1:] else {}
            marked["cache_control"] = {"type": "ephemeral"}
            await program.turn(body)
            del marked["cache_control"]
        await program.send(task("Another.", system=body["system"]))
    first, *later = slack(program)
    assert first > 35_000 and all(0 < each < 1_000 for each in later)


@pytest.mark.parametrize(
    ("edit", "most_slack"),
    [
        (lambda body: {"system": "other " * 3_000}, 25_000),
        (lambda body: {"tools": [LOOKUP | {"description": "more " * 3_000}]}, 14_000),
        (lambda body: {"messages": body["messages"][:1] + body["messages"][3:]}, 4_000),
        (lambda body: {"messages": asking("new " * 3_000)["messages"]}, 10_000),
        (lambda body: {"model": "claude-opus-5-6"}, 40_000),
    ],
)
async def test_an_edited_conversation_is_still_inside_its_hold(edit, most_slack):
    model = ScriptedModel({"Do": job(2, size=9_000, thinking=0)})
    async with on_account(model) as program:
        await program.turn(body := task(system="rule " * 5_000))
        await program.turn(body)
        await program.send(body)
        assert (await program.send(body | edit(body))).status == 200
    assert 0 < slack(program)[-1] < most_slack


async def test_a_new_conversation_with_the_same_tools_is_not_held_for_them_byte_by_byte():
    tools = [LOOKUP | {"description": "word " * 10_000}]
    async with on_account(ScriptedModel()) as program:
        for name in "AB":
            await program.send(task(name, tools=tools, system=f"You are {name}."))
    assert slack(program)[1] < 2_000


async def test_what_the_server_adds_to_a_block_is_held():
    data = base64.b64encode(picture(1_900)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    deferred = {"name": "rare", "description": "word " * 4_000, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": "rare"}]
    model, body = ScriptedModel({"Do": job(9, thinking=0)}), task(tools=[LOOKUP, deferred])
    async with on_account(model) as program:
        await program.turn(body)
        for content in ([image], found, "Plain."):
            body["messages"][-1]["content"][0]["content"] = content
            await program.turn(body)
        # A reference that was counted before now stands for more.
        deferred["description"] *= 2
        body["messages"][-1]["content"][0]["content"] = "Plain again."
        await program.turn(body)
    _, for_picture, for_tool, plain, for_longer_tool = slack(program)
    assert 0 < for_picture < 2_000 and 20_000 < for_tool < 22_000 and plain < 1_000
    assert for_longer_tool > 70_000  # Where it is defined, and where it is referred to.


@pytest.mark.parametrize(
    ("block", "is_known_later"), [(PDF, True), ({"type": "novel"}, True), (LINKED, False)]
)
async def test_a_block_whose_bytes_say_nothing_is_held_at_the_window(block, is_known_later):
    async with on_account(ScriptedModel()) as program:
        await program.turn(body := asking([block]))
        await program.turn(go_on(body))
    first, second = (bound(call) for call, _ in program.calls)
    assert first == WINDOW and (second < 1_000 if is_known_later else second == WINDOW)


async def test_it_is_refused_by_its_field_if_the_window_is_too_dear_or_unknown():
    prices = {"local": Price(1, 1)}
    async with on_account(ScriptedModel(), Budget(usd=1), prices=prices) as program:
        for body, words in [
            (task([PDF]), "It needs $2.2"),
            (task([PDF], model="local"), "unknown"),
        ]:
            status, _, said = (await program.send(body)).refusal
            assert status == 400 and said.startswith("messages.0.content.0: ") and words in said
        assert (await program.send(task())).status == 200
    assert program.result.stop_reason == "done"


async def test_a_longer_window_is_held_if_it_is_asked_for():
    body, beta = asking([PDF], model="claude-haiku-4-5"), "context-1m-2025-08-07"
    async with on_account(ScriptedModel([Reply(status=400)])) as program:
        await program.send(body)
        await program.send(body, headers={"anthropic-beta": beta})
        await program.send(body | {"anthropic_beta": [beta]})
    assert [bound(call) for call, _ in program.calls] == [200_000, WINDOW, WINDOW]


async def test_a_later_supervisor_recalls_thinking_from_the_journal(journal):
    model, body = ScriptedModel([Reply("Hm.", thinking=1_900)]), asking()
    async with supervising(model, journal=journal) as supervisor, visiting(supervisor) as program:
        await program.turn(body)
    go_on(body)
    for kept_in, most in [(journal, range(1_900, 4_000)), (":memory:", [WINDOW])]:
        async with supervising(model, journal=kept_in) as supervisor, visiting(supervisor) as later:
            await later.send(body)
        assert bound(later.calls[0][0]) in most


@pytest.mark.parametrize(
    ("fields", "usage"),
    [
        ({"cache_control": {"type": "ephemeral"}}, "ephemeral_5m_input_tokens"),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, "ephemeral_1h_input_tokens"),
        ({"speed": "fast", "model": "claude-opus-5-6"}, None),
    ],
)
async def test_the_dearest_rates_that_a_request_asks_for_are_held(fields, usage):
    size = 50_000
    written = {"cache_creation_input_tokens": size, "cache_creation": {usage: size}}
    worst = {"input_tokens": 0, **written} if usage else {"input_tokens": size, "speed": "fast"}
    model = ScriptedModel([Reply(thinking=10**6, usage=worst | {"inference_geo": "us"})])
    async with on_account(model) as program:
        await program.send(asking("x" * size, **fields))
    ((call, reply),) = program.calls
    assert 0.95 * call.held.usd < reply.cost.usd == pytest.approx(model.usd)


async def test_max_tokens_is_lowered_to_what_is_affordable_and_thinking_with_it():
    def thinking(budget):
        return asking(max_tokens=64_000, thinking={"type": "enabled", "budget_tokens": budget})

    model = ScriptedModel(["Hi."])
    async with on_account(model, Budget(usd=0.2)) as program:
        for body in (thinking(60_000), thinking(2_000), asking(max_tokens=0), asking(max_tokens=5)):
            assert (await program.send(body)).status == 200
        assert program.account.stopped is None  # That limit was the program's own.
    lowered, kept, *rest = (request.body for request in model.requests)
    assert 10_000 < lowered["max_tokens"] < 18_200
    assert lowered["thinking"] == {"type": "enabled", "budget_tokens": lowered["max_tokens"] // 2}
    assert kept == thinking(2_000) | {"max_tokens": kept["max_tokens"]}
    assert [body["max_tokens"] for body in rest] == [0, 5]


@pytest.mark.parametrize(
    ("limits", "cap", "reason"),
    [({"usd": 0.2}, None, "usd"), ({"tokens": 20_000}, None, "tokens"), ({}, 0.2, "tenant")],
)
async def test_a_reply_that_was_cut_short_names_the_limit_that_cut_it(limits, cap, reason):
    model = ScriptedModel([Reply(thinking=10**6)])
    async with on_account(model, Budget(**{"usd": 5} | limits), cap=cap) as program:
        assert (await program.send(asking(max_tokens=64_000))).json["stop_reason"] == "max_tokens"
    assert program.result.stop_reason == reason


@pytest.mark.parametrize("cap", [None, 2])
async def test_a_long_reply_that_can_be_paid_for_has_room_even_after_a_loss(cap):
    long = Reply("Written.", thinking=20_000)
    model = ScriptedModel(lambda request: long if request.attempt else Reply("Hi", fault="cut"))
    async with on_account(model, Budget(usd=2), cap=cap) as program:
        await program.send(body := asking(max_tokens=64_000, stream=True))
        assert b"Written." in (await program.send(body)).body
    assert model.requests[0].max_tokens == 64_000
