"""Other servers and clients: what is unambiguous is accepted."""

import base64
import json
import struct
import zlib

import anthropic
import httpx2
import pytest

from outlay import Budget, Supervisor, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.relay import Relay, as_sse, refusing
from support.rig import (
    ended,
    job,
    lookup,
    of_type,
    run,
    run_with_events,
)

pytestmark = pytest.mark.virtual_time


def without(*kinds):
    return lambda stream: [event for event in stream if event["type"] not in kinds]


def unstreamed(stream):
    (start,), (end,) = of_kind(stream, "message_start"), of_kind(stream, "message_delta")
    text = "".join(e["delta"].get("text", "") for e in of_kind(stream, "content_block_delta"))
    usage = start["message"]["usage"] | end["usage"]
    whole = {"content": [{"type": "text", "text": text}], "usage": usage} | end["delta"]
    return httpx2.Response(200, json=start["message"] | whole)


def stopping(*reasons):
    """With these words for `end_turn` and `tool_use`."""

    def edit(stream):
        (end,) = of_kind(stream, "message_delta")
        end["delta"]["stop_reason"] = reasons[end["delta"]["stop_reason"] == "tool_use"]
        return stream

    return edit


def framed(old, new):
    return lambda stream: httpx2.Response(200, content=as_sse(stream).replace(old, new))


def labelled(content, kind):
    return httpx2.Response(200, content=b"\n" + content, headers={"content-type": kind})


def of_kind(stream, kind):
    return [event for event in stream if event["type"] == kind]


@pytest.mark.parametrize(
    "edit",
    [
        without("message_stop"),
        without("message_stop", "content_block_stop"),
        lambda stream: [*stream[:-1], {"type": "error", "error": {"message": "Closed early"}}],
        lambda stream: httpx2.Response(200, content=as_sse(stream[:-1]) + b"data: [DONE]\n\n"),
        lambda stream: httpx2.Response(200, content=as_sse(stream[:-1]).rstrip()),
        unstreamed,
        lambda stream: labelled(unstreamed(stream).content, "text/event-stream"),
        lambda stream: labelled(as_sse(stream), "application/json"),
    ],
)
async def test_a_whole_reply_is_used_however_it_closes(edit):
    model = Relay(ScriptedModel(["All of it."]), edit)
    result = await run(model)
    assert (result.answer, model.calls, result.spent.unconfirmed_usd) == ("All of it.", 1, 0)


@pytest.mark.parametrize(
    "edit",
    [
        stopping("stop", "tool_calls"),
        stopping(None, None),
        framed(b"\n", b"\r\n"),
        framed(b"\n\n", b"\n"),
        framed(b"event: message_start", b'{"type": "ping"}'),
        framed(b"event: message_start", b"<!-- padding -->"),
        framed(b"\n\n", b"\n\n: hello\ndata: ping\n\n"),
        framed(b', "delta"', b',\ndata: "delta"'),
        lambda stream: [event | {"index": 0} for event in stream],
        lambda stream: [e for e in stream if e.get("content_block", {}).get("type") != "text"],
    ],
)
async def test_a_stream_is_read_however_it_is_worded_and_framed(edit):
    first = Reply("Let me see.", [("lookup", {"query": "a"})])
    model = Relay(ScriptedModel([first, "All of it."], delta_size=4), edit)
    result = await run(model)
    assert (result.answer, model.calls, result.spent.unconfirmed_usd) == ("All of it.", 2, 0)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ({"json": {"error": {"message": "Insufficient credits"}}}, "Insufficient credits"),
        ({"json": {"error": "No such route"}}, "No such route"),
        ({"html": "<html>Welcome</html>"}, "a web page"),
    ],
)
async def test_a_200_that_is_no_reply_is_named(response, words):
    model = Relay(ScriptedModel(), intercept=lambda body: httpx2.Response(200, **response))
    assert words in (await run(model, Budget(deadline=60))).error


async def test_a_call_from_a_model_that_was_offered_no_tools_is_answered():
    def call_anyway(stream):
        block = {"type": "tool_use", "id": "a", "name": "lookup", "input": {}}
        return [
            stream[0],
            {"type": "content_block_start", "index": 9, "content_block": block},
            *stream[1:],
        ]

    edits = iter([call_anyway, list])
    model = Relay(ScriptedModel(["Let me see.", "All of it."]), lambda stream: next(edits)(stream))
    result = await run(model, tools=[], deny=["delegate"])
    assert "tools" not in model.bodies[0]
    assert (result.status, result.answer) == ("completed", "All of it.")
    assert "unknown_tool" in str(model.bodies[1]["messages"][-1])


async def test_a_reply_with_no_stop_reason_and_no_closing_event_is_not_whole():
    edits = iter([without("message_delta", "message_stop"), list])
    model = Relay(ScriptedModel(["All of it."]), lambda stream: next(edits)(stream))
    result = await run(model)
    assert (result.answer, model.calls) == ("All of it.", 2)
    assert result.spent.unconfirmed_usd > 0


async def test_calls_that_share_an_id_each_get_their_own_result():
    def same_id(stream):
        for event in of_kind(stream, "content_block_start"):
            if event["content_block"]["type"] == "tool_use":
                event["content_block"]["id"] = "call_0"
        return stream

    def both(first, second):
        return Reply(
            calls=[("lookup", {"query": first}), ("lookup", {"query": second})], thinking=0
        )

    model = Relay(ScriptedModel([both("a", "b"), both("c", "d"), "done"]), same_id)
    assert (await run(model)).answer == "done"
    told = [result["data"][:12] for result in model.requests[-1].results]
    assert told == [f"fact about {name}" for name in "abcd"]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "prompt is too long: 9000 tokens > 8192 maximum"),
        (400, "the request exceeds the available context size, try increasing it"),
        (400, "This model's maximum context length is 8192 tokens."),
        (400, "Input is too long for requested model."),
        (400, "The input token count (9000) exceeds the maximum number of tokens allowed"),
        (400, "Please reduce the length of the messages."),
        (400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
        (400, "Prompt exceeds max length"),
        (502, "Upstream: prompt is too long"),
        (422, "context_length_exceeded"),
        (413, "Request Entity Too Large"),
        (500, "Context size has been exceeded."),
    ],
)
async def test_a_full_context_is_known_in_any_servers_words(status, words):
    def full(body):
        return refusing(status, words) if len(body["messages"]) > 5 else None

    model = Relay(ScriptedModel({"Do": job(7, size=3_000)}), intercept=full)
    result, history = await run_with_events(model)
    assert (result.answer, result.spent.tool_calls) == ("answer k", 7)
    assert {event.reason for event in of_type(history, "compacted")} == {"too_long"}


async def test_a_server_that_counts_max_tokens_against_its_window_is_asked_for_less():
    def crowded(body):
        words = "input length and `max_tokens` exceed context limit"
        return refusing(400, words) if body["max_tokens"] > 9_000 else None

    model = Relay(ScriptedModel([call("lookup", query="a"), "done"]), intercept=crowded)
    result, history = await run_with_events(model, Budget(usd=50))
    assert (result.answer, model.calls, of_type(history, "compacted")) == ("done", 2, [])


def says(text, usage=None, block=None):
    usage = {"input_tokens": 1_000, "output_tokens": 10} if usage is None else usage
    return [
        {"type": "message_start", "message": {"id": "m", "content": [], "usage": usage}},
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": block or {"type": "text", "text": ""},
        },
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def as_aws_frames(stream):
    def header(name, value):
        return bytes([len(name)]) + name + b"\x07" + struct.pack("!H", len(value)) + value

    def frame(event):
        headers = header(b":message-type", b"event") + header(b":event-type", b"chunk")
        body = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
        lengths = struct.pack("!II", 16 + len(headers) + len(body), len(headers))
        whole = lengths + struct.pack("!I", zlib.crc32(lengths)) + headers + body
        return whole + struct.pack("!I", zlib.crc32(whole))

    return b"".join(map(frame, stream))


class TestOtherServersAndClients:
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    async def through(self, kind, content, status=200, model="claude-sonnet-5-6", **credentials):
        seen = []

        def answer(request):
            seen.append(request)
            return httpx2.Response(status, content=content)

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
        client = kind(http_client=http, base_url="http://127.0.0.1", **credentials)
        setup = {"isolation": "task", "journal": ":memory:", "plan": False, "verify": False}
        async with Supervisor(client=client, tools=[lookup], model=model, **setup) as supervisor:
            return await supervisor.run("Do it."), seen

    async def test_vertex_gets_its_own_address_and_regional_price(self):
        where = {"region": "europe-west1", "project_id": "p", "access_token": "t"}
        result, seen = await self.through(
            anthropic.AsyncAnthropicVertex, as_sse(says("hi")), **where
        )
        assert "models/claude-sonnet-5-6:streamRawPredict" in str(seen[0].url)
        assert (result.answer, result.spent.usd) == ("hi", pytest.approx(0.0021 * 1.1))

    async def test_bedrock_gets_its_own_framing_and_price(self):
        model, where = "us.anthropic.claude-sonnet-5-6", {"aws_region": "us-east-1", "api_key": "t"}
        frames = as_aws_frames(says("hi"))
        result, seen = await self.through(
            anthropic.AsyncAnthropicBedrock, frames, model=model, **where
        )
        assert seen[0].url.path == f"/model/{model}/invoke-with-response-stream"
        assert (result.answer, result.spent.usd) == ("hi", pytest.approx(0.0021 * 1.1))

    async def test_a_server_that_reports_no_usage_is_never_free(self):
        result, _ = await self.through(
            anthropic.AsyncAnthropic, as_sse(says("hi", {})), api_key="k"
        )
        assert result.answer == "hi"
        assert result.spent.usd == result.spent.unconfirmed_usd > 0.1

    async def test_a_lone_surrogate_in_a_reply_is_replaced(self):
        result, _ = await self.through(
            anthropic.AsyncAnthropic, as_sse(says("a\ud83d")), api_key="k"
        )
        assert result.answer == "a\ufffd"

    async def test_a_server_tool_in_a_reply_stops_the_run(self):
        stream = as_sse(says("hi", block={"type": "server_tool_use"}))
        result, seen = await self.through(anthropic.AsyncAnthropic, stream, api_key="k")
        assert (*ended(result), len(seen)) == ("failed", "error", 1)

    async def test_an_error_that_echoes_the_key_does_not_pass_it_on(self):
        key = "sk-test-0123456789abcdef"
        echo = json.dumps({"error": {"message": f"bad key {key}"}})
        result, _ = await self.through(anthropic.AsyncAnthropic, echo, 401, api_key=key)
        assert "bad key [key]" in result.error

    async def test_middleware_that_sends_requests_of_its_own_is_refused(self):
        extra = anthropic.BetaRefusalFallbackMiddleware([{"model": "claude-opus-5-6"}])
        with pytest.raises(UsageError, match="can't be budgeted"):
            await self.through(anthropic.AsyncAnthropic, b"", api_key="k", middleware=[extra])

    async def test_a_sync_client_is_refused(self):
        with pytest.raises(UsageError, match="async clients"):
            async with Supervisor(client=anthropic.Anthropic(api_key="k"), journal=":memory:"):
                pass
