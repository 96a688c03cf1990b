"""Moving a journal from SQLite into Postgres."""

import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from outlay import Conflict, Decision, Journal, UsageError
from outlay.spec.commands import Steer
from outlay.store.schema import MIGRATIONS
from outlay.testing import ScriptedModel, call
from support.postgres import sql
from support.rig import recorded, supervising
from support.sweeps import sweep

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
SEND, _ = recorded("send", "irreversible")
LONG_KEY = random.Random(0).randbytes(9_000).hex()


async def everything_in(journal):
    records = await journal.runs()
    runs = [
        (each, await journal.result(each.run_id), [e async for e in journal.events(each.run_id)])
        for each in records
    ]
    bill = await journal.usage(by=["tenant", "model", "day"])
    others = journal.tenants.list(), journal.tokens.list(), journal.mail.approvals()
    return runs, bill, [await each for each in others]


async def work_in(journal, model, count=1, **options):
    """Runs whose costs differ, as real ones do."""
    async with supervising(model, [SEND], journal=journal) as supervisor:
        task = options.pop("task", "Do it.")
        for _ in range(count):
            run = await supervisor.start(f"{task} {'word ' * model.calls}", **options)
            await run.result()
    return run.id


def prune(path, *runs):
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("PRAGMA foreign_keys = ON")
        file.executemany("DELETE FROM runs WHERE id = ?", [(run,) for run in runs])


def scripted():
    return ScriptedModel({"Ask": [call("send", text="hi"), "Sent."], "Do": "Done."})


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
async def test_every_format_is_copied_whole_and_once(version, url, tmp_path):
    fixture = sorted(FIXTURES.glob("*.db"))[version - 1]
    path = Path(shutil.copy(fixture, tmp_path))
    async with Journal(url) as new, Journal(url) as rival:
        await anyio.amap(lambda each: each.copy_from(path), [new, rival])
        again = await new.copy_from(path)
        assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], fixture.read_bytes())
        async with Journal(path) as old:
            whole = await everything_in(old)
        assert (again.runs, again.there_already, again.notes) == (0, len(whole[0]), [])
        assert await everything_in(new) == whole
    with closing(sqlite3.connect(path)) as file:
        for (table,) in file.execute("SELECT name FROM sqlite_schema WHERE type = 'table'"):
            count = f"SELECT count(*) FROM {table}"
            assert table == "sqlite_sequence" or sql(url, count) == file.execute(count).fetchall()


async def test_several_journals_add_up_and_a_later_copy_adds_only_what_is_new(url, tmp_path):
    model, a, b = scripted(), tmp_path / "a.db", tmp_path / "b.db"

    async def finish(journal, run_id):
        async with supervising(model, [SEND], journal=journal) as supervisor:
            await supervisor.decide(f"{run_id}-1", Decision(True))
            assert (await supervisor.resume(run_id)).answer == "Sent."

    for path, cap in ((a, 5), (b, 7)):
        async with Journal(path) as journal:
            await journal.tenants.set("default", usd=cap, per="day")
        await work_in(path, model, idempotency_key=LONG_KEY)
    here, there, pruned = [await work_in(a, model, task="Ask.") for _ in range(3)]
    async with Journal(url) as new:
        assert (await new.copy_from(a)).notes == []
        caps, keys = (await new.copy_from(b)).notes
        assert ("keeps the cap" in caps, "idempotency key" in keys) == (True, True)
        await finish(a, here)
        await finish(url, there)
        async with Journal(a) as old:
            await old.mail.send(there, Steer("Too late."))
        sql(url, "DELETE FROM runs WHERE id = %s", pruned)
        await work_in(a, model)
        copied = await new.copy_from(a)
        assert (copied.runs, copied.there_already, len(copied.notes)) == (2, 2, 1)
        assert [record.status for record in await new.runs()] == ["completed"] * 5
        tenant = await new.tenants.get("default")
        assert (tenant.usd, tenant.per, tenant.spent_usd) == (5, "day", pytest.approx(model.usd))
        assert {row.kind for row in await new.usage()} == {"model"}


@pytest.mark.parametrize("seed", sweep(range(4), 2))
async def test_spend_counts_once_however_files_grow_and_are_pruned(seed, url, tmp_path):
    dice, model = random.Random(seed), scripted()
    runs = {tmp_path / "a.db": [], tmp_path / "b.db": []}
    async with Journal(url) as new:
        for path in [*runs, *dice.choices(list(runs), k=4)]:
            if runs[path]:
                prune(path, *dice.sample(runs[path], dice.randint(0, len(runs[path]))))
            runs[path] += [await work_in(path, model) for _ in range(dice.randint(1, 2))]
            await new.copy_from(path)
            assert (await new.tenants.get("default")).spent_usd == pytest.approx(model.usd)


async def test_files_that_began_as_one_add_up(url, tmp_path):
    model, a, b, backup = scripted(), *(tmp_path / f"{name}.db" for name in "abc")
    prune(a, await work_in(a, model, 2))
    for copy in (b, backup):
        shutil.copy(a, copy)
    async with Journal(url) as new:
        for path in (a, b):
            await work_in(path, model, 3)
        for path in (a, b, backup, b, a):
            assert (await new.copy_from(path)).notes == []
        assert (await new.tenants.get("default")).spent_usd == pytest.approx(model.usd)
        assert len(await new.runs()) == 7


async def test_a_run_that_went_on_in_two_files_costs_what_both_spent(url, tmp_path):
    model, a, b = scripted(), tmp_path / "a.db", tmp_path / "b.db"
    run_id = await work_in(a, model, task="Ask.")
    shutil.copy(a, b)
    for path in (a, b):
        async with supervising(model, [SEND], journal=path) as supervisor:
            await supervisor.decide(f"{run_id}-1", Decision(True))
            await supervisor.resume(run_id)
    await work_in(a, model)
    prune(b, *[await work_in(b, model) for _ in range(2)])
    async with Journal(url) as new:
        assert (await new.copy_from(a)).notes == []
        assert "another way" in (await new.copy_from(b)).notes[-1]
        for path in (a, b):
            assert (await new.tenants.get("default")).spent_usd == pytest.approx(model.usd)
            await new.copy_from(path)


async def test_a_damaged_run_is_named_and_the_others_are_copied(url, tmp_path):
    model, path = scripted(), tmp_path / "a.db"
    damaged = await work_in(path, model, task="Do " + "x" * 100_000)
    await work_in(path, model, 2)
    content = bytearray(path.read_bytes())
    page = content.rindex(b"x" * 4_092) // 4_096 - 1  # Its link to the next now leads nowhere.
    content[page * 4_096 : page * 4_096 + 4] = b"\xff" * 4
    path.write_bytes(content)
    async with Journal(url) as new:
        copied = await new.copy_from(path)
        assert (copied.runs, copied.damaged) == (2, [damaged])
        assert (await new.tenants.get("default")).spent_usd == pytest.approx(model.usd)


async def test_a_file_that_is_in_use_or_is_no_journal_is_refused(url, tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE mine (x)")
    async with supervising(scripted(), journal=tmp_path / "a.db"), Journal(url) as new:
        with pytest.raises(Conflict, match="stop its processes"):
            await new.copy_from(tmp_path / "a.db")
        with pytest.raises(UsageError, match="not one of"):
            await new.copy_from(tmp_path / "other.db")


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
