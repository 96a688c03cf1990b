"""The database, as it goes away, falls silent or loses a message."""

import os
import random
import signal

import anyio
import psycopg
import pytest
from benchmarks.postgres import Postgres

from outlay import Budget, Journal, JournalError, tool
from outlay.runtime.batch import Batch
from outlay.store.following import news_of
from outlay.store.postgres.schema import LOCK
from outlay.testing import Reply, ScriptedModel, call
from support.command import wait_until
from support.postgres import sql
from support.rig import assert_sound, ended, job, supervising, until
from support.service_rig import history, serving, start

pytestmark = pytest.mark.slow

LEASE = "&lease=1"
UNUSED = "http://127.0.0.1:9/never-posted-to"
OWN_PID = "SELECT pg_backend_pid()"


@pytest.mark.parametrize("seed", range(3))
async def test_a_commit_counts_once_whether_it_or_its_reply_is_lost(seed, url, line):
    dice, faults = random.Random(seed), []

    def fault(message):
        if b"COMMIT" in message and dice.random() < 0.3:
            faults.append(dice.choice(["lose it", "lose its reply", "delay it"]))
            return faults[-1]
        while line.late and b"begin_write" in message:  # It comes just as it is being tried again.
            line.late.pop()()
        return None

    model, budget = ScriptedModel({"Do": job(6)}), Budget(usd=5)
    async with supervising(model, journal=line.url + LEASE) as supervisor:
        await supervisor.tenants.set("default", usd=9)
        line.fault = fault
        result = await supervisor.run("Do it.", budget)
        tokens = [await supervisor.journal.tokens.create("default") for _ in range(8)]
        assert len(await supervisor.journal.tokens.list()) == 8
        assert all(await anyio.amap(supervisor.journal.tokens.tenant_of, tokens))
        await assert_sound(supervisor, model, result, budget)
        line.fault = lambda message: None
    assert (result.answer, result.spent.usd, len(faults) > 3) == ("answer k", model.usd, True)
    assert sql(url, "SELECT nano_usd / 1e9::float8 FROM spend") == [(model.usd,)]


async def test_with_the_database_away_runs_wait_and_then_go_on(tmp_path):
    reached, go_on = anyio.Event(), anyio.Event()

    @tool(effect="read")
    async def gate() -> None:
        """Wait."""
        reached.set()
        await go_on.wait()

    model = ScriptedModel([call("gate"), "Done."])
    with Postgres(fsync=False) as postgres:
        options = {"journal": f"{postgres.url}?lease=4", "tools": [gate]}
        async with (
            serving(model, tmp_path, **options) as one,
            serving(model, tmp_path, **options) as other,
            anyio.create_task_group() as group,
        ):
            run_id = await start(one.acme)
            following = group.start_soon(history, other.acme, run_id)
            await reached.wait()
            await until(lambda: other.supervisor.journal.signals._hearers.get(news_of(run_id)))
            await anyio.to_thread.run_sync(postgres.stop)
            go_on.set()
            await until(lambda: all(s.supervisor.journal.absence.cause for s in (one, other)))
            for asked in (other.nobody.get("/health"), one.acme.post("/runs", json={"task": "a"})):
                answer = await asked
                assert (answer.status_code, "database" in answer.text) == (503, True)
                assert "127.0.0.1" not in answer.text
            elapsed = (run := one.supervisor.running(run_id)).elapsed
            await anyio.sleep(4.2)  # Every lease lapses.
            assert (model.calls, run.elapsed) == (1, pytest.approx(elapsed, abs=0.5))
            await anyio.to_thread.run_sync(postgres.start)
            assert (await run.result()).answer == "Done."
            await following
            assert (await other.nobody.get("/health")).status_code == 200
    kinds = [frame["event"] for frame in following.return_value]
    assert (kinds[-1], "run_resumed" in kinds, model.calls) == ("run_ended", False, 2)


async def test_a_cancel_or_a_shutdown_does_not_wait_for_the_database(url, line, monkeypatch):
    monkeypatch.setattr("outlay.notifications.outbox.Outbox.add", (posts := []).append)
    model = ScriptedModel(lambda request: Reply(fault="stall"))
    with anyio.fail_after(30):
        async with supervising(model, journal=line.url, drain=0, notify=UNUSED) as supervisor:
            cancelled, left = [await supervisor.start("Do it.") for _ in range(2)]
            await until(lambda: len(model.requests) == 2)
            line.cut()
            cancelled.cancel()
            assert "out of reach" in (await cancelled.result()).error
            line.mend()
            assert (await supervisor.journal.record(cancelled.id)).status == "cancelled"
            line.cut()
    assert ended(await left.result()) == ("parked", "shutdown")
    assert not posts  # Neither ending was on record as it happened.


async def test_a_silent_database_counts_as_away(url, monkeypatch):
    monkeypatch.setattr("outlay.store.absence._LONGEST_SILENCE", 0.1)
    async with Journal(url) as journal, anyio.create_task_group() as group:
        with psycopg.connect(url) as holder:
            holder.execute(f"SELECT {LOCK}")
            group.start_soon(journal.tenants.set, "acme")
            await until(lambda: journal.absence.cause)
            with pytest.raises(JournalError, match="no answer"):
                await journal.check()
        await until(lambda: not journal.absence.cause)
        assert (await journal.tenants.get("acme")).name == "acme"


def test_the_command_says_that_it_waits_and_can_be_interrupted(line, outlay):
    model = outlay.serve(ScriptedModel(lambda _: Reply(fault="stall")))
    process = outlay.start("run", "Do it.", "--no-plan", "--journal", line.url)
    wait_until(lambda: model.requests)
    line.cut()
    wait_until(lambda: "out of reach" in process.err)
    process.send_signal(signal.SIGINT)
    assert outlay.finish(process).code == 130


async def test_a_batchs_time_stands_still_while_the_database_is_away(line):
    model = ScriptedModel(lambda request: "labelled")
    async with supervising(model, journal=line.url, max_runs=1) as supervisor:
        batch = Batch(supervisor.dispatcher, [*"abc"], Budget(deadline=60), None, "default", {})
        ends, absence = batch._ends, supervisor.journal.absence
        line.cut()
        async with anyio.create_task_group() as group:
            rows = group.start_soon(batch.carry_out)
            await until(lambda: absence.seconds > 0.3)
            line.mend()
    assert batch._ends == pytest.approx(ends + absence.seconds)
    assert [row.answer for row in rows.return_value] == ["labelled"] * 3


async def test_a_connection_that_falls_silent_is_replaced(url, monkeypatch):
    monkeypatch.setattr("outlay.store.absence._LONGEST_SILENCE", 0.5)
    async with Journal(url + LEASE) as journal:
        (backend,) = await journal._database.read(lambda c: c.execute(OWN_PID).fetchone())
        os.kill(backend, signal.SIGSTOP)
        try:
            with anyio.fail_after(20):
                await journal.tokens.create("default")
        finally:
            os.kill(backend, signal.SIGCONT)
        assert len(await journal.tokens.list()) == 1
