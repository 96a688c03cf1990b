"""The direct route says to the server what the SDK would, and hears what it would."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import time
from unittest import mock

import aiohttp
import anyio
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from outlay import Budget, Supervisor, UsageError
from outlay.model.gateway import Gateway
from outlay.model.login import plain_login
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from outlay.model.sdk.clients import default_client
from outlay.model.silence import Silence
from outlay.testing import ScriptedModel

MESSAGE = {
    "type": "message",
    "content": [{"type": "text", "text": "Hi."}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 3, "output_tokens": 2},
}


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def both_ways(monkeypatch):
    """Sends one request by the direct route, and one through the SDK."""

    async def send(answer, login="", path="/base"):
        async def handle(request):
            headers = {name.lower(): value for name, value in request.headers.items()}
            assert len(headers) == len(request.headers), "a header came twice"
            heard.append((request.raw_path, headers, await request.read()))
            response = answer(request)
            return await response if inspect.isawaitable(response) else response

        app, heard, replies = web.Application(), [], [Reply(), Reply()]
        app.router.add_post(r"/{path:[\s\S]*}", handle)
        async with Server(app) as server:
            url = f"http://{login}{server.host}:{server.port}{path}"
            monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
            async with default_client(on_asyncio=True) as given:
                for client, reply in zip((None, given), replies, strict=True):
                    gateway = Gateway(client, Redactor(), on_asyncio=True)
                    await gateway.send(b"{}", reply, 60)
                    await gateway.aclose()
        return heard, replies

    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return send


@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ({}, "a-key"),
        ({"API_KEY": "", "AUTH_TOKEN": "a-token"}, "a-token"),
        ({"AUTH_TOKEN": "a-token"}, "a-key"),
        ({"PROFILE": "another"}, "a-key"),
        ({"CUSTOM_HEADERS": "X-Team : a: b\r\nnothing\nauthorization: Bearer mine\n"}, "mine"),
    ],
)
async def test_the_requests_are_the_same(both_ways, monkeypatch, variables, key):
    for name, value in variables.items():
        monkeypatch.setenv(f"ANTHROPIC_{name}", value)
    (direct, sdk), _ = await both_ways(lambda request: web.json_response(MESSAGE))
    assert direct[1].pop("user-agent") == "outlay"
    about_the_sdk = ("user-agent", "x-stainless-", "connection")
    assert direct[1] == {k: v for k, v in sdk[1].items() if not k.startswith(about_the_sdk)}
    assert direct[1]["authorization"] == f"Bearer {key}"
    assert direct[1].get("x-team") == ("a: b" if "CUSTOM_HEADERS" in variables else None)
    assert (direct[0], direct[2]) == ("/base/v1/messages", b"{}")


async def test_the_usual_server_is_the_sdks(monkeypatch, no_proxies):
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
    async with default_client(on_asyncio=True) as client:
        assert plain_login().url.host == client.base_url.host
        assert plain_login().url.scheme == "https"


async def test_an_sdk_that_is_loaded_late_has_the_login_that_was_read_at_first(monkeypatch):
    async def handle(request):
        heard.append((request.path, request.headers["authorization"], request.headers["x-team"]))
        return moved(request)

    app, heard = web.Application(), []
    app.router.add_post("/{path:.*}", handle)
    async with Server(app) as server:
        with monkeypatch.context() as at_first:
            at_first.setenv("ANTHROPIC_BASE_URL", str(server.make_url("/")))
            at_first.setenv("ANTHROPIC_AUTH_TOKEN", "a-token")
            at_first.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: blue")
            at_first.delenv("ANTHROPIC_API_KEY", raising=False)
            gateway = Gateway(None, Redactor(), on_asyncio=True)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "someone-elses")
        await gateway.send(b"{}", reply := Reply(), 60)
        await gateway.aclose()
    assert (heard[-1], reply.complete) == (("/new", "Bearer a-token", "blue"), True)


async def test_a_cancel_while_the_sdk_loads_after_a_redirect_costs_nothing(monkeypatch):
    def load_and_be_cancelled():
        anyio.from_thread.run_sync(sending.cancel)
        return load()

    async def handle(request):
        return moved(request)

    (app := web.Application()).router.add_post("/{path:.*}", handle)
    async with Server(app) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", str(server.make_url("/")))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
        gateway = Gateway(None, Redactor(), on_asyncio=True)
        load, gateway._open_sdk = gateway._open_sdk, load_and_be_cancelled
        with anyio.CancelScope() as sending:
            await gateway.send(b"{}", reply := Reply(), 60)
        await gateway.aclose()
    assert (sending.cancelled_caught, reply.billable) == (True, False)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a\rb", "ANTHROPIC_CUSTOM_HEADERS"),
        ("ANTHROPIC_CUSTOM_HEADERS", "X Team: blue", "ANTHROPIC_CUSTOM_HEADERS"),
        ("ANTHROPIC_BASE_URL", "http://127.0.0.1:9/\udcff", "ANTHROPIC_BASE_URL"),
        ("SSL_CERT_FILE", "/no/such/file", "SSL_CERT_FILE"),
        ("https_proxy", "nonsense://127.0.0.1:9", "proxy"),
    ],
)
async def test_a_bad_variable_is_named_before_an_account_opens(
    monkeypatch, no_proxies, name, value, words
):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=words):
        async with (
            Supervisor(isolation="task", journal=":memory:") as supervisor,
            supervisor.account(Budget(usd=1)),
        ):
            pass


async def test_a_login_in_the_url_is_sent(both_ways):
    heard, replies = await both_ways(lambda request: web.json_response(MESSAGE), "me:secret@")
    assert [headers["authorization"] for _, headers, _ in heard] == ["Basic bWU6c2VjcmV0"] * 2
    assert [reply.failure for reply in replies] == [None, None]


@pytest.mark.parametrize("path", ["/a%3Fb", "/a%2Fb%20c", "/a%0D%0Ab"])
async def test_a_path_is_sent_as_it_was_written(both_ways, path):
    heard, _ = await both_ways(lambda request: web.json_response(MESSAGE), path=f"{path}/")
    assert [asked for asked, _, _ in heard] == [f"{path}/v1/messages"] * 2


def compressed(request):
    (response := web.json_response(MESSAGE)).enable_compression()
    return response


async def cut_refusal(request):
    response = web.StreamResponse(status=529, headers={"Content-Length": "99"})
    await response.prepare(request)
    request.transport.close()
    return response


async def trickle(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    deltas = [{"type": "text_delta", "text": f"{n} "} for n in range(60)]
    events = [{"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas]
    for event in [*events, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await asyncio.sleep(0.001)
    return response


def moved(request):
    there = request.path == "/new"
    return (
        web.json_response(MESSAGE)
        if there
        else web.Response(status=307, headers={"Location": "/new"})
    )


@pytest.mark.parametrize(
    "answer",
    [
        compressed,
        moved,
        trickle,
        cut_refusal,
        lambda _: web.Response(status=429, headers={"Retry-After": "7", "Request-Id": "r"}),
        lambda _: web.json_response({"error": {"message": "No."}}, status=400),
        lambda _: web.Response(status=504, body=b"<h1>\xff</h1>", content_type="text/html"),
        lambda _: web.Response(status=300),
    ],
)
async def test_the_replies_are_the_same(both_ways, answer):
    _, replies = await both_ways(answer)
    direct, sdk = ((r.content, r.failure, r.billable, r.request_id) for r in replies)
    assert direct == sdk
    assert direct[0] or direct[1]


@pytest.mark.parametrize(
    ("variables", "is_plain"),
    [
        ({}, True),
        ({"https_proxy": "http://127.0.0.1:9"}, False),
        ({"all_proxy": "http://127.0.0.1:9", "no_proxy": "model.invalid"}, True),
        ({"ANTHROPIC_BASE_URL": "https://me:secret@model.invalid"}, False),
        ({"ANTHROPIC_BASE_URL": "https://model.invalid?team=blue"}, False),
        ({"ANTHROPIC_BASE_URL": "https://model.invalid:port"}, False),
        ({"ANTHROPIC_BASE_URL": ""}, False),
        ({"ANTHROPIC_API_KEY": "a-key\n"}, False),
        ({"ANTHROPIC_API_KEY": "", "ANTHROPIC_PROFILE": "work"}, False),
    ],
)
def test_what_it_cannot_do_is_left_to_the_sdk(monkeypatch, no_proxies, variables, is_plain):
    usual = {"ANTHROPIC_API_KEY": "a-key", "ANTHROPIC_BASE_URL": "https://model.invalid"}
    for name, value in (usual | variables).items():
        monkeypatch.setenv(name, value)
    assert bool(plain_login()) == is_plain


@pytest.mark.slow
def test_a_run_with_a_plain_key_never_loads_the_sdk(monkeypatch, tmp_path):
    with ScriptedModel(["Done."]).serve(api_key="a-key") as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
        command = [sys.executable, "-X", "importtime", "-m", "outlay", "run", "Do it."]
        ran = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert (ran.stdout.strip(), loaded & {"aiohttp", "anthropic"}) == ("Done.", {"aiohttp"})


async def test_what_came_while_the_process_stood_still_is_no_silence():
    stream, heard = aiohttp.StreamReader(mock.Mock(), 2**16, loop=asyncio.get_running_loop()), []

    def wake():
        time.sleep(0.1)
        # What the socket has is read only after the timers that are overdue have fired.
        asyncio.get_running_loop().call_later(0, stream.feed_data, b"in time")

    with pytest.raises(TimeoutError), Silence(0.05) as quiet:
        asyncio.get_running_loop().call_soon(wake)
        async for chunk in stream.iter_any():
            quiet.hear()
            heard.append(chunk)
    assert heard == [b"in time"]
