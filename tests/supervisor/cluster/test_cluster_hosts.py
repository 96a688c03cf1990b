"""Which host takes which work, and what a run says when none does."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import anyio
import anyio.to_thread
import httpx2
import msgspec
import pytest

from outlay import BUILTIN_TOOLS, Journal, Nats, Supervisor, UsageError, events, tool
from outlay.cluster import host as host_module
from outlay.cluster import work_queue
from outlay.cluster.connection import Connection
from outlay.cluster.joining import join
from outlay.pool.fair_share import Holder
from outlay.testing import ScriptedModel, call
from outlay_protocol.errors import Disconnected
from outlay_protocol.messages import Assign, Call, Prepare, Proceed
from outlay_workers.files.credentials import TENANTS_MARK
from support import cluster_tools
from support.cluster_rig import (
    begun,
    events_of,
    host_processes,
    hosting,
    is_dead,
    lines,
    supervising,
    until,
)
from support.cluster_tools import TOOLS, append, echo
from support.forking import Forked


async def test_with_no_host_a_run_says_so_and_spends_nothing(server, tmp_path):
    model = ScriptedModel()
    async with supervising(model, Nats(server.url, patience=2), tmp_path) as supervisor:
        result = await supervisor.run("Go.", plan=True)
        waits = await events_of(supervisor, result.run_id, events.Waiting)
        assert (result.status, result.spent.usd, model.requests) == ("failed", 0, [])
        assert "None is listening: start one with `outlay worker" in result.error
        assert [wait.on for wait in waits] == ["host"]
        async with hosting(server.url, tmp_path):
            assert (await supervisor.resume(result.run_id)).status == "completed"


async def test_work_goes_only_to_a_host_with_its_tools_and_folder(server, tmp_path, monkeypatch):
    mine, theirs, model = tmp_path / "mine", tmp_path / "theirs", ScriptedModel()
    for folder in (mine, theirs):
        folder.mkdir()
    changed = dataclasses.replace(append, spec=msgspec.structs.replace(append.spec, effect="read"))
    async with hosting(server.url, mine, [echo, append]):

        async def refusal(folder, tools):
            async with supervising(model, Nats(server.url, patience=1.5), folder, tools) as lead:
                errors[folder.name, len(tools)] = (await lead.run("Go.")).error

        errors = {}
        async with anyio.create_task_group() as group:
            for case in [
                (theirs, [echo]),
                (mine, TOOLS),
                (mine, [changed]),
                (mine, [echo, append]),
            ]:
                group.start_soon(refusal, *case)
    assert f"works only inside {mine}, not in {theirs}" in errors["theirs", 1]
    assert "lacks the tool `length`" in errors["mine", len(TOOLS)]
    assert "has another version of the tool `append`" in errors["mine", 1]
    assert errors["mine", 2] is None
    assert model.calls == 1


async def test_a_host_checks_the_workspace_that_it_is_assigned(server, tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (inside / "way-out").symlink_to(tmp_path)
    async with (
        hosting(server.url, inside),
        Journal(":memory:") as journal,
        join(Nats(server.url), (), 1, journal) as (hosts, _),
    ):
        link = await hosts.acquire(Holder("t", "r"), str(inside), lambda: None)
        await link.mailbox.send(Assign(str(inside / "way-out"), 0))
        with pytest.raises(Disconnected):
            await link.mailbox.receive()
        assert "works only inside" in await link.kill()


async def test_a_host_with_no_sandbox_runs_no_tenants_commands(server, tmp_path, monkeypatch):
    monkeypatch.setattr(host_module, "find_bubblewrap", lambda _: None)
    (tmp_path / TENANTS_MARK).touch()
    (workspace := tmp_path / "acme").mkdir()
    model, nats = ScriptedModel(), Nats(server.url, patience=1.5)
    async with (
        hosting(nats, tmp_path, BUILTIN_TOOLS),
        supervising(model, nats, workspace, BUILTIN_TOOLS) as supervisor,
    ):
        assert "has no sandbox" in (await supervisor.run("Go.")).error


async def test_a_busy_host_is_waited_for_and_a_cancelled_wait_takes_no_worker(server, tmp_path):
    model = ScriptedModel({"first": [call("append", line="x", gate="open"), "One."]})
    async with (
        hosting(server.url, tmp_path, workers=1),
        supervising(model, Nats(server.url, patience=2), tmp_path) as supervisor,
    ):
        first = await supervisor.start("The first.")
        await until(lambda: begun(tmp_path))
        second, third = await supervisor.start("The second."), await supervisor.start("The third.")
        await anyio.sleep(3.5)
        second.cancel()
        assert (await second.result()).status == "cancelled"
        (tmp_path / "open").touch()
        assert {(await run.result()).status for run in (first, third)} == {"completed"}
    assert model.calls == 3


async def test_tickets_expire(server, tmp_path):
    async with hosting(server.url, tmp_path), Connection(Nats(server.url)) as connection:
        config = (await connection.jetstream.stream_info(work_queue.STREAM)).config
    assert (config.retention, config.max_age) == ("workqueue", work_queue.TICKET_SECONDS)


async def test_a_host_tool_stays_in_the_supervisor(server, tmp_path):
    @tool(effect="read", host=True)
    def whose() -> int:
        """The process that runs it."""
        return os.getpid()

    model = ScriptedModel([call("whose"), "Done."])
    async with (
        hosting(server.url, tmp_path),
        supervising(model, server.url, tmp_path, [echo, whose]) as supervisor,
    ):
        await supervisor.run("Go.")
    assert model.requests[1].last_results[0]["data"] == os.getpid()


async def test_a_host_kills_the_worker_of_a_supervisor_that_has_gone(server, tmp_path):
    async with hosting(server.url, tmp_path), Journal(":memory:") as journal:
        # It leaves without a word, as it would if it were killed.
        async with join(Nats(server.url, lease=2), (), 1, journal) as (hosts, _):
            link = await hosts.acquire(Holder("t", "r"), str(tmp_path), lambda: None)
            gated = Call("c", "append", '{"line": "x", "gate": "never"}')
            for order in (Assign(str(tmp_path), 0), Prepare([gated]), Proceed(["c"])):
                await link.mailbox.send(order)
            pid = (await until(lambda: begun(tmp_path)))["x"]
        await until(lambda: is_dead(pid))
    assert not lines(tmp_path / "log.txt")


async def test_the_commands_set_and_list_a_shared_cap(server):
    async def outlay(*arguments):
        return (
            await anyio.to_thread.run_sync(Forked.run, "-m", "outlay", "tenant", *arguments)
        ).out

    flags = ["--usd", "12", "--per", "day", "--runs-at-once", "3"]
    assert "$12" in await outlay("set", "acme", *flags, "--nats", server.url)
    acme, default = json.loads(await outlay("list", "--json", "--nats", server.url))
    assert (acme["usd"], acme["per"], acme["runs_at_once"], default["usd"]) == (12, "day", 3, None)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nats", None)
    with pytest.raises(UsageError, match="`nats` extra"):
        Supervisor(nats="nats://127.0.0.1")


def test_one_machine_never_loads_the_nats_client():
    program = (
        "import outlay.cli.driver, outlay.runtime.supervisor, sys; sys.exit('nats' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_the_service_sends_its_work_to_hosts(server, tmp_path):
    model = ScriptedModel([call("append", line="x"), "Done."])
    flags = ["--port", "0", "--dir", tmp_path, "--tools", cluster_tools.__file__, "--no-verify"]
    with model.serve() as url, host_processes(1, server, tmp_path, "--unconfined") as (host,):
        environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "k"}
        command = ["-m", "outlay", "serve", "--nats", server.url, *flags]
        with Forked(*command, env=environment) as service:
            try:
                said = await until(lambda: re.search(r"Open (\S+)/#token=(\S+)\s", service.out))
                address, token = said.groups()
                headers = {"Authorization": f"Bearer {token}"}
                with httpx2.Client(base_url=address, headers=headers, trust_env=False) as http:
                    http.post("/runs", json={"task": "Go.", "plan": False}).raise_for_status()
                    pid = (await until(lambda: begun(tmp_path / "default")))["x"]
                    assert host.runs(pid)
                    assert http.get("/tenant").json()["spent_usd"] > 0
            finally:
                service.kill()
