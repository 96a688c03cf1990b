"""An instruction is acted on or reported, whenever it comes."""

import anyio
import anyio.lowlevel
import pytest

from outlay import Budget, Conflict
from outlay.testing import Reply, ScriptedModel
from support.rig import ended, part, supervising, until

pytestmark = pytest.mark.virtual_time


def greeter(request):
    if {"submit_plan", "submit_verdict"}.isdisjoint(request.tools):
        return "Hallo." if "In German" in str(request.messages) else "Hello."
    return None


async def slow_check(answer):
    await anyio.sleep(1)
    return True


@pytest.mark.parametrize("parts", ["a", "ab"])
@pytest.mark.parametrize("by_mail", [False, True])
async def test_at_any_moment_it_changes_the_answer_or_is_refused(parts, by_mail):
    outcomes = []
    model = ScriptedModel(greeter, plan=[part(name) for name in parts], latency=1)
    async with supervising(model, plan=True, verify=True, checks=[slow_check]) as supervisor:
        for moment in range(17):
            run = await supervisor.start("Greet.")
            await anyio.sleep(moment / 2)
            try:
                await supervisor.steer(run.id, "In German.") if by_mail else run.steer("In German.")
                expected = "Hallo."
            except Conflict:
                expected = "Hello."
            result = await run.result()
            assert (result.answer, result.verified, result.warnings) == (expected, True, [])
            outcomes.append(expected)
    assert set(outcomes) == {"Hallo.", "Hello."}


async def test_more_of_them_than_there_are_repairs_are_all_carried_out():
    async def steering_check(answer):
        if len(answer) < 5:
            run.steer(f"Add an x, time {len(answer)}.")
        return True

    model = ScriptedModel(lambda request: "x" * (1 + str(request.messages).count("Add an x")))
    async with supervising(model, checks=[steering_check]) as supervisor:
        run = await supervisor.start("Write an x.")
        assert (await run.result()).answer == "xxxxx"


async def test_one_that_cannot_be_paid_for_is_reported_and_a_resume_carries_it_out():
    async with supervising(ScriptedModel(greeter), checks=[slow_check]) as supervisor:
        run = await supervisor.start("Greet.", Budget(steps=1))
        await anyio.sleep(0.5)
        run.steer("In German.")
        first = await run.result()
        result = await supervisor.resume(run.id, {"steps": 9})
    assert (ended(first), first.answer.split()[0]) == (("partial", "steps"), "Hello.")
    assert first.warnings == ["No worker has acted on this instruction: In German."]
    assert (result.answer, result.warnings) == ("Hallo.", [])


async def test_one_that_comes_while_the_run_is_down_ends_the_verifier_that_was_at_work():
    async with supervising(ScriptedModel(greeter, latency=1), verify=True) as supervisor:
        run = await supervisor.start("Greet.")
        await anyio.sleep(1.5)
        run.cancel()
        await run.result()
        await supervisor.steer(run.id, "In German.")
        resumed = await supervisor.reopen(run.id)
        assert (await resumed.result()).answer == "Hallo."
    assert all(worker.outcome for worker in resumed.state.workers.values())


async def test_one_that_comes_after_the_last_collection_is_refused(monkeypatch):
    model = ScriptedModel(greeter, latency=1)
    async with supervising(model) as supervisor:
        run = await supervisor.start("Greet.")
        await until(lambda: model.requests)
        monkeypatch.setattr(supervisor.journal.mail.posted, "send", lambda: None)
        monkeypatch.setattr(run._controls, "collect_mail", anyio.lowlevel.checkpoint)
        with pytest.raises(Conflict, match="before the instruction reached it"):
            await supervisor.steer(run.id, "In German.")


async def test_a_closing_calls_error_is_in_the_result():
    def script(request):
        return greeter(request) if request.tools else Reply("Bad field.", status=400)

    model = ScriptedModel(script, plan=[part("a"), part("b")])
    async with supervising(model, plan=True) as supervisor:
        (warning,) = (await supervisor.run("Greet.")).warnings
    assert all(words in warning for words in ("The closing call failed", "Bad field"))


async def test_one_that_was_posted_since_the_last_poll_is_collected_before_the_end():
    model = ScriptedModel(greeter, latency=10)
    async with supervising(model) as supervisor:
        run = await supervisor.start("Greet.")
        await until(lambda: model.requests)
        supervisor.journal.mail.posted.send = lambda: None  # As from another process.
        await supervisor.steer(run.id, "In German.")
        assert (await run.result()).answer == "Hallo."
