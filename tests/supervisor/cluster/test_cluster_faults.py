"""Hosts, supervisors and the server die, stop and come back."""

import os
import signal
from contextlib import AsyncExitStack

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlay import BUILTIN_TOOLS, Budget, Nats, events
from outlay.cluster.host_link import HostLink
from outlay.engine.worker import tool_turn
from outlay.testing import Reply, ScriptedModel, call
from outlay_protocol.messages import Proceed
from support import cluster_tools
from support.cluster_rig import (
    SHORT_LEASE,
    begun,
    events_of,
    host_processes,
    hosting,
    is_dead,
    lines,
    supervising,
    until,
)
from support.forking import Forked


def short(server, **options):
    return Nats(server.url, lease=SHORT_LEASE, **options)


@pytest.mark.soak
async def test_two_supervisors_and_three_hosts_outlast_a_kill_a_stop_and_a_restart(
    server, tmp_path
):
    gates, cap, runs = ["kill", "stop", "restart"], 0.8, []

    def script(request):
        name = request.opening.split("<")[1].split(">")[0]
        if name.startswith("endless"):
            return call("echo", text=f"{request.turn} " + "word " * 2_000)
        if request.turn == 2 * len(gates):
            return f"{name} is done."
        gate = gates[request.turn // 2] if request.turn % 2 else ""
        return call("append", line=f"{name}-{gate or request.turn}", gate=gate)

    def waiting_at(gate):
        pids = [pid for line, pid in begun(tmp_path).items() if line.endswith(gate)]
        return pids if len(pids) == len(runs) else None

    def host_of(pid):
        return next(host for host in hosts if host.poll() is None and host.runs(pid))

    model, spans, provider = ScriptedModel(script), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    nats = Nats(server.url, lease=4)
    async with AsyncExitStack() as stack:
        hosts = stack.enter_context(host_processes(3, server, tmp_path, "--workers", "2"))
        supervisors = [
            await stack.enter_async_context(
                supervising(model, nats, tmp_path, tracer_provider=provider)
            )
            for _ in range(2)
        ]
        await supervisors[0].shared_tenants.set("acme", usd=cap)
        await until(lambda: all(host.is_ready() for host in hosts))
        for name, supervisor in zip("ab", supervisors, strict=True):
            runs.append(await supervisor.start(f"Do <{name}>.", Budget(usd=1), tenant="acme"))

        pid = (await until(lambda: waiting_at("kill")))[0]
        host_of(pid).kill()
        await until(lambda: is_dead(pid))
        (tmp_path / "kill").touch()

        pid = (await until(lambda: waiting_at("stop")))[0]
        (stopped := host_of(pid)).send_signal(signal.SIGSTOP)
        await until(lambda: is_dead(pid))
        (tmp_path / "stop").touch()

        await until(lambda: waiting_at("restart"))
        stopped.send_signal(signal.SIGCONT)
        server.stop()
        (tmp_path / "restart").touch()
        server.start()
        results = [await run.result() for run in runs]

        # What is left of the cap is then raced for, through one more restart.
        endless = [
            await supervisor.start(f"Do <endless {n}>.", Budget(usd=5), tenant="acme")
            for n, supervisor in enumerate(supervisors * 2)
        ]
        await until(lambda: model.usd > cap / 3)
        server.stop()
        server.start()
        capped = [await run.result() for run in endless]
        for supervisor in supervisors:
            tenant = await supervisor.shared_tenants.get("acme")
        assert stopped.poll() is None

    assert [(r.status, r.answer) for r in results] == [("completed", f"{n} is done.") for n in "ab"]
    assert {result.stop_reason for result in capped} == {"tenant"}
    assert cap / 2 < model.usd <= cap
    assert (tenant.spent_usd, tenant.held_usd) == (model.usd, 0)

    started, written = lines(tmp_path / "begun.txt"), lines(tmp_path / "log.txt")
    assert len(started) == len(begun(tmp_path)) == 12
    assert len(written) == len(set(written))
    last = [r for r in model.requests if r.turn == 6 and "endless" not in r.opening]
    told = [result for request in last for result in request.results]
    unknown = [result for result in told if result.get("error_type") == "outcome_unknown"]
    assert len(unknown) >= 2
    assert {r["data"].split()[1] for r in told if r not in unknown} <= set(written)

    finished = spans.get_finished_spans()
    roots = [f"{span.context.trace_id:032x}" for span in finished if not span.parent]
    assert sorted(roots) == sorted(result.trace_id for result in results + capped)
    ids = {(span.context.trace_id, span.context.span_id) for span in finished}
    assert all((s.context.trace_id, s.parent.span_id) in ids for s in finished if s.parent)


async def test_an_order_that_waited_for_a_stopped_host_is_never_carried_out(
    server, tmp_path, monkeypatch
):
    made = HostLink.__init__

    def stop_the_host_before_proceed(link, *arguments):
        made(link, *arguments)
        send = link.mailbox.send

        async def sending(order):
            if isinstance(order, Proceed) and not stops:
                stops.append(host.send_signal(signal.SIGSTOP))
            await send(order)

        link.mailbox.send = sending

    monkeypatch.setattr(HostLink, "__init__", stop_the_host_before_proceed)
    model, stops = ScriptedModel([call("append", line="x"), call("append", line="y"), "Done."]), []
    with host_processes(1, server, tmp_path) as (host,):
        await until(host.is_ready)
        async with supervising(model, short(server), tmp_path) as supervisor:
            run = await supervisor.start("Write.")
            async for event in run.events():
                if isinstance(event, events.WorkerKilled):
                    assert event.host_lost
                    assert "out of touch for 3 s" in event.reason
                    host.send_signal(signal.SIGCONT)
            result = await run.result()
    assert result.status == "completed"
    assert model.requests[1].last_results[0]["error_type"] == "outcome_unknown"
    assert list(begun(tmp_path)) == ["y"]


async def test_a_short_restart_of_the_server_costs_a_call_nothing(server, tmp_path):
    model = ScriptedModel([call("append", line="x", gate="open"), "Done."])
    async with (
        hosting(server.url, tmp_path),
        supervising(model, server.url, tmp_path) as supervisor,
    ):
        run = await supervisor.start("Write.")
        await until(lambda: begun(tmp_path))
        server.stop()
        (tmp_path / "open").touch()
        await until(lambda: lines(tmp_path / "log.txt"))
        server.start()
        assert (await run.result()).status == "completed"
        assert not await events_of(supervisor, run.id, events.WorkerKilled)
    assert model.requests[1].last_results[0]["data"] == "added x"


async def test_a_long_outage_kills_the_call_but_uses_up_no_restart(server, tmp_path, monkeypatch):
    monkeypatch.setattr(tool_turn, "MOST_RESTARTS", 0)
    model = ScriptedModel([call("append", line="x", gate="open"), "Done."])
    async with hosting(server.url, tmp_path), supervising(model, short(server), tmp_path) as lead:
        run = await lead.start("Write.")
        pid = (await until(lambda: begun(tmp_path)))["x"]
        server.stop()
        async for event in run.events():
            if isinstance(event, events.WorkerKilled):
                assert is_dead(pid)
                assert model.calls == 1
                server.store = server.folder / "empty"  # Not even the queue is left.
                server.start()
        assert (await run.result()).status == "completed"
    assert not lines(tmp_path / "log.txt")


async def test_a_tool_that_holds_the_gil_keeps_its_lease(server, tmp_path):
    model = ScriptedModel([call("hold_the_gil", seconds=SHORT_LEASE + 2), "Done."])
    async with hosting(server.url, tmp_path), supervising(model, short(server), tmp_path) as lead:
        await lead.run("Wait.")
    assert model.requests[1].last_results[0]["data"] == "let go"


async def test_a_tool_past_its_limit_is_killed_on_its_host(server, tmp_path):
    def script(request):
        if request.turn:
            return f"Dead: {is_dead(begun(tmp_path)['hang'])}"
        return call("hang")

    model = ScriptedModel(script)
    async with (
        hosting(server.url, tmp_path),
        supervising(model, server.url, tmp_path) as supervisor,
    ):
        result = await supervisor.run("Hang.")
        (killed,) = await events_of(supervisor, result.run_id, events.WorkerKilled)
    assert result.answer == "Dead: True"
    assert not killed.host_lost


@pytest.mark.parametrize(("in_one_turn", "paused"), [(False, False), (True, False), (True, True)])
async def test_a_host_that_is_told_to_stop_finishes_its_call_and_hands_over(
    server, tmp_path, in_one_turn, paused
):
    calls = [("append", {"line": "x", "gate": "open"}), ("append", {"line": "y"})]
    turns = [Reply(calls=calls)] if in_one_turn else [Reply(calls=[each]) for each in calls]
    model = ScriptedModel([*turns, "Done."])
    with host_processes(1, server, tmp_path) as (first,):
        async with supervising(model, server.url, tmp_path) as supervisor:
            run = await supervisor.start("Write.")
            await until(lambda: begun(tmp_path))
            if paused:
                run.pause()
            first.terminate()
            await until(lambda: "Letting calls finish" in first.err)
            (tmp_path / "open").touch()
            await until(lambda: first.poll() is not None)
            run.unpause()
            async with hosting(server.url, tmp_path):
                with anyio.fail_after(60):
                    assert (await run.result()).status == "completed"
    assert first.returncode == 0, first.err
    assert [result["data"] for result in model.requests[-1].results] == ["added x", "added y"]


async def test_a_pause_that_meets_a_call_being_validated_keeps_no_host_waiting(server, tmp_path):
    valid = tmp_path / "valid"
    model = ScriptedModel([call("append", line="x", valid_with=str(valid)), "Done."])
    with host_processes(1, server, tmp_path) as (first,):
        async with supervising(model, server.url, tmp_path) as supervisor:
            run = await supervisor.start("Write.")
            await until(valid.with_suffix(".awaited").exists)
            run.pause()
            valid.touch()
            first.terminate()
            await until(lambda: first.poll() is not None, 20)
            assert not begun(tmp_path)
            run.unpause()
            async with hosting(server.url, tmp_path):
                assert (await run.result()).status == "completed"
    assert [result["data"] for result in model.requests[-1].results] == ["added x"]


async def test_a_resume_waits_until_the_dead_supervisors_change_is_fenced(server, tmp_path):
    still_running = []

    def script(request):
        if not request.turn:
            return call("append", line="pay", gate="never")
        still_running.append(not is_dead(begun(tmp_path)["pay"]))
        return "Done."

    model, tools = ScriptedModel(script), [*BUILTIN_TOOLS, *cluster_tools.TOOLS]
    with model.serve() as url:
        environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "scripted"}
        where = ["--nats", server.url, "--nats-lease", "3", "--tools", cluster_tools.__file__]
        command = ["-m", "outlay", "run", "Go.", "--no-plan", "--no-verify", *where]
        async with hosting(server.url, tmp_path, tools):
            with Forked(*command, cwd=tmp_path, env=environment):
                await until(lambda: begun(tmp_path))
            async with supervising(model, server.url, tmp_path, tools, journal=None) as supervisor:
                (record,) = await supervisor.journal.runs()
                assert (await supervisor.resume(record.run_id)).status == "completed"
    assert still_running == [False]


async def test_a_worker_that_cannot_start_does_not_bring_its_host_down(server, tmp_path):
    extra = tmp_path / "extra.py"
    extra.write_text("from outlay import tool\n@tool\ndef extra() -> None: ...\n")
    model = ScriptedModel([call("append", line="kept", gate="go"), "Done."])
    with host_processes(1, server, tmp_path, "--tools", extra) as (host,):
        await until(host.is_ready)
        extra.write_text("def (")
        async with supervising(model, server.url, tmp_path) as supervisor:
            runs = [await supervisor.start(f"Go {n}.") for n in range(3)]
            await until(lambda: "can't start" in host.err)
            extra.write_text("from outlay import tool\n@tool\ndef extra() -> None: ...\n")
            (tmp_path / "go").touch()
            assert {(await run.result()).status for run in runs} == {"completed"}
        assert host.poll() is None
