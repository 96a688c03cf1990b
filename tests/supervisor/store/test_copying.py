"""Moving a journal from SQLite into Postgres."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from outlay import Conflict, Decision, Journal
from outlay.store.schema import MIGRATIONS
from outlay.testing import Reply, ScriptedModel, call
from support.postgres import sql
from support.rig import recorded, supervising

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"


async def everything_in(journal):
    records = await journal.runs()
    runs = [
        (each, await journal.result(each.run_id), [e async for e in journal.events(each.run_id)])
        for each in records
    ]
    bill = await journal.usage(by=["tenant", "model", "day"])
    others = journal.tenants.list(), journal.tokens.list(), journal.mail.approvals()
    return runs, bill, [await each for each in others]


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
async def test_every_format_is_copied_whole_and_once(version, url, tmp_path):
    path = shutil.copy(sorted(FIXTURES.glob("*.db"))[version - 1], tmp_path)
    async with Journal(path) as old, Journal(url) as new, Journal(url) as rival:
        await anyio.amap(old.copy_to, [new, rival])
        again, whole = await old.copy_to(new), await everything_in(old)
        assert (again.runs, again.there_already, again.notes) == (0, len(whole[0]), [])
        assert await everything_in(new) == whole
    with closing(sqlite3.connect(path)) as file:
        for (table,) in file.execute("SELECT name FROM sqlite_schema WHERE type = 'table'"):
            count = f"SELECT count(*) FROM {table}"
            assert table == "sqlite_sequence" or sql(url, count) == file.execute(count).fetchall()


async def test_several_journals_add_up_and_a_later_copy_adds_only_what_is_new(url, tmp_path):
    send, _ = recorded("send", "irreversible")
    model = ScriptedModel({"Ask": [call("send", text="hi"), "Sent."], "Do": "Done."})
    async with (
        supervising(model, [send], journal=tmp_path / "a.db") as a,
        supervising(model, [send], journal=tmp_path / "b.db") as b,
        supervising(model, [send], journal=url) as new,
    ):

        async def finish(supervisor, run_id):
            await supervisor.decide(f"{run_id}-1", Decision(True))
            assert (await supervisor.resume(run_id)).answer == "Sent."

        for each, cap in ((a, 5), (b, 7)):
            await each.tenants.set("default", usd=cap, per="day")
            await (await each.start("Do it.", idempotency_key="k")).result()
        here, there, pruned = [(await a.run("Ask.")).run_id for _ in range(3)]
        assert (await a.journal.copy_to(new.journal)).notes == []
        caps, keys = (await b.journal.copy_to(new.journal)).notes
        assert ("keeps the cap" in caps, "idempotency key" in keys) == (True, True)
        await finish(a, here)
        await finish(new, there)
        await a.steer(there, "Too late.")
        sql(url, "DELETE FROM runs WHERE id = %s", pruned)
        await a.run("Do one more.")
        copied = await a.journal.copy_to(new.journal)
        assert (copied.runs, copied.there_already, len(copied.notes)) == (2, 2, 1)
        assert [record.status for record in await new.journal.runs()] == ["completed"] * 5
        await b.journal.prune(0)
        await b.journal.copy_to(new.journal)
        tenant = await new.tenants.get("default")
        assert (tenant.usd, tenant.per, tenant.spent_usd) == (5, "day", pytest.approx(model.usd))
        assert {row.kind for row in await new.journal.usage()} == {"model"}


async def test_a_journal_that_is_in_use_is_refused(url, tmp_path):
    model = ScriptedModel([Reply(fault="stall")])
    async with supervising(model, journal=tmp_path / "a.db", drain=0) as old, Journal(url) as new:
        await old.start("Do it.")
        with pytest.raises(Conflict, match="stop its process"):
            await old.journal.copy_to(new)
        assert await new.runs() == []


def test_a_copied_run_can_be_diffed_and_undone(url, outlay, tmp_path, monkeypatch):
    (outlay.workspace / "a.txt").write_text("old\n")
    edit = call("edit_file", path="a.txt", old="old", new="new")
    outlay.serve(ScriptedModel([call("read_file", path="a.txt"), edit, "Done."]))
    monkeypatch.setenv("OUTLAY_HOME", str(tmp_path / "old home"))
    assert "no journal at" in outlay("copy-journal", "--journal", url).err
    assert outlay("run", "Do it.", "--no-plan", "--no-verify").code == 0
    assert "--journal URL" in outlay("copy-journal").err
    monkeypatch.setenv("OUTLAY_HOME", str(tmp_path / "new home"))
    monkeypatch.setenv("OUTLAY_JOURNAL", url)
    for said in ("Copied 1 run to", "Copied 0 runs to"):
        assert outlay("copy-journal", tmp_path / "old home/journal.db").out.startswith(said)
    shutil.rmtree(tmp_path / "old home")
    assert "+new" in outlay("diff").out
    assert (outlay("undo").code, outlay.lines("a.txt")) == (0, ["old"])
