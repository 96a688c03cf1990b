"""Real clients, over the loopback socket."""

import errno
import functools
import json

import anthropic
import anyio
import pytest
from anyio.abc import SocketListener

from outlay import Budget
from outlay.testing import Reply, ScriptedModel
from outlay_protocol.messages import Endpoint
from outlay_workers.clients import sync_client
from support.outside import MODEL, asking, converse, on_account, task
from support.rig import ended, job, runaway

both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


def assert_confirmed(program, model):
    spent = program.result.spent
    assert (spent.usd, spent.unconfirmed_usd) == (pytest.approx(model.usd), 0)


@both_loops
async def test_the_sdk_works_async_and_sync_streamed_or_not(anyio_backend):
    def in_a_thread(account):
        with sync_client(Endpoint(account.url, account.token)) as client:
            with client.messages.stream(**asking()) as stream:
                streamed = stream.get_final_text()
            return streamed, client.messages.create(**asking()).content[-1].text

    model = ScriptedModel({"Hello": ["Hello to you."], "Do": job(2)}, delta_size=5)
    async with on_account(model) as program:
        client = program.account.client
        assert (await converse(client, "Do it."))[-1]["content"][-1]["text"] == "answer k"
        async with client.messages.stream(**asking()) as stream:
            assert [text async for text in stream.text_stream] == ["Hello", " to y", "ou."]
        said = await anyio.to_thread.run_sync(in_a_thread, program.account)
        assert said == ("Hello to you.",) * 2
        assert program.account.spent.usd == pytest.approx(model.usd)
        count = await client.messages.count_tokens(model=MODEL, messages=asking()["messages"])
        assert count.input_tokens == 5
    assert (*ended(program.result), model.calls) == ("completed", "done", 6)
    assert_confirmed(program, model)


async def test_the_tool_runner_carries_on_without_a_thread_and_ends_in_words():
    @anthropic.beta_async_tool
    async def lookup(query: str, size: int) -> str:
        """Look something up."""
        return f"fact about {query}."

    model = ScriptedModel({"Hello": runaway()})
    async with on_account(model, Budget(usd=5, steps=4)) as program:
        runner = program.account.client.beta.messages.tool_runner(**asking(tools=[lookup]))
        assert "fact about k 2." in (await runner.until_done()).content[-1].text
    assert (program.result.stop_reason, model.calls) == ("steps", 4)
    assert_confirmed(program, model)


@pytest.mark.parametrize(("script", "reason"), [(job(2), "done"), (runaway(size=9_000), "usd")])
@pytest.mark.slow
async def test_pydantic_ai_gets_an_answer_within_the_budget(script, reason):
    # Here, or every one of the suite's processes would spend most of a second on it.
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def lookup(query: str, size: int) -> str:
        return f"fact about {query}. ".ljust(size, "x")

    model = ScriptedModel({"Do": script})
    async with on_account(model, Budget(usd=0.1)) as program:
        provider = AnthropicProvider(anthropic_client=program.account.client)
        agent = Agent(AnthropicModel(MODEL, provider=provider), tools=[lookup])
        answer = (await agent.run("Do it.")).output
    assert answer.startswith("answer k" if reason == "done" else "From what I have so far")
    assert program.result.stop_reason == reason
    assert_confirmed(program, model)


async def test_each_of_the_sdks_retries_is_held_and_it_does_not_retry_a_stop():
    faults = [
        Reply(status=529, retry_after=0.001),
        Reply(status=504, retry_after=0.001),
        "At last.",
    ]
    model = ScriptedModel(lambda request: faults[request.attempt])
    with pytest.raises(anthropic.RateLimitError, match="the steps ran out") as refused:
        async with on_account(model, Budget(usd=5, steps=2)) as program:
            reply = await program.account.client.messages.create(**asking())
            assert reply.content[-1].text == "At last."
            await program.account.client.messages.create(**asking())
    assert refused.value.request.headers["x-stainless-retry-count"] == "0"
    assert (len(model.requests), program.account.stopped) == (3, "steps")
    assert 0 < model.usd < program.account.spent.usd


async def connected(account):
    return await anyio.connect_tcp("127.0.0.1", int(account.url.rpartition(":")[2]))


def posting(account, body, *headers):
    lines = ["POST /v1/messages HTTP/1.1", "Host: x", f"Authorization: Bearer {account.token}"]
    text = json.dumps(body)
    return "\r\n".join([*lines, f"Content-Length: {len(text)}", *headers, "", text]).encode()


async def exchange(account, sent):
    async with await connected(account) as line:
        await line.send(sent)
        return b"".join([chunk async for chunk in line])


@both_loops
async def test_a_cut_stream_is_broken_and_one_that_is_left_costs_what_it_did(anyio_backend):
    model = ScriptedModel({"Cut": Reply("Half", fault="cut"), "Leave": Reply("Hi", delay=0.01)})
    async with on_account(model) as program:
        cut = await exchange(program.account, posting(program.account, task("Cut", stream=True)))
        assert b"message_start" in cut and not cut.endswith(b"0\r\n\r\n")
        async with await connected(program.account) as line:
            await line.send(posting(program.account, task("Leave", stream=True)))
            assert (await line.receive()).startswith(b"HTTP/1.1 200")
    assert [(r.stop_reason, bool(r.unconfirmed)) for _, r in program.calls] == [
        (None, True),
        ("end_turn", False),
    ]


@both_loops
async def test_odd_http_is_answered(anyio_backend, caplog):
    model = ScriptedModel()
    async with on_account(model) as program:
        account = program.account
        post, send = functools.partial(posting, account), functools.partial(exchange, account)
        hello = b"HEAD /api/hello HTTP/1.1\r\nHost: x\r\n\r\n"
        said = await send(hello + post(asking()) + post(asking(), "Connection: close"))
        assert [part[:3] for part in said.split(b"HTTP/1.1 ")[1:]] == [b"401", b"200", b"200"]
        for garbled in (b"\x16\x03\x01 as TLS begins\r\n\r\n", post({}, "Content-Length: many")):
            assert b"invalid_request_error" in await send(garbled)

        head, _, body = post(asking(), "Expect: 100-continue").partition(b"\r\n\r\n")
        async with await connected(account) as line:
            await line.send(head + b"\r\n\r\n")
            assert (await line.receive()).startswith(b"HTTP/1.1 100")
            await line.send(body[:10])
        async with await connected(account) as line:
            await line.send(head.replace(b"Length: ", b"Length: 999999") + b"\r\n\r\n")
            assert (await line.receive()).startswith(b"HTTP/1.1 413")
    assert (model.calls, caplog.text) == (2, "")


async def test_a_connection_waits_while_the_process_has_no_file_to_spare(monkeypatch):
    shortages, from_socket = (
        [OSError(errno.EMFILE, "Too many open files")],
        SocketListener.from_socket,
    )

    async def short_of_files(listening):
        accept = (listener := await from_socket(listening)).accept

        async def accept_later():
            if shortages:
                raise shortages.pop()
            return await accept()

        listener.accept = accept_later
        return listener

    monkeypatch.setattr(SocketListener, "from_socket", short_of_files)
    async with on_account(ScriptedModel()) as program:
        said = await exchange(program.account, posting(program.account, {}, "Connection: close"))
    assert said.startswith(b"HTTP/1.1 400") and not shortages
