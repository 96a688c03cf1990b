"""Follow-ups, attachments and the answer as it is written, over HTTP."""

import base64
import io
import json
import random

import anyio
import pytest
from PIL import Image

from outlay import Supervisor, ToolContext, ToolResult, tool
from outlay.service.reading import LARGEST_BODY, LARGEST_UPLOAD
from outlay.testing import Reply, ScriptedModel, call
from support.service_rig import (
    client,
    frames,
    history,
    reaches,
    refusal,
    serving,
    start,
    until_event,
)

pytestmark = pytest.mark.slow


def upload(name, content):
    return {"name": name, "data": base64.b64encode(content).decode()}


def noise(side):
    picture = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side**2))
    picture.save(saved := io.BytesIO(), "PNG", compress_level=0)
    return saved.getvalue()


def answer_in(told):
    text = ""
    for frame in told:
        if frame["event"].startswith("text"):
            assert "id" not in frame
            text = text + frame["data"]["text"] if frame["event"] == "text" else ""
    return text


async def test_a_follow_up_knows_the_conversation_and_its_events_do_not_repeat_it(tmp_path):
    model = ScriptedModel(
        lambda request: None if "submit_plan" in request.tools else "Noted.",
        plan=[{"id": name, "goal": "Think."} for name in "ab"],
    )
    secrets = {"instructions": "Be a parrot.", "context": {"plan": "platinum"}}
    async with serving(model, tmp_path, plan=True, **secrets) as site:
        first = await start(site.acme, "My cat is Tibbles.", plan=False)
        assert (await reaches(site.acme, first, "completed"))["follows"] is None
        for fields in ({}, {"plan": True}):
            model.requests.clear()
            run_id = await start(site.acme, "Name it.", follows=first, **fields)
            told = await history(site.acme, run_id)
            assert (await reaches(site.acme, run_id, "completed"))["follows"] == first
            assert ("submit_plan" in model.requests[0].tools) == bool(fields)
            assert "Tibbles" in str(model.requests[0].messages)
            assert told[0]["data"]["earlier"] == {"run_id": first}
            for withheld in ("Tibbles", "parrot", "platinum"):
                assert withheld not in json.dumps(told)


async def test_only_an_ended_run_of_the_tenants_own_workspace_can_be_followed(tmp_path):
    async with serving(ScriptedModel({"Wait.": [call("wait")]}), tmp_path) as site:

        async def follow(http, run_id):
            return await http.post("/runs", json={"task": "And?", "follows": run_id})

        running = await start(site.acme, "Wait.")
        outside = await site.supervisor.run("Go.", tenant="acme", dir=tmp_path, autonomy="full")
        missing = await follow(site.globex, "")
        for run_id in (running, outside.run_id):
            assert refusal(await follow(site.acme, run_id)) == (409, None)
            theirs = await follow(site.globex, run_id)
            assert (theirs.status_code, theirs.text) == (404, missing.text)
        assert len(await site.supervisor.journal.runs()) == 2


async def test_attachments_reach_the_model_and_events_only_name_them(tmp_path):
    @tool(effect="read")
    def snap() -> ToolResult:
        """Take a picture."""
        return ToolResult(attachments=[("snap.png", noise(8))])

    model = ScriptedModel([call("snap"), "Noise."])
    files = [upload("../big.png", noise(750)), upload("notes.txt", b"marmalade")]
    assert len(files[0]["data"]) > LARGEST_BODY
    async with serving(model, tmp_path, tools=[snap]) as site:
        told = await history(site.acme, await start(site.acme, attachments=files))
    assert "image" in [block["type"] for block in model.requests[0].messages[0]["content"]]
    assert "marmalade" in model.requests[0].opening
    big, notes, snapped = (each for f in told for each in f["data"].get("attachments", ()))
    assert notes == {"name": "notes.txt", "bytes": 9}
    assert (big["name"], snapped["name"], {*snapped}) == ("big.png", "snap.png", {"name", "bytes"})
    assert len(json.dumps(told)) < 20_000
    assert "marmalade" not in json.dumps(told)


async def test_bad_attachments_are_named_and_only_attachments_may_be_large(tmp_path):
    note, padding = upload("a.txt", b"a"), " " * LARGEST_BODY
    cases = [
        ({"attachments": [str(tmp_path)]}, 422, "attachments[0]"),
        ({"attachments": [{"name": "a", "data": "?"}]}, 422, "attachments[0].data"),
        ({"attachments": [{"name": "a", "data": "?" + padding}]}, 422, "attachments[0].data"),
        ({"attachments": [upload("a.bin", b"\0")]}, 422, "attachments"),
        ({"attachments": [note], "follows": padding}, 413, None),
        ({"follows": padding}, 413, None),
    ]
    async with serving(ScriptedModel(), tmp_path) as site:
        for fields, *expected in cases:
            response = await site.acme.post("/runs", json={"task": "Go."} | fields)
            assert [*refusal(response)] == expected
        empty = f'{{"task": "Go.", "attachments": [{padding}]}}'
        assert refusal(await site.acme.post("/runs", content=empty)) == (413, None)
        assert (await site.acme.get("/runs")).json() == []

        token, run_id = site.tokens["acme"], await start(site.acme)
        for path, length, bearer, status in (
            ("/runs", LARGEST_UPLOAD, "wrong", 401),
            ("/runs", LARGEST_UPLOAD + 1, token, 413),
            (f"/runs/{run_id}/steer", LARGEST_BODY + 1, token, 413),
        ):
            async with await anyio.connect_tcp("127.0.0.1", site.acme.base_url.port) as raw:
                head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n"
                await raw.send(f"{head}Authorization: Bearer {bearer}\r\n\r\n".encode())
                assert (await raw.receive()).startswith(b"HTTP/1.1 %d" % status)


async def test_a_key_covers_what_is_followed_and_attached(tmp_path):
    async with serving(ScriptedModel(), tmp_path, plan=True) as site:
        await reaches(site.acme, first := await start(site.acme), "completed")
        key = {"Idempotency-Key": "k"}
        body = {"task": "Look.", "follows": first, "attachments": [upload("a.png", noise(8))]}
        run_id = await start(site.acme, headers=key, **body)
        await reaches(site.acme, run_id, "completed")
        repeat = await site.acme.post("/runs", json=body, headers=key)
        assert (repeat.status_code, repeat.json()["run_id"]) == (200, run_id)
        for change in (
            {"follows": run_id},
            {"follows": None, "plan": False},
            {"attachments": []},
            {"attachments": [upload("a.png", noise(9))]},
            {"attachments": [upload("b.png", noise(8))]},
        ):
            response = await site.acme.post("/runs", json=body | change, headers=key)
            assert refusal(response) == (422, "Idempotency-Key")


async def test_the_answer_is_streamed_to_late_readers_and_taken_back(tmp_path):
    judging = anyio.Event()
    replies = ["A first try.\n\nid: 99", "A second try."]

    async def script(request):
        if "submit_verdict" not in request.tools:
            return replies[request.turn > 0 or "not accepted" in request.opening]
        return await judging.wait()

    model = ScriptedModel(script, verdicts=["Too short."], delta_size=4)
    async with serving(model, tmp_path, verify=True) as site:
        at = f"/runs/{(run_id := await start(site.acme))}/events"
        async with site.acme.stream("GET", at) as response:
            await until_event(frames(response), "model_replied")
        async with site.acme.stream("GET", f"{at}?text=true") as response:
            so_far = await until_event(stream := frames(response), "text")
            assert so_far["data"] == {"type": "text", "text": replies[0]}
            judging.set()
            rest = [frame async for frame in stream]
        assert {"type": "text_withdrawn", "reason": "rejected"} in [f["data"] for f in rest]
        assert answer_in([so_far, *rest]) == replies[1]

        plain, after = await history(site.acme, run_id), {"Last-Event-ID": "3"}
        again = await history(site.acme, run_id, after, text=True)
        assert [frame for frame in again if "id" in frame] == plain[3:]
        assert answer_in([so_far, *again]) == replies[1]
        assert refusal(await site.acme.get(f"{at}?text=maybe")) == (422, "text")


async def test_the_text_adds_up_across_a_decision_and_for_another_supervisors_run(tmp_path):
    model = ScriptedModel([Reply("I will ask.", calls=[("send", {"text": "hi"})]), "Sent."])
    setup = {"isolation": "task", "journal": tmp_path / "journal.db"}
    slow = ScriptedModel(["From afar."], latency=0.1)
    async with serving(model, tmp_path) as site, Supervisor(client=slow.client(), **setup) as other:
        told = await history(site.acme, run_id := await start(site.acme), text=True)
        assert answer_in(told) == (await reaches(site.acme, run_id, "waiting"))["result"]["answer"]
        await site.acme.post(f"/approvals/{run_id}-1", json={"approved": True})
        await reaches(site.acme, run_id, "completed")
        assert answer_in(await history(site.acme, run_id, text=True)) == "Sent."

        run = await other.start("Go.", tenant="acme", plan=False, verify=False)
        assert answer_in(await history(site.acme, run.id, text=True)) == "From afar."


async def test_a_tenant_may_be_named_by_an_address(tmp_path):
    name = "Ann.Lee+x@example.com"

    @tool(effect="irreversible")
    def whoami(context: ToolContext) -> str:
        """Say who is asking."""
        return context.tenant

    model = ScriptedModel([call("whoami"), "Done."])
    async with serving(model, tmp_path, tools=[whoami]) as site:
        await site.supervisor.tenants.set(name, usd=5)
        async with client(site.url, await site.supervisor.journal.tokens.create(name)) as ann:
            [asked] = (await reaches(ann, run_id := await start(ann), "waiting"))["approvals"]
            await ann.post(f"/approvals/{asked['id']}", json={"approved": True})
            await reaches(ann, run_id, "completed")
            run = await reaches(ann, await start(ann, follows=run_id), "completed")
            tenant = (await ann.get("/tenant")).json()
    assert run["tenant"] == tenant["name"] == model.requests[-1].results[0]["data"] == name
    assert tenant["spent_usd"] == model.usd
