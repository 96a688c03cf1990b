"""The scripted model, seen through the real SDK over both of its transports."""

import ast
import contextlib
import json
import threading
from pathlib import Path

import anthropic
import anyio
import httpx2
import pytest
import trio
import trio.testing

import outlay.testing
from outlay.testing import Reply, ScriptedModel, call, prompt

MODEL = "claude-sonnet-5-6"
CACHED = {"cache_control": {"type": "ephemeral"}}
LONG = "All work and no play. " * 400


def offer(*names):
    return [{"name": name, "input_schema": {"type": "object"}} for name in names]


def user(content):
    return {"role": "user", "content": content}


def settings(messages, options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    usual = {"model": MODEL, "max_tokens": 1000, "tools": offer("lookup"), "messages": messages}
    return usual | options


async def create(client, messages="Go.", **options):
    return await client.messages.create(**settings(messages, options))


async def stream(client, messages="Go.", **options):
    async with client.messages.stream(**settings(messages, options)) as events:
        return await events.get_final_message()


async def raw_events(client, **options):
    return [event async for event in await create(client, stream=True, **options)]


def answered(messages, reply, result='{"found": 1}', *notes):
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": result}
        for block in reply.content
        if block.type == "tool_use"
    ]
    said = {"role": "assistant", "content": [block.to_dict() for block in reply.content]}
    return [*messages, said, user(results + [{"type": "text", "text": note} for note in notes])]


@pytest.fixture(params=["in-process", "loopback"])
async def connect(request):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(model):
            if request.param == "in-process":
                return model.client().with_options(max_retries=0)
            url = stack.enter_context(model.serve())
            client = anthropic.AsyncAnthropic(base_url=url, api_key="any", max_retries=0)
            return await stack.enter_async_context(client)

        yield connect


def in_virtual_time(function):
    return trio.run(function, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize("ask", [create, stream])
async def test_a_conversation_follows_the_list_and_the_last_reply_repeats(connect, ask):
    model = ScriptedModel([Reply("Hm, é.", [("lookup", {"q": "ü"})]), "Found."], delta_size=3)
    client = await connect(model)
    first = await ask(client)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    assert (first.content[1].text, first.content[2].input) == ("Hm, é.", {"q": "ü"})
    assert first.stop_reason == "tool_use"
    history = answered([user("Go.")], first, '{"found": 1}', "3 steps left")
    second = await ask(client, history)
    third = await ask(client, answered(history, second, "", "Again."))
    assert second.content[-1].text == third.content[-1].text == "Found."
    _, seen, last = model.requests
    assert (seen.opening, seen.turn, seen.tools, seen.may_call) == ("Go.", 1, ["lookup"], True)
    assert (seen.last_results, seen.notes) == ([{"found": 1}], ["3 steps left"])
    assert (last.results, last.last_results) == ([{"found": 1}], [])


async def test_the_earliest_phrase_chooses_the_script():
    async def echo(request):
        return request.opening.upper()

    client = ScriptedModel({"part 1": ["one"], "part 10": ["ten"], "pear": echo}).client()
    for opening, text in [
        ("part 1, not pear", "one"),
        ("part 10", "ten"),
        ("pear, not part 1", "PEAR, NOT PART 1"),
        ("plum", "Done."),
    ]:
        assert (await create(client, opening)).content[-1].text == text


@pytest.mark.parametrize("script", [None, ["Work."], {"Go": lambda _: "Work."}, lambda _: None])
async def test_plans_and_verdicts_need_no_script(script):
    client = ScriptedModel(script, verdicts=["No sources.", True]).client()
    planned = await create(client, tools=offer("lookup", "submit_plan"))
    assert planned.content[-1].input == {"subtasks": [{"id": "main", "goal": "Go.", "weight": 1}]}
    verdicts = [await create(client, tools=offer("submit_verdict")) for _ in range(3)]
    assert [verdict.content[-1].input["passed"] for verdict in verdicts] == [False, True, True]
    assert verdicts[0].content[-1].input["reason"] == "No sources."


@pytest.mark.parametrize("script", [[call("lookup")], lambda _: call("lookup")])
async def test_a_request_that_may_call_nothing_gets_a_bounded_excerpt(script):
    client = ScriptedModel(script).client()
    history = answered([user(LONG)], await create(client, LONG), json.dumps(["needle", LONG]))
    reply = await create(client, history, tool_choice={"type": "none"})
    assert reply.stop_reason == "end_turn"
    assert "needle" in reply.content[-1].text
    assert len(reply.content[-1].text) < 2_100


async def test_attempts_are_counted_for_each_place_in_a_conversation():
    model = ScriptedModel(lambda r: None if r.attempt else Reply(status=529, retry_after=0.001))
    for opening in ("a", "b"):
        await create(model.client(), opening)
    assert [request.attempt for request in model.requests] == [0, 1, 0, 1]
    assert model.calls == 2


@pytest.mark.parametrize(
    ("options", "usage", "nano_usd"),
    [
        ({}, {}, 2_000_000 + 1_000_000),
        ({}, {"inference_geo": "us"}, 3_300_000),
        ({}, {"cache_read_input_tokens": 1000, "cache_creation_input_tokens": 1000}, 5_600_000),
        ({"price": (1, 2)}, {}, 1_200_000),
        ({"price": (1, 2)}, {"cache_read_input_tokens": 1000}, 1_300_000),
        ({"price": (1, 2)}, {"cache_creation_input_tokens": 1000}, 2_450_000),
    ],
)
async def test_the_bill_follows_the_reported_usage(options, usage, nano_usd):
    reported = {"input_tokens": 1000, "output_tokens": 100} | usage
    model = ScriptedModel([Reply("Hi.", usage=reported)], **options)
    assert (await stream(model.client())).usage.to_dict().items() >= reported.items()
    assert (model.nano_usd, model.usd) == (nano_usd, nano_usd / 10**9)
    assert model.tokens == sum(count for name, count in reported.items() if "tokens" in name)


async def test_a_model_with_no_price_is_unknown():
    with pytest.raises(anthropic.NotFoundError):
        await create(ScriptedModel().client(), model="home-made")
    assert await create(ScriptedModel(price=(1, 1)).client(), model="home-made")


async def test_hidden_thinking_is_billed_again_as_input():
    client = ScriptedModel([Reply(calls=[("lookup", {})], thinking=900)]).client()
    first = await create(client)
    history = answered([user("Go.")], first)
    second = await create(client, history)
    assert first.content[0].thinking == ""
    grown = second.usage.input_tokens - first.usage.input_tokens - first.usage.output_tokens
    assert 0 < grown < 30 < 900 < first.usage.output_tokens
    counted = await client.messages.count_tokens(
        model=MODEL, tools=offer("lookup"), messages=history
    )
    assert counted.input_tokens == second.usage.input_tokens


def test_the_cache_holds_a_prefix_until_it_expires_or_tool_choice_changes():
    async def main():
        client = ScriptedModel([call("lookup")]).client()
        first = await create(client, LONG, **CACHED)
        history = answered([user(LONG)], first)

        async def read(**options):
            return (await create(client, history, **options)).usage.cache_read_input_tokens

        assert await read() == 0
        assert await read(**CACHED) == first.usage.cache_creation_input_tokens > 2_000
        assert await read(**CACHED, tool_choice={"type": "none"}) == 0
        await anyio.sleep(301)
        assert await read(**CACHED) == 0

    in_virtual_time(main)


async def test_short_prompts_and_models_without_a_cache_write_nothing():
    for model, opening in [(ScriptedModel(), "Go."), (ScriptedModel(cache=False), LONG)]:
        usage = (await create(model.client(), opening, **CACHED)).usage
        assert usage.cache_creation_input_tokens == 0


async def test_an_hour_in_the_cache_costs_double():
    model = ScriptedModel()
    control = {"type": "ephemeral", "ttl": "1h"}
    usage = (await create(model.client(), LONG, cache_control=control)).usage
    written = usage.cache_creation.ephemeral_1h_input_tokens
    assert model.nano_usd == 4_000 * written + 10_000 * usage.output_tokens


async def test_output_past_max_tokens_leaves_a_half_written_call(connect):
    client = await connect(ScriptedModel([call("lookup", query=LONG)], delta_size=7))
    events = await raw_events(client, max_tokens=100)
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    pieces = [delta.partial_json for delta in deltas if delta.type == "input_json_delta"]
    assert "".join(pieces).startswith('{"query":"All work')
    assert not "".join(pieces).endswith("}")
    assert max(map(len, pieces)) == 7
    assert (events[-2].delta.stop_reason, events[-2].usage.output_tokens) == ("max_tokens", 100)


async def test_thinking_can_use_up_the_reply_or_the_window():
    client = ScriptedModel([Reply("Never said.", thinking=10**6)], context_window=2_000).client()
    for max_tokens, reason in [(50, "max_tokens"), (5_000, "model_context_window_exceeded")]:
        reply = await stream(client, max_tokens=max_tokens)
        assert ([block.type for block in reply.content], reply.stop_reason) == (
            ["thinking"],
            reason,
        )


@pytest.mark.parametrize(
    ("status", "billed"), [(400, 0), (408, 1), (429, 0), (500, 0), (503, 0), (504, 1), (524, 1)]
)
async def test_a_status_is_billed_only_if_it_might_be(connect, status, billed):
    model = ScriptedModel([Reply(status=status, retry_after=7, error_code="some_code")])
    with pytest.raises(anthropic.APIStatusError) as raised:
        await stream(await connect(model))
    assert (raised.value.status_code, raised.value.error_code) == (status, "some_code")
    assert raised.value.response.headers["retry-after"] == "7"
    assert (model.calls, bool(model.nano_usd), model.refused) == (billed, billed, [])


@pytest.mark.parametrize("ask", [create, stream])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("cut", anthropic.APIConnectionError),
        ("drop", anthropic.APIConnectionError),
        ("error", anthropic.APIStatusError),
        ("stall", anthropic.APITimeoutError),
    ],
)
async def test_a_broken_reply_is_billed_in_full(connect, ask, fault, error):
    model = ScriptedModel(lambda r: Reply("Hello.", fault=fault if r.attempt == 1 else None))
    client = await connect(model)
    await ask(client)
    whole = model.nano_usd
    with pytest.raises(error) as raised:
        await ask(client, timeout=httpx2.Timeout(30, read=0.2 if fault == "stall" else 30))
    assert isinstance(raised.value, anthropic.APITimeoutError) == (fault == "stall")
    await ask(client)
    assert model.nano_usd == 3 * whole


async def test_an_early_end_raises_nothing_and_has_no_message_stop(connect):
    model = ScriptedModel([Reply("Hello.", fault="eof")])
    kinds = [event.type for event in await raw_events(await connect(model))]
    assert kinds[0] == "message_start"
    assert {"message_delta", "message_stop"}.isdisjoint(kinds)
    assert model.calls == 1


async def test_an_unreachable_model_bills_nothing():
    model = ScriptedModel([Reply(fault="unreachable")])
    with pytest.raises(anthropic.APIConnectionError) as raised:
        await create(model.client().with_options(max_retries=0))
    assert isinstance(raised.value.__cause__, httpx2.ConnectError)
    assert model.nano_usd == 0


def test_pings_keep_a_slow_stream_alive_and_silence_does_not():
    async def main():
        threads = threading.active_count()
        model = ScriptedModel([Reply("At last.", delay=600)], latency=5)
        client = model.client().with_options(max_retries=0).with_options(timeout=10)
        with anyio.fail_after(10_000):
            assert (await stream(client)).content[-1].text == "At last."
        assert anyio.current_time() == 605
        with pytest.raises(anthropic.APITimeoutError):
            await create(client)
        assert (anyio.current_time(), model.calls) == (615, 2)
        assert threading.active_count() <= threads

    in_virtual_time(main)


def text(words):
    return {"type": "text", "text": words}


MISTAKES = {
    "before this thinking changed": [
        lambda body: body["messages"][0].update(content="Stop."),
        lambda body: body.update(system="Be brief."),
        lambda body: body.update(tools=offer("lookup", "other")),
    ],
    "cannot be modified": [
        lambda body: body["messages"][1]["content"][0].update(thinking="Hm."),
        lambda body: body["messages"][1]["content"][0].update(signature="forged"),
    ],
    "forced tool use": [lambda body: body.update(tool_choice={"type": "any"})],
    "prefill": [lambda body: body["messages"].append({"role": "assistant", "content": "So"})],
    "must not be empty": [
        lambda body: body["messages"].append(user([])),
        lambda body: body["messages"][2]["content"].append(text(" ")),
    ],
    "must start with one tool_result": [
        lambda body: body["messages"][2].update(content="No result."),
        lambda body: body["messages"][2]["content"].insert(0, text("First.")),
        lambda body: body["messages"].append(body["messages"][2]),
    ],
    "without a tool_use": [lambda body: body["messages"][1]["content"].pop()],
    "prompt is too long": [lambda body: body["messages"].append(user(LONG))],
    "max_tokens": [
        lambda body: body.update(max_tokens=-1),
        lambda body: body.update(max_tokens=0, stream=True),
        lambda body: body.update(max_tokens=128_001, stream=True),
        lambda body: body.update(max_tokens=64_001, stream=True, model="claude-haiku-4-5"),
    ],
    "effort": [
        lambda body: body.update(model="claude-haiku-4-5", output_config={"effort": "low"}),
        lambda body: body.update(model="claude-opus-4-6", output_config={"effort": "xhigh"}),
    ],
    "tools: ": [
        lambda body: body.update(tools=offer("a b")),
        lambda body: body.update(tools=offer("a", "a")),
    ],
    "field required": [lambda body: body["messages"][0].pop("role")],
    "malformed": [lambda body: body["messages"][0].update(content=[1])],
}


@pytest.mark.parametrize(
    ("reason", "spoil"), [(reason, spoil) for reason in MISTAKES for spoil in MISTAKES[reason]]
)
async def test_what_current_models_refuse_gets_400(reason, spoil):
    model = ScriptedModel([call("lookup")], context_window=2_000)
    client = model.client()
    body = settings(answered([user("Go.")], await create(client)), {})
    await client.messages.create(**body)
    spoil(body)
    with pytest.raises(anthropic.BadRequestError, match=reason):
        await client.messages.create(**body)
    assert (model.calls, len(model.refused)) == (2, 1)


async def test_moving_a_cache_mark_is_no_edit():
    client = ScriptedModel([call("lookup")]).client()
    first = await create(client, [user([text("Go.") | CACHED])])
    assert await create(client, answered([user("Go.")], first))


async def test_only_the_given_key_is_let_in():
    model = ScriptedModel()
    with model.serve(api_key="right") as url:
        async with anthropic.AsyncAnthropic(base_url=url, api_key="right") as client:
            await create(client)
            with pytest.raises(anthropic.AuthenticationError):
                await create(client.with_options(api_key="wrong"))
    assert model.calls == 1


@pytest.mark.slow
async def test_the_server_holds_hundreds_of_connections_and_keeps_them_alive():
    crowd = 200

    async def wait_for_all(request):
        while len(model.requests) < crowd:
            await anyio.sleep(0.05)

    async def port_used():
        response = await client.messages.with_raw_response.create(**settings("Go.", {}))
        return response.http_response.extensions["network_stream"].get_extra_info("client_addr")

    model = ScriptedModel(wait_for_all)
    with model.serve() as url:
        async with anthropic.AsyncAnthropic(base_url=url, api_key="any") as client:
            async with anyio.create_task_group() as group:
                for _ in range(crowd):
                    group.start_soon(create, client)
            assert await port_used() == await port_used()
    assert model.calls == crowd + 2


async def test_an_error_in_a_script_is_refused_and_logged(connect, caplog):
    model = ScriptedModel(lambda request: 1 / 0)
    with pytest.raises(anthropic.BadRequestError, match="The script raised ZeroDivisionError"):
        await create(await connect(model))
    assert (model.calls, len(model.refused)) == (0, 1)
    assert "1 / 0" in caplog.text


async def test_a_model_that_keeps_no_requests_remembers_a_bounded_amount(monkeypatch):
    monkeypatch.setattr(prompt, "_MOST_REMEMBERED", 5)
    model = ScriptedModel(keep_requests=False)
    client = model.client()
    for number in range(20):
        await create(client, f"{number} {LONG}", **CACHED)
    assert (model.requests, len(model._attempts), len(model._cache._expiries)) == ([], 5, 5)


def test_it_imports_nothing_else_of_outlay():
    imported = set()
    for source in Path(outlay.testing.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    ours = {name for name in imported if name.startswith("outlay")}
    assert ours
    assert all(name.startswith("outlay.testing") for name in ours)
