import contextlib
import math
import socket
import struct

import anyio
import msgspec
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from outlay_protocol.budget import Amount, Budget, nano_dollars
from outlay_protocol.errors import Disconnected, ProtocolError, UsageError
from outlay_protocol.framing import LARGEST_FRAME, FrameReader, frame
from outlay_protocol.mailbox import CAPACITY, StreamMailbox, memory_pair
from outlay_protocol.messages import (
    VERSION,
    Assign,
    Call,
    Dismiss,
    FileChange,
    Finished,
    FromWorker,
    Intent,
    Prepare,
    Prepared,
    Proceed,
    Ready,
    ToWorker,
)
from outlay_protocol.sockets import stream_over
from outlay_protocol.text import printable, well_formed

text = st.text(max_size=20)
seen = st.dictionaries(text, text, max_size=2)
change = st.builds(FileChange, text, st.none() | st.binary(), st.none() | st.binary())
from_worker = st.one_of(
    st.builds(Ready, st.none() | text),
    st.builds(
        Prepared, st.lists(st.builds(Intent, text, text, text, st.none() | change), max_size=2)
    ),
    st.builds(Finished, text, text, seen),
)
to_worker = st.one_of(
    st.builds(Assign, text, st.floats(allow_nan=False), seen),
    st.builds(Prepare, st.lists(st.builds(Call, text, text, text, text), max_size=2)),
    st.builds(Proceed, st.lists(text, max_size=2)),
    st.just(Dismiss()),
)


def seeded(test):
    return seed(1)(settings(deadline=None, database=None)(test))


def read(*chunks, kinds=FromWorker):
    reader, messages = FrameReader(kinds), []
    for chunk in chunks:
        reader.feed(chunk)
        messages += iter(reader.next_message, None)
    return messages


def framed(body):
    return struct.pack("!IB", len(body), VERSION) + body


@contextlib.asynccontextmanager
async def pair(transport):
    if transport == "memory":
        supervisor, worker = memory_pair()
    else:
        ours, theirs = [await stream_over(end) for end in socket.socketpair()]
        supervisor, worker = StreamMailbox(ours, FromWorker), StreamMailbox(theirs, ToWorker)
    async with contextlib.aclosing(supervisor), contextlib.aclosing(worker):
        yield supervisor, worker


transports = pytest.mark.parametrize("transport", ["memory", "socket"])


@seeded
@given(st.lists(from_worker | to_worker, max_size=5), st.integers(1, 50))
def test_messages_survive_any_splitting(messages, size):
    data = b"".join(map(frame, messages))
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert read(*chunks, kinds=FromWorker | ToWorker) == messages


@seeded
@given(from_worker, st.data())
def test_a_cut_frame_is_no_message(message, data):
    whole = frame(message)
    assert read(whole[: data.draw(st.integers(0, len(whole) - 1))]) == []


@seeded
@given(from_worker, st.integers(0), st.binary(min_size=1, max_size=4))
def test_a_damaged_frame_is_a_message_or_a_protocol_error(message, position, noise):
    body = bytearray(msgspec.msgpack.encode(message))
    position %= len(body)
    body[position : position + len(noise)] = noise
    with contextlib.suppress(ProtocolError):
        [received] = read(framed(body))
        assert isinstance(received, FromWorker)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("!IB", LARGEST_FRAME + 1, VERSION), "past the limit"),
        (struct.pack("!IB", 1, VERSION + 1), "version"),
        (frame(Dismiss()), "malformed"),
        (framed(b""), "malformed"),
        (framed(msgspec.msgpack.encode({"type": "Ready", "extra": 1})), "malformed"),
        (framed(b"\x82\xa1x" + b"\x91" * 100_000 + b"\xc0\xa4type\xa5Ready"), "malformed"),
    ],
    ids=["size", "version", "direction", "empty", "field", "nesting"],
)
def test_a_bad_frame_is_refused(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        read(data)


def test_an_oversized_message_is_not_sent():
    with pytest.raises(ProtocolError, match="past the limit"):
        frame(Finished("1", "x" * LARGEST_FRAME))


@transports
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@seed(1)
@settings(deadline=None, database=None, max_examples=25)
@given(up=st.lists(from_worker, max_size=2 * CAPACITY), down=st.lists(to_worker, max_size=5))
def test_mailboxes_deliver_in_order_both_ways(transport, backend, up, down):
    async def send(mailbox, messages):
        for message in messages:
            await mailbox.send(message)

    async def main():
        async with pair(transport) as (supervisor, worker), anyio.create_task_group() as group:
            group.start_soon(send, worker, up)
            group.start_soon(send, supervisor, down)
            return [await supervisor.receive() for _ in up], [await worker.receive() for _ in down]

    assert anyio.run(main, backend=backend) == (up, down)


@transports
async def test_senders_at_once_do_not_mix_their_frames(transport):
    messages = [Finished(str(n), str(n) * 500_000) for n in range(5)]
    async with pair(transport) as (supervisor, worker), anyio.create_task_group() as group:
        for message in messages:
            group.start_soon(worker.send, message)
        received = [await supervisor.receive() for _ in messages]
    assert sorted(received, key=lambda message: message.call_id) == messages


@transports
async def test_a_sender_waits_while_nobody_receives(transport):
    sent = 0
    async with pair(transport) as (_, worker):
        with anyio.move_on_after(0.3):
            while sent < 1000:
                await worker.send(Finished("1", "x" * 100_000))
                sent += 1
    assert sent <= CAPACITY


@transports
async def test_what_was_sent_arrives_before_the_disconnection(transport):
    async with pair(transport) as (supervisor, worker):
        await worker.send(Ready())
        await worker.aclose()
        assert await supervisor.receive() == Ready()
        with pytest.raises(Disconnected):
            await supervisor.receive()
        with pytest.raises(Disconnected):
            await supervisor.send(Dismiss())


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_close_is_heard_though_the_socket_has_a_copy(anyio_backend):
    ours, theirs = socket.socketpair()
    with ours.dup(), theirs:
        await StreamMailbox(await stream_over(ours), FromWorker).aclose()
        theirs.setblocking(False)
        assert theirs.recv(1) == b""


async def test_a_cancelled_receive_loses_nothing():
    ours, theirs = socket.socketpair()
    mailbox, data = (
        StreamMailbox(await stream_over(ours), FromWorker),
        frame(Ready()),
    )
    with theirs:
        theirs.send(data[:7])
        with anyio.move_on_after(0.05):
            await mailbox.receive()
        theirs.send(data[7:])
        assert await mailbox.receive() == Ready()
    await mailbox.aclose()


@pytest.mark.parametrize("part", ["usd", "tokens", "steps", "tool_calls", "deadline"])
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, True, "1", 10**400])
def test_a_limit_must_be_a_positive_number(part, value):
    with pytest.raises(UsageError, match=f"^{part} must be a positive"):
        Budget(**{part: value})


def test_a_decoded_budget_is_checked_too():
    for document in (b'{"usd": -1}', b'{"steps": 1.5}', b'{"dollars": 1}'):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(document, type=Budget)


@seeded
@given(st.integers(1, 10**8))
def test_cents_are_exact(cents):
    assert nano_dollars(cents / 100) == cents * 10**7


@seeded
@given(*[st.builds(Amount, *[st.integers(0, 10**15)] * 4)] * 2)
def test_an_amount_topped_up_by_what_it_lacks_covers_the_need(have, need):
    assert have + need - need == have
    assert (have + need.beyond(have)).lacks(need) is None
    assert bool(have.lacks(need)) == bool(need.beyond(have))


@seeded
@given(st.text(st.characters(categories=["Cs", "Cc", "L"])))
def test_any_text_can_be_made_safe(raw):
    assert read(frame(Ready(well_formed(raw)))) == [Ready(well_formed(raw))]
    assert printable(raw).replace("\n", "").replace("\t", "").isprintable()
