"""A run that parks, or is stopped and resumed, decides as one that never stopped."""

import anyio
import pytest

from outlay import Decision, Journal, Unavailable, tool
from outlay.testing import Reply, ScriptedModel, call
from support.rig import by_part, ended, nap, part, recorded, supervising, until

pytestmark = pytest.mark.virtual_time


async def requests_and_ending(script, tools, approved, *, parking):
    async def approver(request):
        asked.append(request.arguments)
        return approved

    model, asked = ScriptedModel(script), []
    async with supervising(model, tools, approver=None if parking else approver) as supervisor:
        result = await supervisor.run("Do it.")
        while result.status == "waiting":
            (request,) = await supervisor.approvals()
            await supervisor.decide(request.id, Decision(await approver(request)))
            result = await supervisor.resume(result.run_id)
    return len(asked), len(model.requests), result.stop_reason


@pytest.mark.parametrize("approved", [False, True])
@pytest.mark.parametrize("texts", [["pay"], ["pay", "refund"]])
async def test_a_loop_of_calls_that_need_approval_is_stopped_as_soon(texts, approved):
    def script(request):
        return call("send", text=texts[request.turn % len(texts)]) if request.may_call else "No."

    live, parked = [
        await requests_and_ending(
            script, [recorded("send", "irreversible")[0]], approved, parking=p
        )
        for p in (False, True)
    ]
    assert parked == live
    assert (live[0] <= 12, live[2]) == (True, "stuck")


async def test_the_retries_of_a_call_that_needs_approval_are_not_counted_afresh():
    @tool(effect="irreversible")
    async def send() -> None:
        """Send."""
        raise Unavailable("It is down.")

    live, parked = [
        await requests_and_ending([call("send")], [send], True, parking=p) for p in (False, True)
    ]
    assert parked == live


async def test_useless_replies_are_counted_across_restarts():
    model = ScriptedModel([Reply("")], latency=10)
    async with Journal(":memory:") as journal:
        run_id = None
        for _ in range(5):
            async with supervising(model, journal=journal, drain=0) as supervisor:
                run = await (supervisor.reopen(run_id) if run_id else supervisor.start("Do it."))
                run_id = run.id
                await anyio.sleep(15)
                if run.done:
                    break
    assert "no usable reply in 3 tries" in (await run.result()).error


async def test_a_cancel_of_one_worker_outlasts_a_shutdown():
    scripts = by_part(a=[call("nap", seconds=100), "a"], b=["b"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b", "a")])
    async with Journal(":memory:") as journal:
        async with supervising(model, [nap], journal=journal, plan=True, drain=0) as supervisor:
            run = await supervisor.start("Do it.")
            await until(lambda: run.state.plans)
            run.cancel("b")
            run.cancel()  # Before b has heard.
        async with supervising(model, [nap], journal=journal) as supervisor:
            result = await supervisor.resume(run.id)
    assert [ended(part) for part in result.subtasks] == [
        ("completed", "done"),
        ("cancelled", "cancelled"),
    ]


async def test_a_shutdown_does_not_let_a_change_be_repeated():
    pay, paid = recorded("pay")
    model = ScriptedModel([call("pay", text="bob"), call("pay", text="bob"), "Done."], latency=10)
    async with Journal(":memory:") as journal:
        async with supervising(model, [pay], journal=journal, drain=0) as supervisor:
            run = await supervisor.start("Do it.")
            await anyio.sleep(15)
        async with supervising(model, [pay], journal=journal) as supervisor:
            assert (await supervisor.resume(run.id)).answer == "Done."
    assert paid == ["bob"]


@pytest.mark.parametrize(
    ("rule", "runs"),
    [({"autonomy": "full"}, 1), ({"allow": ["send"]}, 1), ({"deny": ["send:a"]}, 0)],
)
async def test_a_request_that_a_new_rule_settles_is_closed(rule, runs):
    send, sent = recorded("send", "irreversible")
    model = ScriptedModel([call("send", text="a"), call("nap", seconds=1), "Done."])
    async with supervising(model, [send, nap]) as supervisor:
        first = await supervisor.run("Do it.")
        result = await supervisor.resume(first.run_id, **rule)
        assert (result.answer, len(sent), await supervisor.approvals()) == ("Done.", runs, [])
