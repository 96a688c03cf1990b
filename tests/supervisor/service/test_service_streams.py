import tracemalloc

import anyio
import pytest

from outlay import events
from outlay.concurrency import task_group
from outlay.service import frames
from outlay.service.public_events import public_json
from outlay.store.owners import Tenure
from outlay.testing import Reply, ScriptedModel
from outlay.web import view
from outlay_protocol.messages import FileChange
from support.rig import supervising
from support.service_rig import history, reaches, serving, start


async def test_a_stalled_stream_holds_little_and_loses_nothing_of_large_events():
    async with supervising(ScriptedModel()) as supervisor:
        run = await supervisor.start("Go.", attachments=[b"a line\n" * 2_000])
        await run.result()
        journal, log = supervisor.journal, supervisor.journal.log_of(run.state, Tenure())
        edit = FileChange("a.txt", b"a" * 10**6, b"b" * 10**6)
        large = [events.ToolStarted("w", "c", "edit_file", "write", True, edit)]
        large += [events.Steered("é" * size, None) for size in (10**6, *[30_000] * 20)]
        for seq, event in enumerate(large, log.stored + 1):
            event.seq = seq
            log.append(event, events.encode(event))
        await log.commit()
        started = await frames.start_of(journal, run.id, 0)
        assert not started.attachments
        go_on, parts = anyio.Event(), []

        async def write(content):
            async for part in content:
                if "é".encode() in part:
                    await go_on.wait()
                parts.append(part)

        async with task_group() as streams:
            tracemalloc.start()
            streams.start_soon(frames.relay, supervisor, started, 0, False, write)
            await anyio.wait_all_tasks_blocked()
            held, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            go_on.set()
        assert held < 300_000
        data = [line[6:] for line in b"".join(parts).splitlines() if line.startswith(b"data: ")]
        assert data == [public_json(event, None) async for event in journal.events(run.id)]

        seqs = [0]
        while (page := await view(journal, run.id, seqs[-1])).more:
            assert 0 < page.seq - seqs[-1] <= (4 if seqs[-1] else 500)
            seqs.append(page.seq)
        assert page.seq == large[-1].seq


@pytest.mark.slow
async def test_a_queued_run_says_so_and_its_stream_lasts_until_it_has_run(tmp_path):
    model = ScriptedModel(lambda q: Reply("Done.", delay=600 * ("Slow" in q.opening)))
    async with serving(model, tmp_path, max_runs=1) as site, task_group() as group:
        slow = await start(site.acme, "Slow.")
        queued = (await site.acme.post("/runs", json={"task": "Quick."})).json()
        at = f"/runs/{queued['run_id']}"
        assert queued["status"] == (await site.acme.get(f"{at}/view")).json()["status"] == "queued"
        await reaches(site.globex, await start(site.globex), "completed")
        site.supervisor.running = lambda _: None  # As if another process had it.
        following = group.start_soon(history, site.acme, queued["run_id"])
        await site.acme.post(f"/runs/{slow}/cancel", json={})
        assert (await following)[-1]["data"]["result"]["status"] == "completed"
