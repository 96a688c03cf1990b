"""What a program sends and what the server answers pass unchanged, but for the credentials."""

import base64
import json
import struct
import zlib
from contextlib import asynccontextmanager

import anthropic
import anyio
import httpx2
import pytest

from outlay import Supervisor
from outlay.testing.model import _threadless
from support.outside import MODEL, asking, visiting
from support.relay import as_sse

pytestmark = pytest.mark.virtual_time

KEY = "sk-test-0123456789abcdef"
USAGE = {"input_tokens": 1_000, "output_tokens": 10}
MESSAGE = {"type": "message", "content": [], "stop_reason": "end_turn", "usage": USAGE}
STREAM = [
    {"type": "message_start", "message": {"id": "m", "content": [], "usage": USAGE}},
    {"type": "ping"},
    {"type": "not_invented_yet"},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
    {"type": "message_stop"},
]


@asynccontextmanager
async def served_by(answer, kind=anthropic.AsyncAnthropic, model=MODEL, **credentials):
    seen = []
    transport = httpx2.MockTransport(lambda request: seen.append(request) or answer(request))
    http = httpx2.AsyncClient(transport=transport)
    client = kind(http_client=http, base_url="http://127.0.0.1", **credentials or {"api_key": KEY})
    client = _threadless(client)
    setup = {"model": model, "isolation": "task", "journal": ":memory:"}
    async with Supervisor(client=client, **setup) as supervisor, visiting(supervisor) as program:
        yield program, seen


@pytest.mark.parametrize("signed", ["x-api-key", "authorization"])
async def test_bytes_pings_and_betas_pass_as_they_come(signed):
    whole = b": hello\r\n\r\n" + as_sse(STREAM)
    pieces = [whole[start : start + 50] for start in range(0, len(whole), 50)]

    async def paced():
        for piece in pieces:
            await anyio.sleep(1)
            yield piece

    back = {"request-id": "r", "anthropic-ratelimit-tokens-remaining": "7"}
    private = {"set-cookie": "a=b", "anthropic-organization-id": "ours"}
    sent = json.dumps(asking("é", stream=True, novel=None, top_p=1.0), indent=3).encode()
    told = {"anthropic-beta": "a, b", "anthropic-version": "2031-01-01", "user-agent": "mine"}
    answer = httpx2.Response(200, content=paced(), headers=back | private)
    async with served_by(lambda _: answer) as (program, seen):
        token = program.account.token
        own = {"x-api-key": token} if signed == "x-api-key" else {"x-api-key": "its own"}
        headers = told | own | {"authorization": f"Bearer {token}", "x-app": "é cli\x01"}
        response = await program.send(sent, "POST /v1/messages?beta=true", headers)
    (request,) = seen
    assert (request.content, request.url.raw_path) == (sent, b"/v1/messages?beta=true")
    assert {name: request.headers[name] for name in told} == told
    assert (request.headers["x-api-key"], request.headers["x-app"]) == (KEY, "cli")
    assert token not in str(request.headers.raw)
    assert (response.chunks, response.headers, response.whole) == (pieces, back, True)
    assert len(set(response.times)) == len(pieces)
    spent = program.result.spent
    assert (spent.usd, spent.unconfirmed_usd) == (pytest.approx(0.0021), 0)


@pytest.mark.parametrize("quotes", [b"", b', "system": "\\u0022\\u0022"'])
async def test_of_a_key_that_is_there_twice_only_the_one_that_was_priced_is_sent(quotes):
    sent = b'{"max_tokens": 99999%b, %b' % (quotes, json.dumps(asking()).encode()[1:])
    async with served_by(lambda _: httpx2.Response(200, json=MESSAGE)) as (program, seen):
        assert (await program.send(sent)).status == 200
    assert b"99999" not in seen[0].content and json.loads(seen[0].content) == json.loads(sent)


async def test_the_program_never_sees_the_key(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "UNDER_ANOTHER_NAME", "CLAUDE_CODE_OAUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    echo = {"type": "error", "error": {"type": "authentication_error", "message": f"Bad: {KEY}"}}
    answers = [httpx2.Response(401, json=echo), httpx2.Response(200, content=as_sse([echo]))]
    async with served_by(lambda _: answers.pop()) as (program, _):
        while answers:
            assert b"Bad: [key]" in (await program.send(asking(stream=True))).body
        account, env = program.account, program.account.env
    assert KEY not in str(env) and "CLAUDE_CODE_USE_BEDROCK" not in env
    assert (env["ANTHROPIC_API_KEY"], env["ANTHROPIC_BASE_URL"]) == (account.token, account.url)
    assert (await program.send(asking())).refusal[:2] == (401, "authentication_error")


async def test_counting_and_listing_are_free():
    counted = json.dumps({"model": "any", "messages": asking()["messages"], "container": "c"})
    async with served_by(lambda r: httpx2.Response(200, content=r.url.raw_path)) as (program, seen):
        for route, target in [
            ("POST /v1/messages/count_tokens?beta=true", b"/v1/messages/count_tokens?beta=true"),
            ("GET /v1/models?limit=5&after_id=a", b"/v1/models?limit=5&after_id=a"),
            (f"GET /models/{MODEL}", f"/v1/models/{MODEL}".encode()),
        ]:
            response = await program.send(counted.encode(), route)
            assert (response.status, response.body, response.whole) == (200, target, True)
    assert (seen[0].content, program.calls) == (counted.encode(), [])


async def test_a_reply_that_cannot_be_read_gets_through_and_costs_its_hold():
    bodies = [b"<html>", b'{"type": "message"}', b'data: {"type": "message_start"}\n\n', b""]
    answers = iter(bodies)
    async with served_by(lambda _: httpx2.Response(200, content=next(answers))) as (program, _):
        assert [(await program.send(asking())).body for _ in bodies] == bodies
    assert [reply.cost for _, reply in program.calls] == [call.held for call, _ in program.calls]


def in_aws_frames(stream):
    def frame(event):
        names = {b":message-type": b"event", b":event-type": b"chunk"}
        head = b"".join(b"%c%b\x07\0%c%b" % (len(n), n, len(v), v) for n, v in names.items())
        body = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
        lengths = struct.pack("!II", 16 + len(head) + len(body), len(head))
        whole = lengths + struct.pack("!I", zlib.crc32(lengths)) + head + body
        return whole + struct.pack("!I", zlib.crc32(whole))

    return b"".join(map(frame, stream))


@pytest.mark.parametrize(
    ("kind", "where", "answers"),
    [
        (
            anthropic.AsyncAnthropicBedrock,
            {"model": f"us.anthropic.{MODEL}", "aws_region": "us-east-1", "api_key": "t"},
            {
                "/invoke-with-response-stream": in_aws_frames(STREAM),
                "/invoke": json.dumps(MESSAGE),
                "/count-tokens": '{"inputTokens": 9}',
            },
        ),
        (
            anthropic.AsyncAnthropicVertex,
            {"model": MODEL, "region": "europe-west1", "project_id": "p", "access_token": "t"},
            {
                f"{MODEL}:streamRawPredict": as_sse(STREAM),
                f"{MODEL}:rawPredict": json.dumps(MESSAGE),
                "count-tokens:rawPredict": '{"input_tokens": 9}',
            },
        ),
    ],
    ids=["bedrock", "vertex"],
)
async def test_a_cloud_is_reached_in_its_own_way_and_answers_in_the_apis(kind, where, answers):
    def answer(request):
        known = [said for end, said in answers.items() if request.url.path.endswith(end)]
        if b"Refuse" in request.content or not known:
            return httpx2.Response(400, json={"message": "No."})
        return httpx2.Response(200, content=known[0])

    body = asking(model=where["model"])
    async with served_by(answer, kind, **where) as (program, seen):
        assert (await program.send(body | {"stream": True})).body == as_sse(STREAM)
        assert (await program.send(body, "POST /v1/messages?x=1")).json == MESSAGE
        counted = await program.send(body, "POST /v1/messages/count_tokens?beta=true")
        assert counted.json == {"input_tokens": 9}
        refused = await program.send(body | {"system": "Refuse", "stream": True})
        assert (refused.status, refused.json) == (400, {"message": "No."})
    assert {request.headers["authorization"] for request in seen} == {"Bearer t"}
    spent = program.result.spent
    assert (spent.usd, spent.unconfirmed_usd) == (pytest.approx(2 * 0.0021 * 1.1), 0)
