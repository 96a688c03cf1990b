"""The journal on a real disk, shared by real processes."""

import asyncio
import os
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from crashes import crash_and_resume
from outlay import Budget, Journal, JournalError, tool
from outlay.testing import Reply, ScriptedModel, call
from support.command import KEY, wait_until
from support.rig import ended, job, supervising
from support.sweeps import sweep


def stored_types(path):
    with closing(sqlite3.connect(path)) as reader:
        query = "SELECT json_extract(CAST(body AS TEXT), '$.type') FROM events ORDER BY seq"
        return [kind for (kind,) in reader.execute(query)]


async def test_a_hold_and_a_tools_start_are_on_disk_before_they_happen(tmp_path):
    path, last_stored = tmp_path / "journal.db", []

    @tool
    async def change() -> None:
        """Change something."""
        last_stored.append(stored_types(path)[-1])

    def script(request):
        last_stored.append(stored_types(path)[-1])
        return "done" if request.turn else call("change")

    async with supervising(ScriptedModel(script), [change], journal=path) as supervisor:
        await supervisor.run("Do it.")
    assert last_stored == ["model_called", "tool_started", "model_called"]


def test_it_is_private_and_never_holds_the_key(outlay):
    (outlay.workspace / "notes.txt").write_text(f"the key is {KEY}")
    model = outlay.serve(ScriptedModel([call("read_file", path="notes.txt"), "done"]))
    assert outlay("run", f"Do it with {KEY}.", "--no-plan").code == 0
    assert "the key is [key]" in str(model.requests[1].results)
    home = Path(os.environ["OUTLAY_HOME"])
    for path in (home, *home.rglob("*")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        assert path.is_dir() or KEY.encode() not in path.read_bytes()


async def test_a_full_disk_stops_spending_and_the_run_resumes_once_there_is_room(tmp_path):
    model = ScriptedModel({"Do": job(30, size=9_000)})
    async with supervising(model, journal=tmp_path / "journal.db") as supervisor:

        async def allow_pages(count):
            statement = f"PRAGMA max_page_count = {count}"
            await supervisor.journal._database.read(lambda c: c.execute(statement).fetchall())

        await allow_pages(50)
        first = await supervisor.run("Do it.", Budget(usd=9))
        assert ended(first) == ("partial", "error")
        assert ("disk is full" in first.error, "fact about k" in first.answer) == (True, True)
        assert model.calls == stored_types(tmp_path / "journal.db").count("model_called") < 30
        await allow_pages(10**6)
        result = await supervisor.resume(first.run_id)
    assert (result.answer, result.spent.usd >= model.usd) == ("answer k", True)


async def test_a_locked_journal_does_not_block_the_event_loop(tmp_path):
    model = ScriptedModel()
    async with supervising(model, journal=tmp_path / "journal.db") as supervisor:
        with closing(sqlite3.connect(tmp_path / "journal.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as group:
                running = group.start_soon(supervisor.run, "Do it.")
                await anyio.sleep(0.2)
                assert not model.requests
                other.execute("COMMIT")
    assert running.return_value.status == "completed"


async def test_a_journal_from_a_later_version_or_no_journal_at_all_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "later.db")) as later:
        later.execute("PRAGMA user_version = 99")
    (tmp_path / "notes.txt").write_text("not a database" * 100)
    for name, cause in (("later.db", "upgrade Outlay"), ("notes.txt", "not a database")):
        with pytest.raises(JournalError, match=cause):
            async with Journal(tmp_path / name):
                pass
    assert (tmp_path / "notes.txt").read_text() == "not a database" * 100


@pytest.mark.parametrize("seed", sweep(range(2)))
@pytest.mark.slow
def test_a_killed_supervisors_run_resumes_to_completion(seed, tmp_path):
    assert crash_and_resume(seed, tmp_path) > 0


def test_a_dead_processs_hold_is_charged_to_its_tenant_once(outlay):
    replies = iter([Reply(fault="stall"), "done"])
    model = outlay.serve(ScriptedModel(lambda request: next(replies)))
    process = outlay.start("run", "Do it.", "--no-plan", "--no-verify")
    wait_until(lambda: model.requests)
    (living,) = outlay("tenant", "list", "--json").json
    process.kill()
    process.wait()
    (dead,), (record,) = outlay("tenant", "list", "--json").json, outlay("runs", "--json").json
    assert (dead["spent_usd"], dead["held_usd"]) == (living["held_usd"], 0)
    assert record["status"] == "interrupted"
    spent = outlay("resume", record["run_id"], "--json").json["spent"]
    assert spent["unconfirmed_usd"] == dead["spent_usd"] > 0
    assert outlay("tenant", "list", "--json").json[0]["spent_usd"] == spent["usd"]


def test_eight_calls_at_once_from_two_processes_cannot_pass_a_tenants_cap(outlay):
    def dear(request):
        return Reply("done", thinking=request.max_tokens - 50, delay=1)

    model = outlay.serve(ScriptedModel(dear))
    subtasks = "".join(f"- {{id: {n}, goal: Do it.}}\n" for n in range(4))
    (outlay.workspace / "plan.yaml").write_text(subtasks)
    outlay("tenant", "set", "acme", "--usd", "0.3")
    flags = ["--plan", "plan.yaml", "--usd", "50", "--tenant", "acme", "--json"]
    ran = [outlay.finish(p) for p in [outlay.start("run", "Do it.", *flags) for _ in range(2)]]
    assert all(each.out for each in ran), ran
    acme, _ = outlay("tenant", "list", "--json").json
    assert 0.2 < model.usd <= 0.3
    assert acme["spent_usd"] == pytest.approx(sum(each.json["spent"]["usd"] for each in ran))
    assert acme["held_usd"] == 0


def test_a_file_that_holds_the_key_is_not_changed(outlay):
    (outlay.workspace / "settings.py").write_text(f"key = '{KEY}'\ndebug = 1\n")
    edit = call("edit_file", path="settings.py", old="debug = 1", new="debug = 0")
    model = outlay.serve(ScriptedModel([call("read_file", path="settings.py"), edit, "done"]))
    assert outlay("run", "Do it.", "--no-plan", "--json").json["changed_files"] == []
    assert "holds the API key" in model.requests[2].last_results[0]["error_message"]


async def test_a_caller_that_asyncio_cancels_at_any_point_leaves_no_run_adrift(tmp_path):
    model = ScriptedModel({"Do": job(3)})
    async with supervising(model, journal=tmp_path / "journal.db") as supervisor:
        bystander = await supervisor.start("Do the task.")
        for patience in range(60):
            running = asyncio.ensure_future(supervisor.run("Do it."))
            for _ in range(patience):
                await asyncio.sleep(0)
            running.cancel()
            await asyncio.wait([running])
        assert (await bystander.result()).status == "completed"
        with anyio.fail_after(30):
            while "running" in (statuses := [r.status for r in await supervisor.journal.runs()]):
                await anyio.sleep(0.05)
        tenant = await supervisor.tenants.get("default")
    assert statuses.count("cancelled") > 40
    assert (tenant.held_usd, tenant.spent_usd >= model.usd) == (0, True)
