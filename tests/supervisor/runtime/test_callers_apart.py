"""One caller of a shared supervisor can't harm, or be mistaken for, another."""

import contextvars
import uuid

import anyio
import pytest

from outlay import Budget, OutlayError, UsageError, tool
from outlay.testing import ScriptedModel, call
from support.rig import ended, job, lookup, recorded, supervising

CUSTOMER = contextvars.ContextVar("customer", default="nobody")


@tool(effect="read")
async def remember() -> str:
    """Name the last customer, and become the next."""
    last = CUSTOMER.get()
    CUSTOMER.set("someone")
    return last


async def test_a_value_that_the_journal_cannot_take_fails_only_its_own_caller(tmp_path):
    async def refused(function, *arguments, **options):
        with pytest.raises(OutlayError):
            await function(*arguments, **options)

    model = ScriptedModel({"Do": job(12)})
    async with supervising(model, journal=tmp_path / "journal.db") as supervisor:
        runs = [await supervisor.start("Do it.") for _ in range(4)]
        while not all(run.done for run in runs):
            async with anyio.create_task_group() as callers:
                for bad in (uuid.uuid4(), ["a"], 2**70, "\ud800"):
                    callers.start_soon(lambda b=bad: refused(supervisor.start, "Do.", tenant=b))
                    callers.start_soon(
                        lambda b=bad: refused(supervisor.start, "Do.", idempotency_key=b)
                    )
                    callers.start_soon(refused, supervisor.resume, bad)
                    callers.start_soon(refused, supervisor.cancel, bad)
                    callers.start_soon(refused, supervisor.tenants.get, bad)
        assert {ended(await run.result()) for run in runs} == {("completed", "done")}


@pytest.mark.parametrize("host", [False, True])
async def test_a_tool_sees_the_context_of_its_own_runs_caller_and_no_other(host):
    @tool(effect="read", host=host)
    async def whose() -> str:
        """Name the customer."""
        seen = CUSTOMER.get()
        CUSTOMER.set("left behind")
        return seen

    async def request(customer):
        if customer != "nobody":
            CUSTOMER.set(customer)
        answers[customer] = (await supervisor.run("Whose?")).answer

    model = ScriptedModel(lambda r: r.last_results[0]["data"] if r.turn else call("whose"))
    answers = {}
    async with supervising(model, [whose], max_workers=2, max_runs=9) as supervisor:
        for customers in ("a", "bcde", ["nobody"]):
            async with anyio.create_task_group() as requests:
                for customer in customers:
                    requests.start_soon(request, customer)
    assert list(answers) == list(answers.values())


@pytest.mark.parametrize("own_rules", [[], ["lookup"], ["send:other"]])
async def test_a_runs_own_deny_rules_never_lift_the_supervisors(own_rules):
    send, sent = recorded("send")
    model = ScriptedModel([call("send", text="money"), "Done."])
    async with supervising(model, [send, lookup], deny=["send:mon*"]) as supervisor:
        await supervisor.run("Do it.", deny=own_rules)
    assert (sent, model.requests[1].last_results[0]["error_type"]) == ([], "denied")


async def test_a_supervisors_deny_rules_hold_for_a_run_that_it_resumes(tmp_path):
    send, sent = recorded("send")
    model = ScriptedModel([call("send", text="a"), call("send", text="b"), "Done."])
    async with supervising(model, [send], journal=tmp_path / "journal.db") as supervisor:
        first = await supervisor.run("Do it.", Budget(tool_calls=1))
    async with supervising(
        model, [send], journal=tmp_path / "journal.db", deny=["send:b"]
    ) as strict:
        await strict.resume(first.run_id, {"tool_calls": 9})
    assert sent == ["a"]


async def test_a_resume_must_bring_every_python_check():
    def spelling(answer):
        return True

    checks = [spelling, lambda answer: True, lambda answer: "It is wrong."]
    async with supervising(ScriptedModel()) as supervisor:
        first = await supervisor.run("Do it.", checks=checks)
        laxer = [*checks[:2], lambda answer: True]
        with pytest.raises(UsageError, match="plan_only"):
            await supervisor.resume(first.run_id, checks=checks, plan_only=True)
        for fewer, missing in [(laxer, "<lambda"), (checks[1:], "spelling")]:
            with pytest.raises(UsageError, match=missing):
                await supervisor.resume(first.run_id, checks=fewer)
        assert ended(await supervisor.resume(first.run_id, checks=checks)) == ended(first)
    assert ended(first) == ("partial", "unverified")


@pytest.mark.slow
async def test_what_a_tool_sets_in_a_pooled_process_reaches_no_later_run():
    model = ScriptedModel(lambda r: r.last_results[0]["data"] if r.turn else call("remember"))
    async with supervising(model, [remember], isolation="process", max_workers=1) as supervisor:
        assert [(await supervisor.run("Do it.")).answer for _ in range(2)] == ["nobody"] * 2


@pytest.mark.virtual_time
async def test_an_odd_or_damaged_letter_holds_up_no_other():
    async with supervising(ScriptedModel([call("nap", seconds=9), "Done."])) as supervisor:
        first, second = [await supervisor.start("Do it.") for _ in range(2)]
        await supervisor.steer(first.id, "Hurry.", interrupt=None)
        await supervisor.journal.mail.send(first.id, {"type": "garbled"})
        await supervisor.cancel(second.id)
        assert [(await run.result()).status for run in (first, second)] == [
            "completed",
            "cancelled",
        ]
    assert first.state.instructions


@pytest.mark.parametrize(
    "options",
    [{"dir": None}, {"dir": "a\0"}, {"dir": "x" * 9_999}, {"checks": iter([bool])}],
    ids=["no folder", "NUL", "long", "iterator"],
)
async def test_an_option_that_cannot_work_is_refused(options):
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match=next(iter(options))):
            await supervisor.run("Do it.", **options)
