import io
import json
import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest
from PIL import Image

from outlay.testing import Reply, ScriptedModel, call
from support.forking import Forked
from support.service_rig import client, listening

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def in_place_of_claude(monkeypatch, tmp_path):
    def serve(model):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", stack.enter_context(model.serve()))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
        return model

    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield serve


def output_of(script):
    ran = Forked.run(EXAMPLES / script)
    assert ran.returncode == 0, ran.err
    return ran.out


def test_the_hotel_search_shows_each_kind_of_result():
    *results, answer = output_of("hotel_search.py").split("\n\n")
    invalid, empty, limited, found = map(json.loads, results)
    assert invalid["errors"] == {"check_out": "must be after check_in"}
    assert (empty["status"], empty["total_matches"]) == ("success", 0)
    assert (limited["error_type"], limited["retry_after_ms"]) == ("rate_limit", 1_000)
    assert found["total_matches"] == 1
    assert answer.startswith("Hotel(name='Old Tram Inn'")


async def chat(http, message, files=None, **fields):
    response = await http.post("/chat", data={"message": message, **fields}, files=files)
    assert response.status_code == 200, response.text
    *pieces, ending = map(json.loads, response.text.splitlines())
    text = ""
    for piece in pieces:
        text = "" if "clear" in piece else text + piece["text"]
    return text, ending["run_id"], ending["stop_reason"]


async def test_the_support_agent_serves_each_customer_apart(in_place_of_claude):
    looks = [("look_up_order", {"number": 3}), *(("track_parcel", {"number": n}) for n in (3, 1))]
    script = [Reply("Let me look.", calls=looks), call("refund", number=1, usd=40), "Refunded."]
    script += [call("refund", number=2, usd=600), "The oven too."]
    model = in_place_of_claude(ScriptedModel(script))
    shop = runpy.run_path(str(EXAMPLES / "support_agent.py"))
    orders, supervisor = shop["ORDERS"], shop["supervisor"]
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    async with (
        listening(shop["app"]) as url,
        client(url, "ann-token") as ann,
        client(url, "bob-token") as bob,
    ):
        text, first, _ = await chat(ann, "It broke.", {"screenshot": ("a.png", picture.getvalue())})
        assert (text, [*orders[1].refunds.values()]) == ("Refunded.", [40])
        assert "kitchen shop" in str(model.requests[0].body["system"])
        assert "image" in [block["type"] for block in model.requests[0].messages[0]["content"]]
        errors = [result.get("error_type") for result in model.requests[1].last_results]
        assert errors == ["not_found", "not_found", None]
        tenant = await supervisor.tenants.get("ann@example.com")
        assert (tenant.per, tenant.spent_usd) == ("month", pytest.approx(model.usd + 0.02))

        _, second, reason = await chat(ann, "And the oven.", follows=first)
        [approval] = (await ann.get("/approvals")).json()
        assert (reason, (await bob.get("/approvals")).json()) == ("approval", {})
        refused = (
            await bob.post("/chat", data={"message": "Go on.", "follows": first}),
            await bob.post(f"/approvals/{approval}", json={"approved": True}),
            await bob.get(f"/chat/{first}"),
        )
        assert [response.status_code for response in refused] == [404, 409, 404]
        assert not orders[2].refunds
        await ann.post(f"/approvals/{approval}", json={"approved": True})
        with anyio.fail_after(30):
            while (reply := (await ann.get(f"/chat/{second}")).json())["status"] != "completed":
                await anyio.sleep(0.02)
        assert (reply["answer"], [*orders[2].refunds.values()]) == ("The oven too.", [600])

        await supervisor.tenants.set("bob@example.com", usd=0)
        assert (await chat(bob, "Hello."))[2] == "tenant"
    assert not model.refused


def test_the_research_is_read_cheaply_and_then_written(in_place_of_claude):
    plan = [{"id": "read", "goal": "Read up", "agent": "reader"}]
    plan.append({"id": "write", "goal": "Write up", "agent": "writer", "after": ["read"]})
    script = {"Read up": [call("fetch", page="grants"), "30% off."], "Write up": ["A heat pump."]}
    model = in_place_of_claude(ScriptedModel(script, plan=plan))
    answer, _, uses = output_of("research.py").rpartition("\n\n")
    models = dict(line.split()[:2] for line in uses.splitlines())
    assert "A heat pump." in answer
    assert models["read"] == "claude-haiku-4-5" != models["write"]
    assert any("A grant pays" in str(request.results) for request in model.requests)
    assert not model.refused


def test_the_tickets_are_labelled_and_paid_for_once(in_place_of_claude, capsys):
    topics = {"charged twice": "billing", "crashes": "bug", "dark mode": "idea"}
    script = {k: json.dumps({"topic": v, "urgent": v == "billing"}) for k, v in topics.items()}
    model = in_place_of_claude(ScriptedModel(script))
    for _ in range(2):
        runpy.run_path(str(EXAMPLES / "label_tickets.py"), run_name="__main__")
        *labels, total = capsys.readouterr().out.splitlines()
        assert [line.split()[0] for line in labels] == [*topics.values()]
        assert (model.calls, total) == (3, f"${model.usd:.4f} in all")


def test_failing_tests_are_fixed_unattended_with_no_other_flag(outlay, monkeypatch):
    """The README's first real run."""
    (outlay.workspace / "invoice.py").write_text("TOTAL = 2 - 3\n")
    test = "from invoice import TOTAL\n\n\ndef test_total():\n    assert TOTAL == 5\n"
    (outlay.workspace / "test_invoice.py").write_text(test)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # This project's are slow to load.
    check, read = call("shell", command="pytest -q"), call("read_file", path="invoice.py")
    edit = call("edit_file", path="invoice.py", old="2 - 3", new="sum([2, 3])")
    plan = [{"id": "fix", "goal": "Make the failing test pass."}]
    model = outlay.serve(ScriptedModel([check, read, edit, check, "Fixed."], plan=plan))
    ran = outlay("run", "fix the failing tests", "--usd", "5", "--check", "pytest -q")
    assert (ran.code, "pytest -q: the answer passes" in ran.err) == (0, True)
    before, _, _, after = model.requests[-2].results
    assert (before["data"]["exit_code"], after["data"]["exit_code"]) == (1, 0)
