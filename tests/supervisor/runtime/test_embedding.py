"""One supervisor, many runs, inside someone else's program."""

import logging
import signal
from collections import Counter

import anyio
import pytest
from opentelemetry import trace

from outlay import Budget, Busy, Conflict, Decision, Journal, Supervisor, UsageError, tool
from outlay.testing import ScriptedModel, call
from support.rig import (
    ended,
    job,
    lookup,
    part,
    recorded,
    runaway,
    supervising,
    until,
)

pytestmark = pytest.mark.virtual_time


async def test_past_its_bound_the_queue_refuses_at_once():
    async with supervising(ScriptedModel(latency=100), max_runs=2, max_queued=3) as supervisor:
        runs = [await supervisor.start(f"Do {n}.", Budget(deadline=200)) for n in range(5)]
        began = anyio.current_time()
        with pytest.raises(Busy):
            await supervisor.start("One more.")
        assert anyio.current_time() == began
        results = [await run.result() for run in runs]
        assert anyio.current_time() - began == pytest.approx(300)
    assert {(r.status, r.spent.seconds) for r in results} == {("completed", 100)}


async def test_a_tenant_with_many_queued_runs_does_not_hold_up_another():
    async with supervising(ScriptedModel(latency=10), max_runs=2) as supervisor:
        await supervisor.tenants.set("small")
        for n in range(20):
            await supervisor.start(f"Do {n}.")
        await anyio.sleep(1)
        with anyio.fail_after(20):
            assert (await supervisor.run("Mine.", tenant="small")).status == "completed"


async def test_workers_are_shared_evenly_between_a_wide_run_and_a_later_one():
    model = ScriptedModel({"Your goal": job(30)}, plan=[part(str(n)) for n in range(4)], latency=1)
    async with supervising(model, max_workers=4, plan=True, drain=0) as supervisor:
        await supervisor.start("First run.", Budget(usd=20))
        await anyio.sleep(3.5)
        await supervisor.start("Second run.", Budget(usd=20))
        await anyio.sleep(5)
        before = len(model.requests)
        await anyio.sleep(10)
    assert Counter("First run" in r.opening for r in model.requests[before:]) == {
        True: 20,
        False: 20,
    }


async def test_shutdown_drains_then_parks_and_the_next_start_resumes():
    model = ScriptedModel({"short": job(2), "long": job(30)}, latency=1)
    async with Journal(":memory:") as journal:
        async with supervising(model, journal=journal, name="app", drain=10, max_runs=1) as first:
            runs = [await first.start(task) for task in ("short", "long", "short too")]
        statuses = [(await journal.record(run.id)).status for run in runs]
        assert (statuses[1], "completed" in statuses) == ("parked", True)
        async with supervising(model, journal=journal, name="other") as stranger:
            assert stranger.running(runs[1].id) is None
        async with supervising(model, journal=journal, name="app", drain=100):
            pass
        assert {record.status for record in await journal.runs()} == {"completed"}
    assert model.calls <= 3 + 31 + 3 + 1


async def test_a_named_supervisor_carries_on_once_a_parked_request_is_decided():
    send, sent = recorded("send", "irreversible")
    async with supervising(
        ScriptedModel([call("send", text="hi"), "done"]), [send], name="app"
    ) as s:
        assert (await s.run("Do it.")).status == "waiting"
        await s.decide((await s.approvals())[0].id, Decision(True))
        await until(lambda: sent)
    assert sent == ["hi"]


async def test_cancelling_the_caller_cancels_the_run():
    model = ScriptedModel({"Do": runaway()}, latency=1)
    async with supervising(model) as supervisor:
        with anyio.move_on_after(2.5):
            await supervisor.run("Do it.")
        (record,) = await supervisor.journal.runs()
        await anyio.sleep(100)
        assert (record.status, model.calls, supervisor.running(record.run_id)) == (
            "cancelled",
            3,
            None,
        )
        assert (await supervisor.tenants.get("default")).held_usd == 0


async def test_an_error_in_the_application_passes_through_and_parks_its_runs():
    async with Journal(":memory:") as journal:
        with pytest.raises(KeyError):
            async with supervising(ScriptedModel(latency=99), journal=journal) as supervisor:
                run = await supervisor.start("Do it.")
                await anyio.sleep(1)
                raise KeyError
        assert (await journal.record(run.id)).status == "parked"
        assert (await run.result()).status == "parked"


async def test_a_slow_reader_of_events_slows_nothing_and_misses_nothing():
    async with supervising(ScriptedModel({"Do": job(30)}, latency=1)) as supervisor:
        run, numbers = await supervisor.start("Do it."), []
        async for event in run.events():
            numbers.append(event.seq)
            await anyio.sleep(60)
        assert (await run.result()).spent.seconds == pytest.approx(31)
        assert numbers == list(range(1, len(numbers) + 1))
        assert (event.type, [e.seq async for e in run.events(event.seq - 2)]) == (
            "run_ended",
            numbers[-2:],
        )


async def test_an_idempotency_key_starts_one_run():
    async with supervising(ScriptedModel()) as supervisor:
        run = await supervisor.start("Do it.", idempotency_key="k")
        with pytest.raises(Conflict):
            await supervisor.start("Do it.", idempotency_key="k")
        assert (await supervisor.journal.with_key("default", "k")).run_id == run.id


@pytest.mark.parametrize(
    ("task", "options", "complaint"),
    [
        (" \n", {}, "task is empty"),
        ("x" * 1_000_001, {}, "over 1,000,000"),
        ("Do it.", {"wrokers": 2}, "no option 'wrokers'"),
        ("Do it.", {"workers": 0}, "workers"),
        ("Do it.", {"allow": "lookup"}, "allow"),
        ("Do it.", {"checks": "pytest"}, "checks"),
        ("Do it.", {"autonomy": "total"}, "autonomy"),
        ("Do it.", {"dir": "/no/such/folder"}, "not a folder"),
        ("Do it.", {"review_plan": True}, "review the plan"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_is_refused_with_its_cause(task, options, complaint):
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match=complaint):
            await supervisor.run(task, **options)


def test_tools_are_checked_up_front():
    @tool
    def local(text: str) -> str:
        """A closure."""

    for tools, complaint in [
        ([local], r"top level.*host=True"),
        ([print], "@tool"),
        ([lookup, tool(lookup.function)], "taken"),
        ([tool(lookup.function, name="delegate")], "taken"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            Supervisor(tools=tools)


def test_run_sync_needs_no_event_loop_and_installs_nothing_global(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    during = []

    def globals_now():
        handlers = [list(logging.getLogger(name).handlers) for name in (None, "outlay")]
        return handlers, signal.getsignal(signal.SIGTERM), trace.get_tracer_provider()

    @tool(host=True, effect="read")
    async def observe() -> str:
        """Look at the process."""
        during.append(globals_now())
        return "seen"

    before, model = globals_now(), ScriptedModel([call("observe"), "done"])
    supervisor = Supervisor(client=model.client(), tools=[observe])
    for _ in range(2):
        assert ended(supervisor.run_sync("Do it.", plan=False)) == ("completed", "done")
    assert during == [before, before]


async def test_a_fault_in_closing_one_run_harms_no_other(monkeypatch):
    async with supervising(ScriptedModel({"slow": job(9)}, latency=1)) as supervisor:
        bystander = await supervisor.start("slow")
        with monkeypatch.context() as broken:
            broken.setattr("outlay.engine.run.outcome.close_books", lambda *_: 1 / 0)
            first = await supervisor.run("Do it.")
        assert (first.stop_reason, "ZeroDivisionError" in first.answer) == ("error", True)
        assert (await bystander.result()).status == "completed"
        assert (await supervisor.resume(first.run_id)).status == "completed"


async def test_run_sync_works_inside_a_running_loop():
    supervisor = Supervisor(client=ScriptedModel(["Hello."]).client(), journal=":memory:")
    assert supervisor.run_sync("Greet.", plan=False, verify=False).answer == "Hello."


async def test_a_used_key_names_its_run():
    async with supervising(ScriptedModel()) as supervisor:
        first = await supervisor.start("Do it.", idempotency_key="once")
        with pytest.raises(Conflict, match=first.id) as conflict:
            await supervisor.start("Do it.", idempotency_key="once")
    assert conflict.value.run_id == first.id
