"""What the direct route does on the wire, against a server whose every byte is scripted."""

import asyncio
import gzip
import json
import re
import socket
import ssl
import struct
from contextlib import AsyncExitStack, aclosing, closing, suppress
from types import SimpleNamespace

import anyio
import pytest

from outlay.model.gateway import Gateway
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply
from support.programs import certify
from support.rig import until

BODY = json.dumps(
    {"type": "message", "content": [{"type": "text", "text": "Hi."}], "stop_reason": "end_turn"}
).encode()
HANG_UP = None


def response(*headers, status=200, body=BODY):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "\r\n"]
    return "\r\n".join(lines).encode() + body


def idle_in(gateway):
    return [each for idle in gateway._direct._poster._pool._conns.values() for each, _ in idle]


@pytest.fixture
def gateway_to(monkeypatch):
    def make(port, scheme="http"):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{scheme}://127.0.0.1:{port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return aclosing(Gateway(None, Redactor(), on_asyncio=True))

    return make


@pytest.fixture
async def wire(gateway_to):
    """`send(*pieces)` makes a request, which the server answers with those."""

    async def attend(reader, writer):
        seen.connections, seen.writer = seen.connections + 1, writer
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                seen.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
                await reader.readexactly(int(re.search(r"Content-Length: (\d+)", head)[1]))
                for piece in answers.pop(0):
                    if piece is HANG_UP:
                        return
                    writer.write(piece)

    async def send(*pieces, silence=60):
        answers.append(pieces)
        if not seen.gateway:
            port = server.sockets[0].getsockname()[1]
            seen.gateway = await stack.enter_async_context(gateway_to(port))
        await seen.gateway.send(b"{}", reply := Reply(), silence)
        return reply

    answers, seen = [], SimpleNamespace(send=send, heads=[], connections=0, gateway=None)
    async with await asyncio.start_server(attend, "127.0.0.1") as server, AsyncExitStack() as stack:
        yield seen


@pytest.mark.parametrize(
    ("pieces", "connections"),
    [
        ([response()], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Hints\r\n\r\n", response()], 1),
        ([response("Content-Encoding: gzip", body=gzip.compress(BODY))], 1),
        ([response("Connection: close")], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\n" + BODY, HANG_UP], 2),
        ([response() + response(status=408)], 2),
    ],
)
async def test_a_connection_is_used_again_only_if_it_is_fit(wire, pieces, connections):
    replies = [await wire.send(*pieces), await wire.send(response())]
    assert [(each.complete, each.failure) for each in replies] == [(True, None)] * 2
    assert wire.connections == connections


@pytest.mark.parametrize(
    "pieces",
    [
        [HANG_UP],
        [b"SSH-2.0-OpenSSH\r\n\r\n"],
        [response()[:-9], HANG_UP],
        [b"HTTP/1.1 101 Switching Protocols\r\n\r\n"],
        [response("X-Long: " + "x" * 100_000)],
        [response("Content-Encoding: gzip")],
    ],
)
async def test_a_broken_response_is_paid_for_and_does_not_spoil_the_next(wire, pieces):
    broken, whole = await wire.send(*pieces), await wire.send(response())
    assert (broken.complete, broken.billable, broken.failure.retryable) == (False, True, True)
    assert (whole.complete, wire.connections) == (True, 2)


@pytest.mark.parametrize("sent", [0, -9])
async def test_a_response_that_was_given_up_on_is_not_taken_for_the_next(wire, sent):
    await wire.send(response())  # Or connecting would have to fit in the short silence too.
    late = await wire.send(response()[:sent], silence=0.01)
    assert "silent" in late.failure.message
    assert ((await wire.send(response())).complete, wire.connections) == (True, 2)


@pytest.mark.parametrize("status", [200, 503])
async def test_a_response_that_came_unasked_is_not_taken_for_the_next(wire, status):
    await wire.send(response())
    wire.writer.write(response(status=status, body=b"stray"))
    await until(lambda: any(map(len, idle_in(wire.gateway))))
    assert ((await wire.send(response())).complete, len(wire.heads)) == (True, 2)


async def test_no_piece_of_an_unreadable_head_is_quoted(wire):
    assert "secret" not in (await wire.send(response("X-Key: " + "secret" * 2_000))).error


async def test_cookies_go_back_until_they_expire_and_stay_cookies(wire):
    await wire.send(response("Set-Cookie: node=a", r'Set-Cookie: odd="\015\012X-Evil: 1"'))
    await wire.send(response("Set-Cookie: node=b"))
    await wire.send(response("Set-Cookie: node=; Max-Age=0"))
    await wire.send(response())
    nodes = [re.findall(r"Cookie: .*node=(\w*)", head) for head in wire.heads]
    assert nodes == [[], ["a"], ["b"], []]
    assert not any("\nX-Evil" in head for head in wire.heads)


async def test_custom_headers_cannot_change_where_a_request_ends(wire, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Content-Length: 1\nHost: inner")
    assert (await wire.send(response())).complete
    assert re.findall(r"(?im)^(?:content-length|host): (\w+)", wire.heads[0]) == ["inner", "2"]


@pytest.mark.parametrize("ends_by", ["cancel", "time-out"])
async def test_a_request_that_was_still_connecting_is_free(gateway_to, ends_by):
    with socket.create_server(("127.0.0.1", 0)) as mute:  # It never finishes a TLS handshake.
        async with gateway_to(mute.getsockname()[1], "https") as gateway:
            with anyio.move_on_after(0.02 if ends_by == "cancel" else None):
                await gateway.send(b"{}", reply := Reply(), 60 if ends_by == "cancel" else 0.02)
    assert not reply.billable
    assert bool(reply.failure and reply.failure.unreachable) == (ends_by == "time-out")


async def test_the_rest_of_a_request_that_was_given_up_on_is_not_sent(gateway_to):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        async with gateway_to(deaf.getsockname()[1]) as gateway:
            reply = Reply(may_leave=lambda: sending.cancel() or True)
            with anyio.CancelScope() as sending:
                await gateway.send(bytes(2**25), reply, 60)
            with deaf.accept()[0] as line, line.makefile("rb") as heard:
                assert 0 < len(await anyio.to_thread.run_sync(heard.read)) < 2**25
    assert reply.billable


@pytest.mark.parametrize("way", ["http", "https", "untrusted"])
async def test_a_long_reply_is_whole_though_the_server_then_hangs_up(
    gateway_to, way, tmp_path, monkeypatch
):
    async def attend(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        word = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta"}}
        events = [word | {"delta": word["delta"] | {"text": f"{n} "}} for n in range(100)]
        for event in [*events, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]:
            data = f"data: {json.dumps(event)}\n\n".encode()
            writer.write(b"%x\r\n%b\r\n" % (len(data), data))
            await asyncio.sleep(0)
        if tls:
            by_reset = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(*by_reset)
        writer.transport.abort()  # With no last chunk.

    tls, (certificate, key) = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), certify("model", tmp_path)
    tls.load_cert_chain(certificate, key)
    if way == "https":
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls, scheme = (None, "http") if way == "http" else (tls, "https")
    async with (
        await asyncio.start_server(attend, "127.0.0.1", ssl=tls) as server,
        gateway_to(server.sockets[0].getsockname()[1], scheme) as gateway,
    ):
        await gateway.send(b"{}", reply := Reply(), 60)
    if way == "untrusted":
        assert (reply.billable, "certificate" in reply.error) == (False, True)
    else:
        assert (reply.error, len(reply.content[0]["text"].split())) == (None, 100)
