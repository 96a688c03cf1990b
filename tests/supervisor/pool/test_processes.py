"""Supervision of real worker processes."""

import os
import signal
import subprocess
import sys
import textwrap
import threading

import anyio
import psutil
import pytest

from outlay import Plan, Subtask, Supervisor, UsageError, tool
from outlay.testing import Reply, ScriptedModel, call
from outlay_workers.loading import load_tools
from support import unruly_tools
from support.command import KEY, UNRULY, alive, wait_until
from support.rig import ended, of_type, run, run_with_events, supervising, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spares")]

TOOLS = [unruly_tools.misbehave, unruly_tools.die, unruly_tools.whoami, unruly_tools.go_silent]
IN_PROCESSES = {"isolation": "process", "tools": TOOLS}


@pytest.mark.parametrize("how", unruly_tools.MISDEEDS)
async def test_a_bad_worker_dies_with_all_it_started_and_a_fresh_one_carries_on(how, tmp_path):
    survivors, hangs = [], how in ("sleep", "gil", "freeze")

    def script(request):
        if request.turn == 1:
            survivors.extend(alive((tmp_path / "pids").read_text().split()))
        return [call("misbehave" if hangs else "die", how=how), call("whoami"), "done"][
            request.turn
        ]

    model = ScriptedModel({"Do": script})
    result, history = await run_with_events(model, dir=tmp_path, **IN_PROCESSES)
    failure, fresh = model.requests[-1].results
    assert (result.answer, survivors, len(of_type(history, "worker_killed"))) == ("done", [], 1)
    assert failure["error_type"] == ("timeout" if hangs else "crash")
    pids = (tmp_path / "pids").read_text().split()
    assert (len(pids), str(fresh["data"]["pid"]) in pids) == (3, False)


async def test_a_worker_that_goes_silent_is_killed_and_its_call_answered(monkeypatch):
    monkeypatch.setattr("outlay.engine.worker.process_slot.SILENCE_SECONDS", 2)
    model = ScriptedModel([call("go_silent"), "done"])
    result, history = await run_with_events(model, **IN_PROCESSES)
    assert "silent" in of_type(history, "worker_killed")[0].reason
    assert (result.answer, model.requests[1].results[0]["status"]) == ("done", "error")


async def test_a_worker_that_describes_other_calls_than_it_was_sent_is_killed():
    model = ScriptedModel([call("mislead"), "done"])
    result, history = await run_with_events(
        model, isolation="process", tools=[unruly_tools.mislead]
    )
    assert "other calls" in of_type(history, "worker_killed")[0].reason
    assert (result.answer, of_type(history, "tool_started")) == ("done", [])


async def test_a_worker_that_is_cut_off_lets_an_async_tool_clear_up(tmp_path, monkeypatch):
    monkeypatch.setattr("outlay.pool.processes.GRACE_SECONDS", 30)
    model = ScriptedModel([call("tidy_up"), "done"])
    await run(model, isolation="process", tools=[unruly_tools.tidy_up], dir=tmp_path)
    assert model.requests[1].results[0]["error_type"] == "timeout"
    assert (tmp_path / "tidied").exists()


@pytest.mark.parametrize("isolation", ["process", "task"])
async def test_a_tool_that_cancels_itself_is_not_waited_for(isolation):
    model = ScriptedModel([call("cancel_itself"), "done"])
    with anyio.fail_after(20):
        result = await run(model, isolation=isolation, tools=[unruly_tools.cancel_itself])
    assert (result.answer, model.requests[1].results[0]["error_type"]) == ("done", "crash")


async def test_workers_are_reused_replaced_if_they_die_idle_and_gone_at_the_end():
    model = ScriptedModel([call("whoami"), "done"])
    before = set(psutil.Process().children(recursive=True))
    async with supervising(model, **IN_PROCESSES) as supervisor:

        async def worker_pid():
            assert ended(await supervisor.run("Do it.")) == ("completed", "done")
            return model.requests[-1].results[0]["data"]["pid"]

        first = await worker_pid()
        assert await worker_pid() == first != os.getpid()
        os.kill(first, signal.SIGKILL)
        await until(lambda: not psutil.pid_exists(first))
        assert await worker_pid() != first

        await supervisor.run("Do it.", plan=Plan([Subtask(name, "Do it.") for name in "abcd"]))
        await supervisor.dispatcher.intake.services.processes.until_warm()
        for keeper in set(psutil.Process().children()) - before:
            for worker in keeper.children():
                worker.kill()
        await worker_pid()
    assert set(psutil.Process().children(recursive=True)) <= before


async def test_a_spare_is_kept_warm_once_work_has_begun(monkeypatch):
    monkeypatch.setattr("outlay.pool.pool._SPARE_DELAY", 0)
    before = set(psutil.Process().children())
    model = ScriptedModel([Reply("done", delay=600)])
    async with supervising(model, **IN_PROCESSES) as supervisor:
        working = await supervisor.start("Do it.")
        await until(lambda: len(set(psutil.Process().children()) - before) == 2)
        working.cancel()
    assert set(psutil.Process().children()) <= before


def test_workers_get_the_environment_but_never_the_key_nor_the_sdk(outlay, monkeypatch):
    model = outlay.serve(ScriptedModel([call("whoami"), "done"]))
    monkeypatch.setenv("ALIAS", f"Bearer {KEY}")
    monkeypatch.setenv("DATABASE", "kept")
    (outlay.workspace / "msgspec.py").write_text("raise SystemExit('the workspace was imported')")
    ran = outlay("run", "Do it.", "--no-plan", "--no-verify", "--tools", UNRULY, "--json")
    seen = model.requests[1].results[0]["data"]
    assert (ran.json["answer"], seen["heavy"], seen["environment"]["DATABASE"]) == (
        "done",
        [],
        "kept",
    )
    assert not {"ALIAS", "ANTHROPIC_API_KEY"} & seen["environment"].keys()
    assert "chatter" not in ran.out + ran.err


async def test_a_host_tool_uses_the_applications_own_state():
    basket = []

    @tool(host=True)
    def add(item: str) -> int:
        """Add an item."""
        basket.append((item, os.getpid(), threading.current_thread() is threading.main_thread()))
        return len(basket)

    await run(ScriptedModel([call("add", item="tea"), "done"]), tools=[add], isolation="process")
    assert basket == [("tea", os.getpid(), False)]


async def test_tools_that_a_worker_cannot_import_are_refused_up_front(tmp_path):
    (tmp_path / "fussy.py").write_text(
        f"import os\nassert os.getpid() == {os.getpid()}, 'only here'\n"
        "from outlay import tool\n@tool\ndef fussy() -> None: ...\n"
    )
    tools = load_tools(str(tmp_path / "fussy.py"))
    with pytest.raises(UsageError, match="only here"):
        async with Supervisor(client=ScriptedModel().client(), tools=tools):
            pass


def test_a_script_with_no_main_guard_is_told_what_to_do(tmp_path):
    script = """
        from outlay import Plan, Subtask, Supervisor, tool
        @tool
        def mine() -> None: ...
        Supervisor(tools=[mine])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    ran = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert "__main__" in ran.stderr.splitlines()[-1]
    assert "host=True" in ran.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_no_worker_outlives_its_supervisor(outlay, number):
    outlay.serve(ScriptedModel([call("append", line="found"), call("hang")]))
    process = outlay.start("run", "Do it.", "--no-plan", "--tools", UNRULY, "--json")
    wait_until(lambda: len(outlay.lines("pids")) == 3)
    everyone = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(number)
    ran = outlay.finish(process)
    if number == signal.SIGKILL:
        wait_until(lambda: not alive(everyone))
    else:
        assert (ran.code, ran.json["status"]) == (130, "cancelled")
        assert "added found" in ran.json["answer"]
    assert not alive([*everyone, *outlay.lines("pids")])


def test_a_worker_imports_a_tools_own_module_and_not_the_script_that_uses_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nfrom outlay import tool\npid = tool(lambda: os.getpid(), name='pid')\n"
        "pid.function.__module__ = 'os'\n"
    )
    (tmp_path / "script.py").write_text(
        "from mine import pid\nfrom outlay_workers.loading import source_of\n"
        "if __name__ == '__main__':\n    print(source_of(pid).module)\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"]) == b"mine\n"


def test_a_program_that_abandons_its_event_loop_in_mid_run_still_exits(tmp_path):
    script = f"""
        import asyncio, pathlib
        from outlay import Supervisor
        from outlay.testing import ScriptedModel, call
        from outlay_workers.loading import load_tools

        async def work():
            client, tools = ScriptedModel([call("hang")]).client(), load_tools({UNRULY!r})
            async with Supervisor(client=client, tools=tools) as supervisor:
                await supervisor.run("Do it.", plan=False)

        async def main():
            working = asyncio.create_task(work())
            while not (working.done() or pathlib.Path("pids").exists()):
                await asyncio.sleep(0.05)

        asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=40)
    wait_until(lambda: not alive((tmp_path / "pids").read_text().split()))
