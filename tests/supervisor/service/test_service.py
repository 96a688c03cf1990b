import json

import anyio
import pytest
from fastapi import FastAPI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlay import FILE_TOOLS, Budget, Supervisor, UsageError
from outlay.service import create_app, streams
from outlay.service.reading import LARGEST_BODY
from outlay.testing import ScriptedModel, call
from support.service_rig import (
    client,
    frames,
    history,
    listening,
    reaches,
    refusal,
    serving,
    start,
    until_event,
    until_tool_started,
    wait,
)

pytestmark = pytest.mark.slow

WAITS = [call("wait"), "Done."]
SENDS = [call("send", text="hello"), "Sent."]


async def test_a_run_is_started_listed_and_charged_to_its_tenant(tmp_path):
    model = ScriptedModel(["Forty-two."])
    async with serving(model, tmp_path) as site:
        response = await site.acme.post("/runs", json={"task": "Ask.", "budget": {"usd": 2}})
        run_id = response.json()["run_id"]
        assert (response.status_code, response.headers["location"]) == (201, f"/runs/{run_id}")
        run = await reaches(site.acme, run_id, "completed")
        assert (run["tenant"], run["budget_usd"], run["approvals"]) == ("acme", 2, [])
        assert run["result"]["answer"] == "Forty-two."
        assert run["trace_url"] == response.json()["trace_url"]
        assert run["trace_url"].endswith(run["result"]["trace_id"])
        assert (await site.acme.get("/tenant")).json()["spent_usd"] == model.usd > 0
        assert (await site.acme.get(f"/runs/{run_id}/view?after=0")).status_code == 200

        second = await start(site.acme)
        [newest] = (await site.acme.get("/runs?limit=1")).json()
        [older] = (await site.acme.get("/runs", params={"before": newest["created"]})).json()
        assert (newest["run_id"], older["run_id"]) == (second, run_id)


async def test_a_key_starts_one_run_however_often_it_is_sent(tmp_path):
    async with serving(ScriptedModel(WAITS), tmp_path) as site:
        key, responses = {"Idempotency-Key": "order 7"}, []

        async def post(http=site.acme, **changes):
            responses.append(await http.post("/runs", json={"task": "Go."} | changes, headers=key))
            return responses[-1]

        async with anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(post)
        assert sorted(r.status_code for r in responses) == [200] * 7 + [201]
        assert len({r.json()["run_id"] for r in responses}) == 1
        for change in ({"task": "Stop."}, {"budget": {"usd": 2}}, {"plan": True}):
            assert refusal(await post(**change)) == (422, "Idempotency-Key")
        assert len((await site.acme.get("/runs")).json()) == 1
        assert (await post(site.globex)).status_code == 201


async def test_a_full_queue_refuses_new_runs_but_answers_repeats(tmp_path):
    async with serving(ScriptedModel(WAITS), tmp_path, max_runs=1, max_queued=1) as site:
        key = {"Idempotency-Key": "k"}
        first, _ = await start(site.acme, "Go.", key), await start(site.acme)
        refused = await site.acme.post("/runs", json={"task": "More."})
        assert refused.status_code == 429
        assert int(refused.headers["retry-after"]) > 0
        repeat = await site.acme.post("/runs", json={"task": "Go."}, headers=key)
        assert (repeat.status_code, repeat.json()["run_id"]) == (200, first)


BAD_RUNS = [
    ({}, "task"),
    ({"task": 7}, "task"),
    ({"task": " \n"}, "task"),
    ({"task": "x" * 1_000_001}, "task"),
    ([], "body"),
    *(({"task": "Go.", name: "x"}, name) for name in ("tools", "dir", "checks", "autonomy")),
    *(({"task": "Go.", name: "x"}, name) for name in ("tenant", "model", "allow", "plan")),
    ({"task": "Go.", "plan": {"subtasks": []}}, "plan"),
    *(({"task": "Go.", "budget": {"usd": usd}}, "budget.usd") for usd in (0, -1, "1", True, 5.01)),
    ({"task": "Go.", "budget": {"euros": 1}}, "budget.euros"),
    ({"task": "Go.", "budget": {"steps": 10**30}}, "budget.steps"),
    ({"task": "Go.", "budget": {"usd": 1e-12}}, "budget.usd"),
    (b'{"task": "Go.", "budget": {"usd": NaN}}', "body"),
    (b'{"task": "\\ud800"}', "body"),
    (b'{"task": "\xff"}', "body"),
    (b'{"task": ', "body"),
    (b"[" * 100 + b"]" * 100, "body"),
    (b"[" * 500_000, "body"),
]


async def test_a_bad_request_is_refused_by_field_and_starts_nothing(tmp_path):
    async with serving(ScriptedModel(), tmp_path) as site:
        for body, field in BAD_RUNS:
            content = body if isinstance(body, bytes) else json.dumps(body)
            response = await site.acme.post("/runs", content=content)
            assert refusal(response) == (422, field), content[:80]
        for query in ("limit=0", "limit=x", "before=nan", "tenant=globex"):
            assert refusal(await site.acme.get(f"/runs?{query}")) == (422, query.split("=")[0])
        long_key = {"Idempotency-Key": "k" * 256}
        response = await site.acme.post("/runs", json={"task": "Go."}, headers=long_key)
        assert refusal(response) == (422, "Idempotency-Key")
        assert refusal(await site.acme.get("/nothing")) == (404, None)
        assert refusal(await site.acme.delete("/runs")) == (405, None)
        assert (await site.acme.get("/runs")).json() == []


async def test_a_body_saved_with_a_byte_order_mark_is_read(tmp_path):
    async with serving(ScriptedModel(), tmp_path) as site:
        content = '{"task": "Grüße"}\r\n'.encode("utf-8-sig")
        assert (await site.acme.post("/runs", content=content)).json()["task"] == "Grüße"


async def test_an_oversized_body_is_refused_with_or_without_a_length(tmp_path):
    async def chunks():
        for _ in range(3):
            yield b" " * (LARGEST_BODY // 2)

    async with serving(ScriptedModel(), tmp_path) as site:
        assert refusal(await site.acme.post("/runs", content=chunks())) == (413, None)
        async with await anyio.connect_tcp("127.0.0.1", site.acme.base_url.port) as raw:
            head = f"POST /runs HTTP/1.1\r\nHost: x\r\nContent-Length: {10**12}\r\n"
            await raw.send(f"{head}Authorization: Bearer {site.tokens['acme']}\r\n\r\n".encode())
            assert (await raw.receive()).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("part", ["usd", "tokens", "steps", "tool_calls", "deadline"])
async def test_no_part_of_a_budget_passes_the_maximum_at_a_start_or_a_resume(tmp_path, part):
    most = {"usd": 0.5, "tokens": 500_000, "steps": 20, "tool_calls": 10, "deadline": 300}
    async with serving(ScriptedModel(WAITS), tmp_path, Budget(**most)) as site:
        over, field = {"budget": {part: most[part] + 1}}, f"budget.{part}"
        assert refusal(await site.acme.post("/runs", json={"task": "Go."} | over)) == (422, field)
        run_id = await start(site.acme)
        assert site.supervisor.running(run_id).state.budget == Budget(**most)
        await site.acme.post(f"/runs/{run_id}/cancel")
        await reaches(site.acme, run_id, "cancelled")
        assert refusal(await site.acme.post(f"/runs/{run_id}/resume", json=over)) == (422, field)


async def test_more_dollars_at_a_resume_do_not_carry_the_other_parts_past_the_maximum(tmp_path):
    async with serving(ScriptedModel(WAITS), tmp_path, Budget(usd=5, steps=120)) as site:
        run_id = await start(site.acme)
        await site.acme.post(f"/runs/{run_id}/cancel")
        await reaches(site.acme, run_id, "cancelled")
        resumed = await site.acme.post(f"/runs/{run_id}/resume", json={"budget": {"usd": 5}})
        assert (resumed.json()["status"], resumed.json()["budget_usd"]) == ("running", 5)
        assert site.supervisor.running(run_id).state.limits.amount.steps == 120


async def test_a_run_is_cancelled_resumed_and_steered(tmp_path):
    def script(request):
        return "In French." if "French" in json.dumps(request.messages) else call("wait")

    async with serving(ScriptedModel(script), tmp_path) as site:
        run_id = await start(site.acme)
        at = f"/runs/{run_id}"
        await until_tool_started(site.acme, run_id)
        assert refusal(await site.acme.post(f"{at}/resume")) == (409, None)
        assert refusal(await site.acme.post(f"{at}/cancel", json={"worker": "x"}))[1] == "worker"
        assert refusal(await site.acme.post(f"{at}/steer", json={"text": " "})) == (422, "text")
        await site.acme.post(f"{at}/cancel")
        await reaches(site.acme, run_id, "cancelled")
        assert refusal(await site.acme.post(f"{at}/cancel")) == (409, None)

        await site.acme.post(f"{at}/resume")
        await site.acme.post(f"{at}/steer", json={"text": "Use French.", "interrupt": True})
        assert (await reaches(site.acme, run_id, "completed"))["result"]["answer"] == "In French."
        kinds = [frame["event"] for frame in await history(site.acme, run_id)]
        assert (kinds.count("run_ended"), kinds[-1]) == (2, "run_ended")


@pytest.mark.parametrize(("approved", "name"), [(True, "serve"), (False, "serve"), (True, None)])
async def test_a_decision_lets_a_waiting_run_go_on_and_counts_once(tmp_path, approved, name):
    model = ScriptedModel(SENDS)
    async with serving(model, tmp_path, name=name) as site:
        run_id = await start(site.acme)
        [asked] = (await reaches(site.acme, run_id, "waiting"))["approvals"]
        assert (await site.acme.get("/approvals")).json() == [asked]
        at = f"/approvals/{asked['id']}"
        assert refusal(await site.acme.post(at, json={"approved": "yes"})) == (422, "approved")
        assert (await site.acme.post(at, json={"approved": approved})).status_code == 200
        assert refusal(await site.acme.post(at, json={"approved": True})) == (409, None)
        await reaches(site.acme, run_id, "completed")
        assert (model.requests[-1].last_results[0].get("data") == "sent hello") is approved


async def test_a_stream_has_every_event_once_and_carries_on_from_the_last_id(tmp_path):
    async with serving(ScriptedModel([call("wait", seconds=0.2), "a\nb\r\n"]), tmp_path) as site:
        run_id = await start(site.acme)
        live = await history(site.acme, run_id)
        assert [int(frame["id"]) for frame in live] == list(range(1, len(live) + 1))
        assert all(frame["event"] == frame["data"]["type"] for frame in live)
        assert live[-1]["data"]["result"]["status"] == "completed"
        assert await history(site.acme, run_id, {"Last-Event-ID": "3"}) == live[3:]
        assert await history(site.acme, run_id, {"Last-Event-ID": "9999"}) == []
        bad = await site.acme.get(f"/runs/{run_id}/events", headers={"Last-Event-ID": "x"})
        assert refusal(bad) == (422, "Last-Event-ID")


async def test_a_stream_follows_a_run_of_another_supervisor(tmp_path):
    model = ScriptedModel([call("wait", seconds=0.5), "Done."])
    setup = {"tools": [wait], "isolation": "task", "journal": tmp_path / "journal.db"}
    async with (
        serving(model, tmp_path) as site,
        Supervisor(client=model.client(), **setup) as other,
    ):
        run = await other.start("Go.", tenant="acme", plan=False, verify=False)
        assert (await history(site.acme, run.id))[-1]["event"] == "run_ended"


async def test_a_quiet_stream_is_kept_alive_until_its_token_is_revoked(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.02)
    async with serving(ScriptedModel(WAITS), tmp_path) as site:
        run_id, comments = await start(site.acme), 0
        async with site.acme.stream("GET", f"/runs/{run_id}/events") as response:
            async for line in response.aiter_lines():
                comments += line.startswith(":")
                if comments == 5:
                    await site.supervisor.journal.tokens.revoke(site.tokens["acme"])
        assert comments >= 5
        assert site.supervisor.running(run_id)


async def test_closing_the_streams_ends_them_cleanly_and_leaves_the_run_going(tmp_path):
    async with serving(ScriptedModel(WAITS), tmp_path) as site:
        run_id = await start(site.acme)
        async with site.acme.stream("GET", f"/runs/{run_id}/events") as response:
            await until_event(stream := frames(response), "tool_started")
            site.app.state.close_streams()
            assert "run_ended" not in [frame["event"] async for frame in stream]
        assert site.supervisor.running(run_id)


async def test_a_tenant_is_not_told_the_servers_paths_or_rules(tmp_path):
    model = ScriptedModel([call("write_file", path="a.txt", content="hello"), "Done."])
    async with serving(model, tmp_path, tools=FILE_TOOLS, deny=["read_file:payroll*"]) as site:
        run_id = await start(site.acme)
        told = await history(site.acme, run_id)
        [started] = [frame["data"] for frame in told if frame["event"] == "tool_started"]
        assert started["change"] == {"path": "a.txt", "bytes_before": None, "bytes_after": 5}
        pages = [await site.acme.get(f"/runs/{run_id}{page}") for page in ("", "/view")]
        for text in (json.dumps(told), *(page.text for page in pages)):
            assert str(tmp_path) not in text
            assert "payroll" not in text
            assert "outlay_workers" not in text


async def test_a_traceparent_becomes_the_parent_of_that_run_alone(tmp_path):
    trace_id, span_id = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with serving(ScriptedModel(), tmp_path, tracer_provider=provider) as site:
        for header in (f"00-{trace_id}-{span_id}-01", "", "nonsense"):
            run_id = await start(site.acme, headers={"traceparent": header})
            await reaches(site.acme, run_id, "completed")
    roots = [span for span in exporter.get_finished_spans() if "invoke_workflow" in span.name]
    assert roots[0].context.trace_id == int(trace_id, 16)
    assert [root.parent and root.parent.span_id for root in roots] == [int(span_id, 16), None, None]


async def test_mounted_under_a_prefix_it_is_unavailable_until_the_supervisor_opens(tmp_path):
    supervisor, app = Supervisor(client=ScriptedModel().client(), isolation="task"), FastAPI()
    app.mount("/agents", create_app(supervisor, workspaces=tmp_path))
    async with listening(app) as url, client(f"{url}/agents", "early") as early:
        assert refusal(await early.get("/health")) == refusal(await early.get("/runs"))
        assert (await early.get("/health")).status_code == 503
        assert (await early.get("/openapi.json")).json()["servers"] == [{"url": "/agents"}]
        async with supervisor:
            token = await supervisor.journal.tokens.create("default")
            async with client(f"{url}/agents", token) as http:
                assert (await http.get("/health")).json() == {"status": "ok"}
                started = await http.post("/runs", json={"task": "Go."})
                assert (await http.get(url + started.headers["location"])).status_code == 200


async def test_a_supervisor_can_be_checked_before_it_is_given_a_run():
    setup = {"client": ScriptedModel().client(), "isolation": "task", "journal": ":memory:"}
    async with Supervisor(**setup, plan=False) as supervisor:
        assert supervisor.settings.plan is False
        supervisor.check(Budget(usd=1))
        with pytest.raises(UsageError, match="doesn't cover one call"):
            supervisor.check(Budget(usd=0.0001))
    async with Supervisor(**setup, model="claude-mistyped") as supervisor:
        with pytest.raises(UsageError, match="claude-mistyped"):
            supervisor.check(Budget(usd=1))
