"""A cancel, a decision and an expiry are each told as what they were, and a resume carries on."""

import anyio
import pytest

from outlay import Decision, Plan, Subtask
from outlay.cli.narration import narrate
from outlay.testing import ScriptedModel, call
from support.rig import ended, job, of_type, recorded, supervising

pytestmark = pytest.mark.virtual_time

APART = Plan([Subtask("a", "Do a."), Subtask("b", "Do b.")])
IN_TURN = Plan([Subtask("a", "Do a."), Subtask("b", "Do b.", after=["a"])])


async def told(supervisor, model, run_id):
    """What the model was last sent, and what `outlay show` says."""
    budget = (await supervisor.journal.state(run_id)).budget
    lines = [narrate(event, budget) async for event in supervisor.journal.events(run_id)]
    return str(model.requests[-1].messages), "\n".join(line.text for line in lines if line)


@pytest.mark.parametrize("parks", [False, True])
async def test_the_reason_for_an_approval_reaches_the_model_once(parks):
    async def approver(request):
        return decision

    decision, (send, sent) = Decision(True, "Only this once."), recorded("send", "irreversible")
    model = ScriptedModel([call("send", text="a"), "Done."])
    async with supervising(model, [send], approver=None if parks else approver) as supervisor:
        result = await supervisor.run("Do it.")
        for request in await supervisor.approvals():
            await supervisor.decide(request.id, decision)
            await supervisor.resume(result.run_id)
        heard, shown = await told(supervisor, model, result.run_id)
    assert heard.count("A person approved your send call, and said: Only this once.") == 1
    assert (sent, "is approved: Only this once." in shown) == (["a"], True)


@pytest.mark.parametrize("outcome", ["expired", "withdrawn"])
async def test_nobody_is_said_to_have_denied_what_nobody_answered(outcome):
    async def silent(request):
        await anyio.sleep_forever()

    send, sent = recorded("send", "irreversible")
    model = ScriptedModel([call("send", text="a"), "Done."])
    async with supervising(model, [send], approver=silent, approval_timeout=60) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(30)
        if outcome == "withdrawn":
            run.cancel(run.state.plan[0].id)
        await run.result()
        assert ended(await supervisor.resume(run.id)) == ("completed", "done")
        heard, shown = await told(supervisor, model, run.id)
        history = [event async for event in supervisor.journal.events(run.id)]
    (decided,) = of_type(history, "approval_decided")
    assert (getattr(decided.decision, outcome), sent) == (True, [])
    for text in (heard, shown):
        assert (outcome in text, "denied" in text, "A person" in text) == (True, False, False)


@pytest.mark.parametrize("plan", [False, APART, IN_TURN], ids=["alone", "apart", "in turn"])
@pytest.mark.parametrize("then", ["again", "the run at once", "the run later"])
async def test_a_resume_carries_on_after_every_worker_was_cancelled(plan, then):
    async with supervising(ScriptedModel(job(3), latency=5), plan=plan) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(7)
        for worker in run.state.plan * (1 + (then == "again")):
            run.cancel(worker.id)
        if then == "the run later":
            await anyio.sleep(1)
        if then != "again":
            run.cancel()
        assert (await run.result()).stop_reason == "cancelled"
        assert ended(await supervisor.resume(run.id)) == ("completed", "done")


@pytest.mark.parametrize("plan", [False, APART, IN_TURN], ids=["alone", "apart", "in turn"])
async def test_cancelling_the_workers_of_a_waiting_run_ends_it_then_and_not_on_resume(plan):
    model, (send, _) = ScriptedModel([call("send", text="a"), "Done."]), recorded("send")
    async with supervising(model, [send], plan=plan, autonomy="ask") as supervisor:
        waiting = await supervisor.run("Do it.")
        for part in waiting.subtasks[: 2 if plan is APART else 1]:
            await supervisor.cancel(waiting.run_id, part.id)
        assert (await supervisor.journal.record(waiting.run_id)).status == "cancelled"
        result = await supervisor.resume(waiting.run_id, autonomy="full")
    assert ended(result) == ("completed", "done")


async def test_a_second_cancel_that_comes_too_late_does_not_end_the_resume():
    async with supervising(ScriptedModel(job(3), latency=5)) as supervisor:
        run = await supervisor.start("Do it.")
        await anyio.sleep(7)
        for _ in range(2):
            await supervisor.cancel(run.id, run.state.plan[0].id)
        await run.result()
        assert ended(await supervisor.resume(run.id)) == ("completed", "done")


async def test_a_shutdown_is_not_called_a_cancel(journal):
    model, (send, _) = ScriptedModel([call("send", text="a"), "Done."]), recorded("send", seconds=9)
    async with supervising(model, [send], journal=journal, drain=1) as supervisor:
        run = await supervisor.start("Do it.")
    parked = await run.result()
    assert ended(parked) == ("parked", "shutdown")
    async with supervising(model, [send], journal=journal) as supervisor:
        assert ended(await supervisor.resume(run.id)) == ("completed", "done")
        texts = *await told(supervisor, model, run.id), str(parked)
    for text in texts:
        assert ("shut down" in text, "cancel" in text, "A person" in text) == (True, False, False)
