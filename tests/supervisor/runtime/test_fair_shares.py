from collections import Counter

import anyio
import pytest

from outlay import Budget, Busy, Conflict, Decision, Journal, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.rig import recorded, supervising, until

LONG = Budget(deadline=10_000)


def slow_or(other=None):
    def script(request):
        if "Slow" in request.opening:
            return Reply("Done.", delay=100)
        return other if not request.turn else "Done."

    return ScriptedModel(script)


async def statuses(journal, **filters):
    return Counter(record.status for record in await journal.runs(**filters))


@pytest.mark.virtual_time
@pytest.mark.parametrize("reply", [Reply("Done.", delay=100), call("nap", seconds=100)])
async def test_tenants_are_lent_what_a_flood_holds_and_it_gets_no_more_until_they_are_even(reply):
    model = ScriptedModel([reply, "Done."])
    async with supervising(model, max_workers=4, max_queued=4, drain=0) as supervisor:

        async def flood(tenant):
            await supervisor.tenants.set(tenant)
            with pytest.raises(Busy):
                for _ in range(99):
                    await supervisor.start("Go.", LONG, tenant=tenant)
            return await statuses(supervisor.journal, tenant=tenant)

        assert await flood("a") == {"running": 4, "queued": 4}
        await anyio.sleep(10)
        assert await flood("b") == {"running": 2, "queued": 2}
        assert await flood("c") == {"running": 1, "queued": 1}
        assert await flood("d") == {"running": 1}
        await anyio.sleep(1)
        assert len(model.requests) == 8
        await anyio.sleep(105)
        running = [record.tenant for record in await supervisor.journal.runs(status="running")]
        assert (len(running), set(running)) == (4, {"a", "b", "c"})


@pytest.mark.virtual_time
async def test_tenants_with_a_run_each_keep_to_the_limit():
    async with supervising(slow_or(), max_runs=2, drain=0) as supervisor:
        for name in "abcd":
            await supervisor.tenants.set(name)
            await supervisor.start(f"Slow CAFÉ 100% for {name}.", LONG, tenant=name)
        journal = supervisor.journal
        assert await statuses(journal) == {"running": 2, "queued": 2}
        assert await statuses(journal, status=["queued"], search="D. café") == {"queued": 1}
        assert not await journal.runs(search="1%0")
        with pytest.raises(UsageError, match="queued"):
            await journal.runs(status=["busy"])


@pytest.mark.virtual_time
@pytest.mark.parametrize("how", ["in the queue", "before a full queue", "with an approver"])
async def test_an_approved_run_is_queued_until_there_is_a_place(how):
    async def approver(request):
        await anyio.sleep_forever()

    send, sent = recorded("send", "irreversible")
    options = {"max_runs": 1, "max_queued": int(how != "before a full queue"), "name": "app"}
    options |= {"approver": approver} if how == "with an approver" else {}
    async with supervising(slow_or(call("send", text="hi")), [send], **options) as supervisor:
        run, journal = await supervisor.start("Send.", LONG), supervisor.journal
        await anyio.sleep(1)
        await supervisor.start("Slow.", LONG)
        [request] = await supervisor.approvals()
        await supervisor.decide(request.id, Decision(True))
        for _ in range(2):
            await anyio.sleep(1)
            [record] = await journal.runs(status="queued")
            assert (record.run_id, record.stop_reason, sent) == (run.id, None, [])
        await anyio.sleep(100)
        assert (await statuses(journal), sent) == ({"completed": 2}, ["hi"])


async def test_another_process_can_see_steer_and_cancel_a_queued_run(tmp_path):
    path = tmp_path / "journal.db"
    async with Journal(path) as other:
        async with supervising(slow_or(), journal=path, max_runs=1, drain=0) as supervisor:
            _, kept, dropped = [await supervisor.start("Slow.", LONG) for _ in range(3)]
            async with supervising(ScriptedModel(), journal=other) as elsewhere:
                assert await statuses(other) == {"running": 1, "queued": 2}
                assert await other.prune(0) == 0
                with pytest.raises(Conflict):
                    await elsewhere.reopen(kept.id)
                await elsewhere.steer(kept.id, "Be brief.")
                await elsewhere.cancel(dropped.id)
                await until(lambda: dropped.done and kept.state.instructions)
        assert await statuses(other) == {"parked": 2, "cancelled": 1}
        async with other.new_owner() as dying:
            await other.claim(kept.id, dying)
            await other._database.write(
                lambda c: c.execute("UPDATE runs SET status = 'queued' WHERE owner IS NOT NULL")
            )
        assert await statuses(other, status="interrupted") == {"interrupted": 1}
