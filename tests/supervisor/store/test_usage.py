import shutil
import sqlite3
import time
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest

from outlay import Journal, ToolContext, UsageError, tool
from outlay.testing import Reply, ScriptedModel, call
from support.rig import job, supervising, until

SONNET, HAIKU = "claude-sonnet-5-6", "claude-haiku-5-5"
# What the journal of format 1 has in `spend`, and in the hold of its crashed run.
ACME, DEFAULT, HELD = 0.0618622, 0.013534, 0.182171
ACMES_RUN = "run IN (SELECT id FROM runs WHERE tenant = 'acme')"
ABANDON = """
    UPDATE spend SET nano_usd = nano_usd + (SELECT nano_usd FROM holds) WHERE tenant = 'default';
    UPDATE runs SET spent_nano_usd = (SELECT nano_usd FROM holds), owner = NULL,
        status = 'interrupted' WHERE owner IS NOT NULL;
    DELETE FROM holds;
"""


async def by_model(journal, tenant="default"):
    rows = await journal.usage(by="model", tenant=tenant)
    return {row.model or row.kind: (row.confirmed_usd, row.unconfirmed_usd) for row in rows}


def execute(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.fixture
def format_1(tmp_path):
    return Path(shutil.copy(Path(__file__).parents[2] / "fixtures/journal-1.db", tmp_path))


async def test_each_tenant_model_and_day_has_its_bill_even_once_pruned(journal, monkeypatch):
    march_31, billed = 1_806_451_200, {}
    await journal.tenants.set("acme", usd=50)
    for tenant, name, days in [("acme", SONNET, 0), ("acme", HAIKU, 1), ("default", HAIKU, 1)]:
        monkeypatch.setattr(time, "time", lambda days=days: march_31 + days * 86_400)
        model = ScriptedModel(job(2 + len(billed)))
        async with supervising(model, journal=journal, model=name) as supervisor:
            await supervisor.run("Do it.", tenant=tenant)
        billed[tenant, name, ["2027-03-31", "2027-04-01"][days]] = model.usd
    march, april, others = billed.values()
    assert await journal.prune(0) == 3

    assert {(r.tenant, r.model, r.day): r.usd for r in await journal.usage()} == billed
    assert [(r.month, r.usd) for r in await journal.usage(by="month")] == [
        ("2027-03", march),
        ("2027-04", pytest.approx(april + others)),
    ]
    [row] = await journal.usage(by=["tenant"], since=date(2027, 4, 1), tenant="acme")
    assert row.usd == row.confirmed_usd == april == (await journal.tenants.get("acme")).spent_usd


@pytest.mark.virtual_time
async def test_fees_and_worst_cases_are_apart():
    @tool(effect="read", max_usd=0.05)
    async def search(context: ToolContext) -> str:
        """Search."""
        context.charge(usd=0.02)
        return "found"

    @tool(effect="read", max_usd=0.03)
    async def fetch() -> str:
        """Fetch, and never say what it cost."""
        return "fetched"

    def script(request):
        if len(model.requests) == 1:
            return Reply(fault="stall")
        return [call("search"), call("fetch"), "Done."][request.turn]

    model = ScriptedModel(script)
    async with supervising(model, [search, fetch]) as supervisor:
        spent = (await supervisor.run("Do it.")).spent
        bill = await by_model(supervisor.journal)
    assert bill.pop("tools") == (0.02, 0.03)
    confirmed, unconfirmed = bill.pop(SONNET)
    assert (bill, 0 < confirmed <= model.usd < confirmed + unconfirmed) == ({}, True)
    assert (confirmed + unconfirmed + 0.05, unconfirmed + 0.03) == pytest.approx(
        (spent.usd, spent.unconfirmed_usd)
    )


async def test_a_hold_that_a_crash_abandons_is_its_models_and_counts_once(tmp_path):
    live, crashed = tmp_path / "live.db", tmp_path / "crashed.db"
    stalling = ScriptedModel([Reply(fault="stall")])
    async with supervising(stalling, journal=live, model=HAIKU, drain=0) as supervisor:
        run = await supervisor.start("Do it.")
        await until(lambda: stalling.requests)
        held = (await supervisor.tenants.get("default")).held_usd
        assert await supervisor.journal.usage() == []
        execute(live, f"VACUUM INTO '{crashed}'")  # What a crash would leave.
    async with supervising(model := ScriptedModel(), journal=crashed) as supervisor:
        assert await by_model(supervisor.journal) == {HAIKU: (0, held)}
        await supervisor.resume(run.id)
        assert await by_model(supervisor.journal) == {HAIKU: (model.usd, held)}
        assert (await supervisor.tenants.get("default")).spent_usd == pytest.approx(
            model.usd + held
        )


@pytest.mark.parametrize("before_upgrade", ["", ABANDON], ids=["held", "abandoned"])
async def test_format_1_is_billed_by_its_events(format_1, before_upgrade):
    execute(format_1, before_upgrade)
    async with Journal(format_1) as journal:
        assert await by_model(journal) == {SONNET: (DEFAULT, HELD)}
        await journal.prune(0)
    async with Journal(format_1) as journal:
        assert await by_model(journal, "acme") == {SONNET: (ACME, 0)}


async def test_what_format_1_pruned_or_goes_on_spending_has_no_model(format_1):
    execute(format_1, "PRAGMA foreign_keys = ON; DELETE FROM runs WHERE tenant = 'acme'")
    async with Journal(format_1) as journal:
        assert await by_model(journal, "acme") == {"unknown": (ACME, 0)}
        still_running = """
            INSERT INTO holds VALUES ('run', 'main', 'acme', '2027-01-01', 9, 1);
            INSERT INTO spend VALUES ('default', '2027-01-01', 5000000);
        """
        execute(format_1, still_running)
        assert await by_model(journal) == {SONNET: (DEFAULT, HELD), "unknown": (0.005, 0)}


@pytest.mark.parametrize(
    ("kind", "damaged"),
    [
        ("model_called", "x'00ff'"),
        ("model_called", "replace(body, '\"at\":', '\"at\":99999')"),
        ("model_replied", "substr(body, 1, 30)"),
        ("model_replied", "replace(body, '\"nano_usd\":', '\"nano_usd\":9999999')"),
    ],
)
async def test_a_damaged_event_of_format_1_loses_only_its_calls_model(format_1, kind, damaged):
    first = (
        f"SELECT min(rowid) FROM events WHERE {ACMES_RUN} AND CAST(body AS TEXT) LIKE '%{kind}%'"
    )
    execute(format_1, f"UPDATE events SET body = {damaged} WHERE rowid = ({first})")
    async with Journal(format_1) as journal:
        known, unknown = await journal.usage(by="model", tenant="acme")
    assert (known.model, unknown.model, known.unconfirmed_usd) == (SONNET, None, 0)
    assert 0 < unknown.usd < known.usd == pytest.approx(ACME - unknown.usd)


async def test_a_damaged_page_of_events_does_not_stop_the_migration(format_1):
    stored = format_1.read_bytes()
    page = stored.index(b'"type":"model_replied"') // 4096 * 4096
    format_1.write_bytes(stored[:page] + bytes(4096) + stored[page + 4096 :])
    async with Journal(format_1) as journal:
        assert await by_model(journal, "acme") == {"unknown": (ACME, 0)}
        assert await by_model(journal) == {SONNET: (DEFAULT, HELD)}


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"by": ["model", "week"]}, "by must be .* not 'week'"),
        ({"since": "2027-02-30"}, "since must be a date .* not '2027-02-30'"),
        ({"tenant": "nobody"}, "no tenant 'nobody'"),
    ],
)
async def test_a_bad_request_names_its_cause(journal, asked, cause):
    with pytest.raises(UsageError, match=cause):
        await journal.usage(**asked)
