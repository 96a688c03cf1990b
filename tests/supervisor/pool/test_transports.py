"""What every transport must do alike."""

import json
import time
from contextlib import AsyncExitStack

import anyio
import pytest

from outlay import FILE_TOOLS, Budget, Journal, Nats, Supervisor
from outlay.cluster.joining import join
from outlay.concurrency import task_group
from outlay.model.redaction import Redactor
from outlay.pool import toolset
from outlay.pool.fair_share import Holder
from outlay.pool.pool import Pool
from outlay.pool.processes import Processes
from outlay.pool.tasks import Tasks
from outlay.testing import ScriptedModel, call
from outlay_protocol.errors import Disconnected
from outlay_protocol.messages import (
    Assign,
    Call,
    Dismiss,
    Finished,
    Prepare,
    Prepared,
    Proceed,
    Ready,
)
from support.cluster_rig import Server, begun, hosting, is_dead, lines, until
from support.cluster_tools import TOOLS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spares")]

ALL = [*TOOLS, *FILE_TOOLS]
HOLDER = Holder("default", "run")
PLACES = 2


class Transport:
    def __init__(self, kind, pool, options):
        self.kind, self.pool, self.options = kind, pool, options


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["process", "task", "nats"])
async def transport(request, tmp_path_factory):
    kind, specs = request.param, [toolset.spec_of(tool, must_import=True) for tool in ALL]
    async with AsyncExitStack() as stack:
        if kind == "nats":
            server = Server(tmp_path_factory.mktemp("nats"), "max_payload: 65536")
            nats = Nats(stack.enter_context(server).url)
            await stack.enter_async_context(hosting(nats, tmp_path_factory.getbasetemp(), ALL))
            journal = await stack.enter_async_context(Journal(":memory:"))
            pool, _ = await stack.enter_async_context(join(nats, specs, PLACES, journal))
            yield Transport(kind, pool, {"nats": nats})
            return
        group = await stack.enter_async_context(task_group())
        stack.callback(group.cancel_scope.cancel)
        pool = Tasks(toolset.by_name(ALL), PLACES, group)
        if kind == "process":
            environment = toolset.worker_environment(Redactor())
            pool = Pool(Processes([s.source for s in specs], environment, group), PLACES, group)
            stack.push_async_callback(pool.aclose)
        yield Transport(kind, pool, {"isolation": kind})


class Worker:
    def __init__(self, transport, folder):
        self.pool, self.folder = transport.pool, folder

    async def assign(self):
        self.link = await self.pool.acquire(HOLDER, str(self.folder), lambda: None)
        self.send, self.receive = self.link.mailbox.send, self.link.mailbox.receive
        await self.send(Assign(str(self.folder), time.time() + 600))
        assert await self.receive() == Ready()
        return self

    async def propose(self, tool, **arguments):
        await self.send(Prepare([Call("c", tool, json.dumps(arguments))]))
        proposal = await self.receive()
        assert isinstance(proposal, Prepared)
        return proposal.intents[0]

    async def call(self, tool, **arguments):
        await self.propose(tool, **arguments)
        await self.send(Proceed(["c"]))
        finished = await self.receive()
        return json.loads(finished.result)["data"]

    async def dismiss(self):
        await self.send(Dismiss())
        self.pool.release(HOLDER, self.link)

    async def kill(self):
        ending = await self.link.kill()
        self.pool.release(HOLDER, None)
        return ending


@pytest.fixture
async def worker(transport, tmp_path):
    return await Worker(transport, tmp_path).assign()


async def test_messages_arrive_once_and_in_order(worker):
    for number in range(100):
        assert await worker.call("echo", text=f"é {number}") == f"é {number}"
    await worker.dismiss()


async def test_reads_that_run_together_are_each_answered(worker):
    calls = [Call(f"c{n}", "echo", json.dumps({"text": f"{n}" * 5000})) for n in range(40)]
    await worker.send(Prepare(calls))
    names = [intent.call_id for intent in (await worker.receive()).intents]
    await worker.send(Proceed(names))
    answers = [await worker.receive() for _ in calls]
    assert all(isinstance(answer, Finished) for answer in answers)
    assert sorted(answer.call_id for answer in answers) == sorted(call.id for call in calls)
    assert await worker.call("echo", text="next") == "next"
    await worker.dismiss()


async def test_a_message_above_any_payload_limit_arrives_in_both_directions(worker):
    text = "".join(f"line {number}\n" for number in range(280_000))
    assert await worker.call("length", text=text) == len(text) > 3_000_000
    intent = await worker.propose("write_file", path="big.txt", content=text[:1_500_000])
    assert intent.change.after == text[:1_500_000].encode()
    await worker.dismiss()


async def test_a_call_that_is_not_cleared_does_not_run(worker, tmp_path):
    await worker.propose("append", line="no")
    await worker.send(Proceed([]))
    await worker.call("append", line="yes")
    assert lines(tmp_path / "log.txt") == ["yes"]
    await worker.dismiss()


async def test_a_tool_that_the_worker_lacks_is_refused_and_not_imported(worker):
    intent = await worker.propose("os.getcwd")
    assert "was not started with the tool" in intent.refusal
    await worker.dismiss()


async def test_dismissed_workers_are_used_again(worker, tmp_path):
    for number in range(10):
        await worker.call("append", line=str(number))
        await worker.dismiss()
        await worker.assign()
    await worker.dismiss()
    assert len(set(begun(tmp_path).values())) <= 5


async def test_a_kill_stops_a_call_and_closes_the_mailbox(transport, worker, tmp_path):
    await worker.propose("append", line="late", gate="open")
    await worker.send(Proceed(["c"]))
    pid = (await until(lambda: begun(tmp_path)))["late"]
    await worker.kill()
    assert transport.kind == "task" or is_dead(pid)
    assert not worker.link.lapsed
    with pytest.raises(Disconnected):
        await worker.receive()
    with pytest.raises(Disconnected):
        await worker.send(Dismiss())
    await (await worker.assign()).call("append", line="next")
    (tmp_path / "open").touch()
    await worker.call("append", line="last", gate="open")
    assert lines(tmp_path / "log.txt") == ["next", "last"]
    await worker.dismiss()


async def test_a_kill_cannot_be_cancelled(transport, worker, tmp_path):
    await worker.call("append", line="a")
    with anyio.CancelScope() as scope:
        scope.cancel()
        await worker.kill()
    assert transport.kind == "task" or is_dead(begun(tmp_path)["a"])
    with pytest.raises(Disconnected):
        await worker.receive()


async def test_a_worker_that_ends_is_a_disconnection_with_a_cause(transport, worker):
    if transport.kind == "task":
        await worker.send(Dismiss())
        await worker.send(Proceed([]))
    else:
        await worker.propose("crash")
        await worker.send(Proceed(["c"]))
    with pytest.raises(Disconnected):
        await worker.receive()
    assert ("out of turn" if transport.kind == "task" else "status 7") in await worker.kill()
    assert not worker.link.lapsed


async def test_no_more_work_at_once_than_there_are_places(transport, worker, tmp_path):
    second, third = await Worker(transport, tmp_path).assign(), Worker(transport, tmp_path)
    with anyio.move_on_after(0.2) as waited:
        await third.assign()
    assert waited.cancelled_caught
    await worker.dismiss()
    await third.assign()
    await second.dismiss()
    await third.dismiss()


async def test_a_whole_run_gives_the_same_result(transport, tmp_path):
    model = ScriptedModel([call("write_file", path="a.txt", content="hi"), "Written."])
    options = {"journal": ":memory:", "dir": tmp_path, **transport.options}
    async with Supervisor(client=model.client(), tools=ALL, **options) as supervisor:
        result = await supervisor.run("Write a.txt.", Budget(usd=1))
    assert (result.status, result.answer, result.verified) == ("completed", "Written.", True)
    assert result.changed_files == ["a.txt"]
    assert (tmp_path / "a.txt").read_text() == "hi"
