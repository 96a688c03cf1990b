"""Replicas that die, freeze or are cut off, and those that carry their runs on."""

import os
import signal

import anyio
import pytest

from outlay import Budget, Busy, Decision, Journal
from outlay.model.gateway import Gateway
from outlay.model.redaction import Redactor
from outlay.model.reply import Reply as Received
from outlay.snapshots import turns
from outlay.snapshots.archive import Archive
from outlay.testing import Reply, ScriptedModel, call
from outlay_protocol.errors import Disconnected
from outlay_protocol.mailbox import memory_pair
from outlay_protocol.messages import Call, Prepare, Proceed, Warrant
from outlay_protocol.uptime import uptime
from outlay_workers.builtins import storage
from outlay_workers.contract import ToolContext
from outlay_workers.loop import work
from outlay_workers.toolbox import Toolbox
from support.command import wait_until
from support.postgres import sql
from support.rig import job, recorded, supervising, until

pytestmark = pytest.mark.slow

LEASE = "&lease=2"


async def test_a_replica_that_is_cut_off_loses_its_run_and_can_do_no_more(url, line):
    edit, edits = recorded("edit")

    def script(request):
        if request.turn == 1 and not line.is_cut and not second.requests:
            line.cut()
        return call("edit", text=str(request.turn)) if request.turn < 3 else "Done."

    first, second = ScriptedModel(script), ScriptedModel(script)
    async with (
        supervising(first, [edit], journal=line.url + LEASE, name="shop") as cut_off,
        supervising(second, [edit], journal=url + LEASE, name="shop") as heir,
    ):
        run = await cut_off.start("Do it.")
        await until(lambda: heir.running(run.id))
        result = await heir.running(run.id).result()
        stored = [event async for event in heir.journal.events(run.id)]
        line.mend()
        assert "set free for another" in (await run.result()).error
        assert [event async for event in heir.journal.events(run.id)] == stored
        assert (await cut_off.run("Do it again.")).answer == "Done."
    assert (result.answer, edits[:3], result.spent.unconfirmed_usd > 0) == ("Done.", [*"012"], True)
    assert (first.calls, len(edits)) == (2 + 4, 6)


async def test_a_cancel_outlives_an_owner_that_had_heard_it(url, line):
    def fault(message):
        if b"run_ended".hex().encode() in message:
            line.cut()
            return "lose it"
        return None

    model, line.fault = ScriptedModel(lambda request: Reply(fault="stall")), fault
    async with (
        supervising(model, journal=line.url + LEASE, name="shop", drain=0) as cut_off,
        supervising(model, journal=url + LEASE, name="shop", drain=0) as heir,
    ):
        run = await cut_off.start("Do it.")
        await until(lambda: model.requests)
        await heir.cancel(run.id)
        await until(lambda: sql(url, "SELECT status FROM runs") == [("cancelled",)], 20)
    assert (line.is_cut, len(model.requests)) == (True, 1)


async def test_a_write_with_an_old_fencing_number_is_refused_alone(url):
    model = ScriptedModel({"Do": job(30)}, latency=0.002)
    async with supervising(model, journal=url) as supervisor:
        runs = [await supervisor.start("Do it.") for _ in range(4)]
        sql(url, "UPDATE runs SET fence = fence + 1 WHERE id = %s", runs[0].id)
        [(last,)] = sql(url, "SELECT max(seq) FROM events WHERE run = %s", runs[0].id)
        results = [await run.result() for run in runs]
        assert [result.stop_reason for result in results] == ["error", "done", "done", "done"]
        assert (await supervisor.journal.state(runs[0].id)).seq == last
        assert (await supervisor.journal.record(runs[0].id)).status == "running"


async def test_a_batch_stops_once_its_key_may_be_anothers(url, line):
    def script(request):
        if model.calls == 0:
            line.cut()
        return "labelled"

    model = ScriptedModel(script)
    async with (
        supervising(model, journal=line.url + LEASE, max_runs=1) as supervisor,
        Journal(url + LEASE) as other,
        other.new_owner(),
        anyio.create_task_group() as group,
    ):
        rows = group.start_soon(lambda: supervisor.map([*"abc"], Budget(usd=5), key="night"))
        await until(lambda: line.is_cut)
        await until(lambda: not sql(url, "SELECT 1 FROM claims"))
        line.mend()
    assert ([row.stop_reason for row in rows.return_value], model.calls) == (["error"] * 3, 1)


async def test_one_that_freezes_in_mid_write_holds_the_others_up_only_briefly(url):
    async with Journal(url + LEASE) as frozen, Journal(url + LEASE) as other:
        tries = []

        def freezing(connection):
            tries.append(connection.execute("SELECT 1").fetchone())
            wait_until(lambda: len(tries) > 1 or sql(url, "SELECT 1 FROM tenants WHERE name = 'b'"))
            connection.execute("INSERT INTO tenants (name) VALUES ('a')")

        async with anyio.create_task_group() as group:
            group.start_soon(frozen._database.write, freezing)
            await until(lambda: tries)
            await other.tenants.set("b")
        assert [tenant.name for tenant in await other.tenants.list()] == ["a", "b", "default"]


def test_a_stopped_process_that_wakes_spends_nothing_and_starts_no_tool(url, outlay, monkeypatch):
    def script(request):
        if request.turn == 0 and not model.calls:
            process.send_signal(signal.SIGSTOP)
            return call("write_file", path="late.txt", content="late")
        return "Done."

    monkeypatch.setenv("OUTLAY_JOURNAL", url + LEASE)
    model = outlay.serve(ScriptedModel(script))
    process = outlay.start("run", "Do it.", "--no-plan", "--no-verify", "--json")
    wait_until(
        lambda: model.requests and outlay("runs", "--json").json[0]["status"] == "interrupted"
    )
    assert outlay("resume").out == "Done.\n"
    before = outlay("show", "--json").json
    process.send_signal(signal.SIGCONT)
    assert "set free for another" in outlay.finish(process).json["error"]
    assert (outlay("show", "--json").json, model.calls) == (before, 2)
    assert not [*outlay.workspace.iterdir()]


def test_a_cancel_just_after_a_crash_ends_the_run_and_not_its_resume(url, outlay, monkeypatch):
    monkeypatch.setenv("OUTLAY_JOURNAL", url + LEASE)
    model = outlay.serve(
        ScriptedModel(lambda _: "Done." if model.requests[1:] else Reply(fault="stall"))
    )
    process = outlay.start("run", "Do it.", "--no-plan", "--no-verify")
    wait_until(lambda: model.requests)
    process.kill()
    assert outlay("cancel").code == 0
    assert outlay("runs", "--json").json[0]["status"] == "cancelled"
    assert outlay("resume").out == "Done.\n"


async def test_a_request_that_was_on_its_way_out_is_withheld(monkeypatch):
    with (model := ScriptedModel()).serve(api_key="key") as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
        gateway = Gateway(None, Redactor(), on_asyncio=True)
        await gateway.send(b"{}", reply := Received(may_leave=lambda: False), 5)
        await gateway.aclose()
    assert (reply.billable, reply.failure.retryable) == (False, True)
    assert (model.requests, model.refused) == ([], [])


async def test_a_process_starts_no_call_on_an_order_that_has_lapsed(tmp_path):
    edit, edits = recorded("edit")

    supervisor, process = memory_pair()
    await supervisor.send(Prepare([Call("a", "edit", '{"text": "late"}')]))
    await supervisor.send(Proceed(["a"], warrant=Warrant(uptime() - 1)))
    with pytest.raises(Disconnected, match="lapsed"):
        await work(process, Toolbox({"edit": edit}, ToolContext(tmp_path)))
    assert not edits


def test_a_frozen_owners_command_is_stopped_by_its_heir_and_is_in_the_diff(
    url, outlay, monkeypatch, project
):
    monkeypatch.setenv("OUTLAY_JOURNAL", url + LEASE)
    command = call("shell", command="while :; do echo more >> n.txt; sleep 0.05; done")
    outlay.serve(ScriptedModel([command, "Done."]))
    process = outlay.start("run", "Do it.", "--no-plan", "--no-verify")
    wait_until(lambda: outlay.lines("n.txt"))
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: outlay("runs", "--json").json[0]["status"] == "interrupted")
    assert outlay("resume", "--json").json["changed_files"] == ["n.txt"]
    assert outlay("diff").out.count("+more") == len(outlay.lines("n.txt"))
    assert (outlay("undo").code, [*outlay.workspace.iterdir()]) == (0, [])


def test_an_edit_goes_on_past_a_frozen_one_which_then_cannot_land(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_LONGEST_WAIT", 0.05)

    def freeze(descriptor):
        monkeypatch.setattr(os, "fsync", lambda _: None)
        storage.write_bytes(tmp_path / "a.txt", b"the heir's")

    monkeypatch.setattr(os, "fsync", freeze)
    with pytest.raises(FileNotFoundError):
        storage.write_bytes(tmp_path / "a.txt", b"late")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the heir's"]


async def test_a_dropped_run_keeps_its_place_and_is_tried_again(url, tmp_path):
    model = ScriptedModel(lambda _: "Done." if model.requests[1:] else Reply(fault="stall"))
    (folder := tmp_path / "work").mkdir()
    async with supervising(model, journal=url, name="shop", drain=0) as first:
        await first.tenants.set("default", runs_at_once=1)
        await first.start("Do it.", dir=folder)
        await until(lambda: model.requests)
    folder.rmdir()
    async with supervising(model, journal=url, name="shop") as heir:
        with pytest.raises(Busy, match="at once"):
            await heir.start("Do another.")
        folder.mkdir()
        await until(lambda: sql(url, "SELECT status FROM runs") == [("completed",)], 20)


async def test_a_full_replica_leaves_a_run_to_one_that_has_a_place(url):
    send, _ = recorded("send", "irreversible")
    model = ScriptedModel({"Ask": [call("send", text="hi"), "Sent."], "Do": [Reply(fault="stall")]})
    options = {"journal": url, "name": "shop", "max_runs": 1, "drain": 0}
    async with supervising(model, [send], **options) as full:
        waiting = await full.run("Ask.")
        await full.start("Do it.")
        await full.decide(f"{waiting.run_id}-1", Decision(True))
        async with supervising(model, [send], **options):
            await until(lambda: ("completed",) in sql(url, "SELECT status FROM runs"), 20)


async def test_a_frozen_owners_turn_in_a_workspace_ends_when_its_run_is_taken_over(tmp_path):
    frozen, waited = Archive(tmp_path, "frozen"), []
    async with turns.turn(frozen, lambda: None, alone=True):

        def take_over():
            waited.append(turns.forfeit(frozen))

        with anyio.fail_after(10):
            async with turns.turn(Archive(tmp_path, "next"), take_over, alone=True):
                assert waited
