"""What a journal does, whether it is in SQLite or in Postgres."""

import random
import time
from contextlib import AsyncExitStack

import anyio
import pytest

from outlay import Budget, Busy, Conflict, Decision, Journal, UnknownRun, UsageError, events
from outlay.money.caps import share_of
from outlay.spec.commands import Cancel
from outlay.spec.settings import Settings
from outlay.store.pages import PAGE_BYTES
from outlay.testing import Reply, ScriptedModel, call
from outlay_protocol.budget import NANO, Amount
from support.rig import assert_sound, ended, job, recorded, runaway, supervising, until

ODD = 'it\'s 100% "odd" \\ \0\1\2 ? :name %s $1 ; -- 🦉'


async def create(journal, owner, run_id, task="Do it.", tenant="default", service=None, key=None):
    terms = run_id, task, tenant, Budget(usd=100), Settings(), [], "1", "1"
    started = events.RunStarted(*terms, seq=1, at=time.time())
    return (await journal.create(started, owner, service, key))[1]


def append(log, event):
    event.seq = log.appended + 1
    log.append(event, events.encode(event))
    return event


async def test_a_run_is_stored_whole_and_read_by_another(where):
    model, budget = ScriptedModel({"Do": job(5, size=9_000)}), Budget(usd=3)
    async with supervising(model, journal=where) as supervisor, Journal(where) as other:
        run = await supervisor.start(f"Do {ODD}", budget, idempotency_key=ODD)
        history, result = [event async for event in run.events()], await run.result()
        await assert_sound(supervisor, model, result, budget)
        assert [event async for event in other.events(run.id)] == history
        assert await other.result(run.id) == result
        record = await other.with_key("default", ODD)
        assert record == await other.named("last") == await other.named(run.id[:5])
        assert (record.task, record.status) == (f"Do {ODD}", "completed")
        assert (record.budget_usd, record.spent_usd) == (3, result.spent.usd)
        (row,) = await other.usage(by=["model", "month"])
        assert (row.model, row.usd) == (supervisor.settings.model, result.spent.usd)
        with pytest.raises(Conflict, match=run.id):
            await supervisor.start("Do it again.", idempotency_key=ODD)
        assert await other.prune(0) == 1
        assert (await other.runs(), await other.page(run.id, 0)) == ([], [])
        assert (await other.tenants.get("default")).spent_usd == result.spent.usd


async def test_runs_are_listed_and_searched(where):
    tasks = ["Große Straße", "ΟΔΟΣ in Athens", ODD, "x" * 5_000, "\0" * 9]
    async with Journal(where) as journal, journal.new_owner() as owner:
        await journal.tenants.set("acme")
        for number, task in enumerate(tasks):
            await create(journal, owner, f"ab{number}", task, "acme" if number else "default")

        async def found(**asked):
            return [int(record.run_id[2:]) for record in await journal.runs(**asked)]

        assert await found() == await found(search=" \t") == [4, 3, 2, 1, 0]
        assert await found(tenant="acme", limit=2, status="running") == [4, 3]
        assert await found(before=(await journal.record("ab2")).created) == [1, 0]
        assert await found(status=["parked", "completed"]) == []
        for words, run in {"STRASSE  groß": 0, "οδος": 1, "100%": 2, "AB3 x": 3, "\1": 2}.items():
            assert await found(search=words) == [run], words
        assert await found(search="Straße Athens") == await found(search="_") == []
        listed = await journal.runs(longest_task=3)
        assert [record.task for record in listed] == [task[:3] for task in reversed(tasks)]
        with pytest.raises(UsageError, match="limit"):
            await found(limit=-1)
        with pytest.raises(UsageError, match="More than one"):
            await journal.named("ab")
        for name in ("%", "ab0\0", "'"):
            with pytest.raises(UnknownRun):
                await journal.named(name)
        with pytest.raises(UnknownRun):
            await journal.record("ab0", tenant="acme")


async def test_a_page_is_cut_by_size_but_has_two_events_at_least(where):
    async with Journal(where) as journal, journal.new_owner() as owner:
        log = await create(journal, owner, "run")
        for size in (PAGE_BYTES, PAGE_BYTES, *[PAGE_BYTES // 3] * 4, 1, 1):
            append(log, events.Steered("x" * size, None))
        await log.commit()
        pages = [await journal.page("run", after) for after in (1, 3, 6, 9)]
        assert [[e.seq for e in page] for page in pages] == [[2, 3], [4, 5, 6], [7, 8, 9], []]


async def test_one_bad_write_harms_no_other(where):
    async with Journal(where) as journal, journal.new_owner() as owner:

        async def attempt(number):
            try:
                return bool(
                    await create(journal, owner, str(number), key="\ud800" * (number == 3) or None)
                )
            except UsageError:
                return False

        assert await anyio.amap(attempt, range(8)) == [number != 3 for number in range(8)]
        assert len(await journal.runs()) == 7


async def test_a_run_has_one_owner_until_that_one_goes(where):
    async with Journal(where) as one, Journal(where) as other, other.new_owner() as heir:
        async with one.new_owner() as owner:
            log = await create(one, owner, "run", service="shop")
            append(log, events.ModelCalled("main", 1, "work", "m" * 9_000, 1, Amount(NANO)))
            await log.commit()
            with pytest.raises(Conflict, match="running already"):
                await other.claim("run", heir)
            assert (await other.resumable("shop"), await other.prune(0)) == ([], 0)
        (record,) = await other.resumable("shop")
        assert (record.status, record.spent_usd) == ("interrupted", 1)
        (row,) = await other.usage()
        assert (row.kind, row.unconfirmed_usd) == ("model", 1)
        tenure = await other.claim("run", heir, if_resumable=True)
        assert await one.resumable("shop") == []
        await other.release("run", heir, tenure)
        assert await one.resumable("shop") == [record]


async def test_a_run_that_has_ended_since_it_was_listed_is_not_resumed(where):
    async with supervising(ScriptedModel({"Do": runaway()}), journal=where) as supervisor:
        result = await supervisor.run("Do it.", Budget(steps=2))
        async with supervisor.journal.new_owner() as owner:
            with pytest.raises(Conflict, match="dealt with"):
                await supervisor.journal.claim(result.run_id, owner, if_resumable=True)


async def test_a_claim_keeps_out_another_opening_of_the_journal(where):
    async with Journal(where) as one, Journal(where) as other:
        async with one.claim_on(ODD) as first, other.claim_on(ODD) as second:
            async with one.claim_on(ODD) as third, other.claim_on("another") as fourth:
                assert [*map(bool, (first, second, third, fourth))] == [True, False, False, True]
            async with other.claim_on(ODD) as still:
                assert not still
        async with other.claim_on(ODD) as later:
            assert later


async def test_a_batch_is_carried_on_by_its_key(where):
    model = ScriptedModel(lambda request: "labelled")
    for tasks in (["a", "b"], ["b", "c", "a"]):
        async with supervising(model, journal=where) as supervisor:
            results = await supervisor.map(tasks, Budget(usd=5), key="night")
    assert ({result.answer for result in results}, model.calls) == ({"labelled"}, 3)


async def test_limits_on_runs_and_tokens_are_everyones(where):
    async with Journal(where) as one, Journal(where) as other, other.new_owner() as owner:
        await one.tenants.set("Zoë O'Hara", usd=2, per="day", runs_at_once=1)
        await one.tenants.set("acme", runs_per_minute=2)
        assert [each.name for each in await other.tenants.list()] == [
            "Zoë O'Hara",
            "acme",
            "default",
        ]
        for number, tenant in enumerate(["Zoë O'Hara", "acme", "acme"]):
            await create(other, owner, str(number), tenant=tenant)
        async with one.new_owner() as rival:
            for tenant, limit in (("Zoë O'Hara", "at once"), ("acme", "a minute")):
                with pytest.raises(Busy, match=limit):
                    await create(one, rival, "more", tenant=tenant)
        first, *others = sorted(
            await anyio.amap(lambda each: each.tokens.create_first("acme"), [one, other] * 2),
            key=lambda token: not token,
        )
        second = await one.tokens.create("acme")
        assert (await other.tokens.tenant_of(first), others) == ("acme", [None] * 3)
        await one.tokens.revoke((await other.tokens.list("acme"))[0].id)
        assert [await other.tokens.tenant_of(each) for each in (first, second)] == ["acme", None]


async def test_only_the_first_decision_counts_and_a_cancel_reaches_the_owner(where):
    send, sent = recorded("send", "irreversible")
    model = ScriptedModel([call("send", text="hi"), Reply(fault="stall"), "Done."])
    async with supervising(model, [send], journal=where) as supervisor, Journal(where) as other:
        first = await supervisor.run("Do it.")
        (request,) = await other.mail.approvals(tenant="default")
        assert await other.mail.approvals(tenant="nobody") == []
        assert await other.mail.decide(request.id, Decision(True)) == first.run_id
        with pytest.raises(Conflict):
            await supervisor.decide(request.id, Decision(False))
        run = await supervisor.reopen(first.run_id)
        await until(lambda: len(model.requests) == 2)
        letter = await other.mail.send(run.id, Cancel())
        assert (ended(await run.result()), sent) == (("cancelled", "cancelled"), ["hi"])
        assert not await other.mail.is_waiting(letter)
        assert not await other.mail.send_to_owner(run.id, Cancel())
        assert (
            (await other.record(run.id)).unconfirmed_usd
            == run.state.ended.result.spent.unconfirmed_usd
            > 0
        )


async def test_a_cancel_that_came_as_a_run_stopped_to_wait_is_carried_out(where):
    send, sent = recorded("send", "irreversible")
    async with supervising(
        ScriptedModel([call("send", text="hi")]), [send], journal=where, name="shop"
    ) as supervisor:
        run_id = (await supervisor.run("Do it.")).run_id
        await supervisor.journal.mail.send(run_id, Cancel())
        with anyio.fail_after(20):
            while (await supervisor.journal.record(run_id)).status != "cancelled":
                await anyio.sleep(0.02)
    assert not sent


@pytest.mark.parametrize("seed", range(3))
async def test_the_books_agree_with_a_model_of_them(where, seed):
    dice, cap, spent, held = random.Random(seed), NANO, 0, {}
    async with AsyncExitStack() as stack:
        logs = []
        for number in range(3):
            journal = await stack.enter_async_context(Journal(where))
            await journal.tenants.set("default", usd=cap / NANO)
            owner = await stack.enter_async_context(journal.new_owner())
            logs.append(await create(journal, owner, str(number)))
        for step in range(80):
            if held and dice.random() < 0.45:
                log, seq = dice.choice(list(held))
                spent += (cost := dice.randint(0, held.pop((log, seq))))
                append(log, events.ModelReplied("main", seq, Amount(cost)))
            else:
                log, least = dice.choice(logs), dice.randint(1, cap // 20)
                most, in_the_way = dice.randint(least, cap // 8), sum(held.values())
                grant = await log.reserve(f"r{step}", least, most)
                assert grant == share_of(cap - spent - in_the_way, in_the_way, least, most)
                if grant.nano_usd:
                    amount = Amount(dice.randint(least, grant.nano_usd))
                    called = events.ModelCalled(
                        "main", 1, "work", "m", 1, amount, reserved=f"r{step}"
                    )
                    held[log, append(log, called).seq] = amount.nano_usd
            await log.commit()
            tenant = await journal.tenants.get("default")
            assert (tenant.spent_usd, tenant.held_usd) == (spent / NANO, sum(held.values()) / NANO)
        assert sum(bool(log.tenant_warning) for log in logs) == (spent >= 0.8 * cap)


async def test_supervisors_that_race_for_a_cap_do_not_pass_it(where):
    model = ScriptedModel({"Do": runaway(size=3_000, thinking=400)}, latency=0.005)
    async with AsyncExitStack() as stack:
        supervisors = [
            await stack.enter_async_context(supervising(model, journal=where)) for _ in range(3)
        ]
        await supervisors[0].tenants.set("default", usd=0.4)
        results = await anyio.amap(lambda s: s.run("Do it.", Budget(usd=9)), supervisors * 2)
        tenant = await supervisors[1].tenants.get("default")
    assert {result.stop_reason for result in results} == {"tenant"}
    assert 0.3 < model.usd == pytest.approx(tenant.spent_usd)
    assert (tenant.spent_usd <= 0.4, tenant.held_usd) == (True, 0)
