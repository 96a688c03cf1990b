import time

import anyio
import pytest

from outlay import Budget, Busy, UsageError
from outlay.testing import Reply, ScriptedModel
from support.rig import ended, job, of_type, runaway, supervising

pytestmark = pytest.mark.virtual_time


async def test_the_cap_holds_across_concurrent_runs():
    model = ScriptedModel({"Do": runaway(size=6_000, thinking=500)}, latency=1)
    async with supervising(model) as supervisor:
        await supervisor.tenants.set("acme", usd=1, per="day")
        runs = [await supervisor.start(f"Do {n}.", Budget(usd=5), tenant="acme") for n in range(8)]
        results = [await run.result() for run in runs]
        acme = await supervisor.tenants.get("acme")
        alerts = [
            alert for run in runs for alert in of_type([e async for e in run.events()], "alert")
        ]
        assert (await supervisor.run("Other.", Budget(usd=5))).status == "completed"
    assert {ended(result) for result in results} == {("partial", "tenant")}
    assert 0.9 < acme.spent_usd == pytest.approx(sum(r.spent.usd for r in results))
    assert (acme.spent_usd <= 1, acme.held_usd) == (True, 0)
    assert sorted((a.scope, a.level) for a in alerts) == [("tenant", "exhausted")] * 8 + [
        ("tenant", "warning")
    ]


async def test_a_run_waits_for_holds_that_will_mostly_come_back():
    model = ScriptedModel({"Do": job(2)}, latency=5)
    async with supervising(model) as supervisor:
        await supervisor.tenants.set("default", usd=0.15)
        runs = [await supervisor.start(f"Do {n}.") for n in range(12)]
        assert {(await run.result()).status for run in runs} == {"completed"}


async def test_calls_that_fail_before_their_first_byte_leave_nothing_held():
    model = ScriptedModel([Reply(status=529)])
    async with supervising(model) as supervisor:
        await supervisor.tenants.set("acme", usd=0.05)
        for _ in range(3):
            await supervisor.run("Do it.", Budget(deadline=600), tenant="acme")
        acme = await supervisor.tenants.get("acme")
    assert (len(model.requests) >= 20, acme.spent_usd, acme.held_usd) == (True, 0, 0)


@pytest.mark.parametrize(("per", "fresh"), [("day", True), ("month", False)])
async def test_a_cap_starts_afresh_each_period(per, fresh, monkeypatch):
    march_10, day = 1_804_636_800, 86_400
    monkeypatch.setattr(time, "time", lambda: march_10 + day - 1)
    async with supervising(ScriptedModel({"Do": runaway(size=6_000)})) as supervisor:
        await supervisor.tenants.set("acme", usd=0.1, per=per)
        await supervisor.run("Do it.", tenant="acme")
        monkeypatch.setattr(time, "time", lambda: march_10 + day + 1)
        assert ((await supervisor.tenants.get("acme")).spent_usd == 0) == fresh
        monkeypatch.setattr(time, "time", lambda: march_10 + 22 * day)
        assert (await supervisor.tenants.get("acme")).spent_usd == 0


async def test_a_cap_set_during_a_run_applies_to_it():
    model = ScriptedModel({"Do": runaway(size=6_000)}, latency=1)
    async with supervising(model) as supervisor:
        run = await supervisor.start("Do it.", Budget(usd=5))
        await anyio.sleep(2.5)
        await supervisor.tenants.set("default", usd=0.2)
        assert ended(await run.result()) == ("partial", "tenant")
    assert model.usd <= 0.2


async def test_runs_can_be_limited_by_rate_and_at_once():
    async with supervising(ScriptedModel(latency=1)) as supervisor:
        await supervisor.tenants.set("acme", runs_per_minute=2, runs_at_once=1)
        first = await supervisor.start("One.", tenant="acme")
        with pytest.raises(Busy, match="at once"):
            await supervisor.start("Two.", tenant="acme")
        await first.result()
        await supervisor.run("Two.", tenant="acme")
        with pytest.raises(Busy, match="a minute") as refusal:
            await supervisor.start("Three.", tenant="acme")
        assert 0 < refusal.value.retry_after <= 60


async def test_an_unknown_tenant_is_refused():
    model = ScriptedModel()
    async with supervising(model) as supervisor:
        with pytest.raises(UsageError, match="no tenant 'acme'"):
            await supervisor.run("Do it.", tenant="acme")
    assert not model.requests


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("../x", {}),
        (" ", {}),
        ("a", {"usd": -1}),
        ("a", {"per": "week"}),
        ("a", {"runs_at_once": 0}),
    ],
)
async def test_bad_limits_are_refused(name, limits):
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError):
            await supervisor.tenants.set(name, **limits)


async def test_changing_one_limit_keeps_the_others_and_pruning_keeps_the_spend():
    async with supervising(ScriptedModel()) as supervisor:
        await supervisor.tenants.set("acme", usd=3, per="day")
        result = await supervisor.run("Do it.", tenant="acme")
        assert await supervisor.journal.prune(3_600) == 0
        assert await supervisor.journal.prune(0) == 1
        acme = await supervisor.tenants.set("acme", runs_at_once=2)
        assert await supervisor.journal.page(result.run_id, 0) == []
    assert (acme.usd, acme.per, acme.spent_usd) == (3, "day", result.spent.usd)


async def test_a_cap_set_while_runs_are_queued_applies_to_their_first_calls():
    model = ScriptedModel(latency=100)
    async with supervising(model, max_runs=1) as supervisor:
        runs = [await supervisor.start(f"Do {n}.") for n in range(10)]
        await anyio.sleep(10)
        await supervisor.tenants.set("default", usd=0.003)
        reasons = [(await run.result()).stop_reason for run in runs]
    assert (model.calls, reasons.count("tenant")) == (1, 9)
