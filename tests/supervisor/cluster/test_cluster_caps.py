"""A tenant's cap, shared through the key-value store."""

import calendar
import functools
import os
import time
import uuid
from contextlib import asynccontextmanager

import anyio
import nats.errors
import pytest
from nats.js.kv import KeyValue

from outlay import Budget, Busy, Journal, Nats, Supervisor, UsageError, events
from outlay.cluster.account import Account
from outlay.cluster.joining import join
from outlay.money.caps import Grant
from outlay.testing import Reply, ScriptedModel, call
from support import cluster_tools
from support.cluster_rig import (
    begun,
    events_of,
    host_processes,
    hosting,
    supervising,
    until,
)
from support.forking import Forked

CENT = 10**7


def endless(request):
    return call("echo", text=f"{request.turn} " + "word " * 1_000)


@asynccontextmanager
async def store(server, **options):
    async with (
        Journal(":memory:") as journal,
        join(Nats(server.url, **options), (), 1, journal) as (_, tenants),
    ):
        yield tenants


async def reserve(tenants, name, amount):
    """A way to settle the hold, and the grant."""
    hold = uuid.uuid4().hex
    grant = await tenants.reserve(name, hold, amount, amount, lambda: None)
    if grant.nano_usd is None:
        tenants.settle(name, hold, 0)
    return functools.partial(tenants.settle, name, hold), grant


async def test_racing_supervisors_are_granted_the_cap_and_no_more(server):
    granted = []

    async def grab(tenants):
        while True:
            settle, grant = await reserve(tenants, "a.b.", CENT)
            if grant.nano_usd is None:
                return
            granted.append(grant.nano_usd)
            settle(CENT)

    async with store(server) as first, store(server) as second, store(server) as third:
        await first.set("a.b.", usd=2)
        async with anyio.create_task_group() as group:
            for tenants in [first, second, third] * 10:
                group.start_soon(grab, tenants)
    async with store(server) as tenants:
        listed = [(each.name, each.spent_usd, each.held_usd) for each in await tenants.list()]
    assert sum(granted) == 200 * CENT
    assert listed == [("a.b.", 2, 0), ("default", 0, 0)]


async def test_a_lost_acknowledgement_holds_and_charges_once(server, monkeypatch):
    update, writes = KeyValue.update, []

    async def losing_every_other_answer(*arguments):
        writes.append(await update(*arguments))
        if len(writes) % 2:
            raise nats.errors.TimeoutError

    async with store(server) as tenants, store(server) as onlooker:
        await tenants.set("acme", usd=0.05)
        monkeypatch.setattr(KeyValue, "update", losing_every_other_answer)
        settle, grant = await reserve(tenants, "acme", 5 * CENT)
        assert (grant.nano_usd, len(writes)) == (5 * CENT, 2)
        assert (await onlooker.get("acme")).held_usd == 0.05
        settle(2 * CENT)
        await until(lambda: len(writes) == 4)
        tenant = await onlooker.get("acme")
    assert (tenant.spent_usd, tenant.held_usd) == (0.02, 0)


async def test_a_slow_call_keeps_its_hold(server):
    async with store(server, lease=1.5) as tenants, store(server) as other:
        await tenants.set("acme", usd=0.05)
        await reserve(tenants, "acme", 5 * CENT)
        await anyio.sleep(3.5)
        assert (await reserve(other, "acme", CENT))[1] == Grant(None, True, unspent=5 * CENT)


def test_a_hold_that_is_not_renewed_is_spent_until_it_is_settled(monkeypatch):
    account, now = Account(cap=10), time.time()
    account.reserve("a", 4, 4, until=now + 30)
    account.reserve("b", 6, 6, until=now + 30)
    assert account.reserve("c", 1, 1, now) == Grant(None, may_free_up=True, unspent=10)
    monkeypatch.setattr(time, "time", lambda: now + 31)
    assert account.totals() == (10, 0)
    assert account.reserve("c", 1, 1, now) == Grant(None, may_free_up=False, unspent=0)
    account.settle("a", 1)
    monkeypatch.setattr(time, "time", lambda: now + 2 * 86_400)
    account.tidy()
    assert (sum(account.spend.values()), account.holds) == (7, {})


@pytest.mark.parametrize(("per", "spent"), [("day", [0, 0]), ("month", [7, 0])])
def test_spend_counts_in_the_utc_day_or_month_of_its_hold(monkeypatch, per, spent):
    def at(*moment):
        monkeypatch.setattr(time, "time", lambda: calendar.timegm((2027, *moment, 0, 0)))

    account = Account(cap=10, per=per)
    at(1, 30, 23)
    account.reserve("a", 9, 9, until=time.time() + 7_200)
    at(1, 31, 0)
    account.settle("a", 7)
    assert account.totals()[0] == spent[0]
    at(2, 1, 0)
    assert account.totals()[0] == spent[1]


async def test_a_dead_supervisors_call_is_charged_once_at_its_worst(server, tmp_path):
    model = ScriptedModel(lambda request: Reply("Done.", delay=0 if model.requests[1:] else 600))
    flags = ["--tools", cluster_tools.__file__, "--no-verify"]
    run = ["run", "Go.", "--no-plan", "--tenant", "acme", "--nats", server.url, "--nats-lease", "2"]
    async with store(server) as tenants:
        await tenants.set("acme", usd=5)
        with model.serve() as url, host_processes(1, server, tmp_path):
            environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "scripted"}
            first = Forked("-m", "outlay", *run, *flags, cwd=tmp_path, env=environment)
            try:
                await until(lambda: model.requests)
                worst = (await tenants.get("acme")).held_usd
                first.kill()
                first.wait()
                async with Journal() as journal:
                    (record,) = await journal.runs()
                # It finds the server again by itself.
                with Forked("-m", "outlay", "resume", record.run_id, env=environment) as second:
                    await until(lambda: second.poll() == 0)
                with anyio.fail_after(60):
                    while (tenant := await tenants.get("acme")).held_usd:
                        await anyio.sleep(0.1)
            finally:
                first.kill()
    async with Journal() as journal:
        spent = (await journal.result(record.run_id)).spent
    assert spent.unconfirmed_usd == pytest.approx(worst)
    assert tenant.spent_usd == pytest.approx(spent.usd)
    assert model.usd <= tenant.spent_usd


async def test_a_cost_reaches_the_store_when_it_is_back(server):
    async with store(server) as tenants:
        await tenants.set("acme", usd=1)
        settle, _ = await reserve(tenants, "acme", 5 * CENT)
        server.stop()
        settle(2 * CENT)
        with pytest.raises(Busy, match="out of reach"):
            await tenants.admit("acme")
        server.start()
        await reserve(tenants, "acme", CENT)
        tenant = await tenants.get("acme")
    assert (tenant.spent_usd, tenant.held_usd) == (0.02, 0.01)


async def test_a_run_ends_with_an_error_when_the_store_stays_away(server, tmp_path):
    def script(request):
        server.stop()
        return Reply("", stop_reason="end_turn")  # It is asked again at once, on the same worker.

    model, settings = ScriptedModel(script), Nats(server.url, lease=2, patience=1)
    async with hosting(settings, tmp_path), supervising(model, settings, tmp_path) as supervisor:
        result = await supervisor.run("Go.")
        waits = await events_of(supervisor, result.run_id, events.Waiting)
        server.start()
    assert waits[-1].on == "tenant"
    assert (result.stop_reason, model.calls) == ("error", 1)
    assert "out of reach for 1 s" in result.error


async def test_a_tenant_is_never_uncapped_by_accident(server, tmp_path):
    model, journal = ScriptedModel(endless), tmp_path / "journal.db"
    async with (
        hosting(server.url, tmp_path),
        supervising(model, server.url, tmp_path, journal=journal) as supervisor,
    ):
        await supervisor.tenants.set("local", usd=1)
        for name in ("local", "typo"):
            with pytest.raises(UsageError, match=f"has no tenant '{name}'.*--nats URL"):
                await supervisor.start("Go.", tenant=name)

        await supervisor.shared_tenants.set("default", usd=5)
        await supervisor.tenants.set("default", usd=0.1)
        result = await supervisor.run("Go.")
        assert result.stop_reason == "tenant"
        assert 0 < model.usd <= 0.1
        assert (await supervisor.shared_tenants.get("default")).held_usd == 0

        await supervisor.shared_tenants.set("acme", usd=5)

    async with Supervisor(client=model.client(), isolation="task", journal=journal) as alone:
        with pytest.raises(UsageError, match=f"is kept at {server.url}: give --nats"):
            await alone.start("Go.", tenant="acme")
        with pytest.raises(UsageError, match=f"uses NATS at {server.url}"):
            await alone.resume(result.run_id)

    server.stop()
    server.store = server.folder / "empty"
    server.start()
    async with supervising(model, server.url, tmp_path, journal=journal) as supervisor:
        for name in ("default", "acme"):
            with pytest.raises(UsageError, match="has lost the cap"):
                await supervisor.start("Go.", Budget(usd=1), tenant=name)
        assert (await supervisor.shared_tenants.set("acme", usd=2)).usd == 2
        assert [tenant.name for tenant in await supervisor.shared_tenants.list()] == ["acme"]


async def test_a_cap_first_seen_in_mid_run_is_remembered(server, tmp_path):
    def script(request):
        return "Done." if request.turn else call("append", line="a", gate="go")

    model, journal = ScriptedModel(script), tmp_path / "journal.db"
    async with (
        hosting(server.url, tmp_path),
        Journal(":memory:") as elsewhere,
        join(Nats(server.url), (), 1, elsewhere) as (_, shared),
        supervising(model, server.url, tmp_path, journal=journal) as supervisor,
    ):
        await shared.set("late")
        run = await supervisor.start("Go.", tenant="late")
        await until(lambda: begun(tmp_path))
        await shared.set("late", usd=0)
        (tmp_path / "go").touch()
        assert (await run.result()).stop_reason == "tenant"
    async with supervising(model, None, tmp_path, journal=journal, isolation="task") as alone:
        with pytest.raises(UsageError, match="--nats"):
            await alone.run("Again.", tenant="late")
