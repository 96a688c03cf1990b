import json
import re
import socket
from datetime import UTC, datetime

import anthropic
import pytest

from outlay import Budget, UsageError, events
from outlay.money import caps
from outlay.service.public_text import public, public_text
from outlay.testing import Reply, ScriptedModel, call
from support.service_rig import history, reaches, refusal, serving, start

pytestmark = pytest.mark.slow

FOREIGN = re.compile(r"--\w|outlay \w|`(int|str|float|bool|bytes)\b|\w=|/tmp|ANTHROPIC|codec|Error")
BAD_STARTS = [
    ({"task": 7}, "task", "text of 1 to 1,000,000 characters"),
    ({"task": " "}, "task", "empty"),
    ({"plan": "yes"}, "plan", "true or false"),
    ({"follows": 1}, "follows", "text"),
    ({"model": "x"}, "model", "task, budget, plan, follows, attachments"),
    ({"budget": 1}, "budget", "usd, tokens, steps, tool_calls, deadline"),
    ({"budget": {"usd": "0,05"}}, "budget.usd", "a number above 0"),
    ({"budget": {"usd": 1e12}}, "budget.usd", "maximum of $5.0000."),
    ({"budget": {"usd": 1e-12}}, "budget.usd", "at least $0.0"),
    ({"budget": {"tokens": 1}}, "budget.tokens", "at least"),
    ({"budget": {"steps": 1.5}}, "budget.steps", "a whole number, 1 or more"),
    ({"budget": {"steps": 10**30}}, "budget.steps", "maximum"),
    ({"attachments": {}}, "attachments", "a list of at most"),
    ({"attachments": [{"name": "a"}]}, "attachments[0].data", "required"),
    ({"attachments": [{"name": "a", "data": "?"}]}, "attachments[0].data", "base64"),
    ({"attachments": [{"name": "a", "data": "AAAA"}]}, "attachments", "not a picture"),
]
BAD_QUERIES = [
    ("/runs?limit=x", "limit", "a whole number from 1 to 1,000"),
    ("/runs?status=waiting,done", "status[1]", "one of cancelled, completed"),
    ("/runs?before=nan", "before", "a number"),
    ("/usage?format=xml", "format", "one of csv, json"),
    ("/usage?by=colour", "by", "tenant, model, day or month"),
    ("/usage?since=May", "since", "a date"),
]


def says(response, status, field, words):
    assert refusal(response) == (status, field), response.text
    assert words in response.json()["error"] and not FOREIGN.search(response.text), response.text


async def test_errors_speak_of_the_request_while_python_keeps_its_hints(tmp_path, caplog):
    async with serving(ScriptedModel([call("send", text="hi"), "Sent."]), tmp_path) as site:
        post, supervisor = site.acme.post, site.supervisor
        for fields, field, words in BAD_STARTS:
            says(await post("/runs", json={"task": "Go."} | fields), 422, field, words)
        for path, field, words in BAD_QUERIES:
            says(await site.acme.get(path), 422, field, words)
        for body in (b"[]", b"\xff", b"{", b"9" * 5_000):
            says(await post("/runs", content=body), 422, "body", "The body")
        huge = b'{"task": "Go.", "budget": {"usd": 1e999}}'
        says(await post("/runs", content=huge), 422, "budget.usd", "maximum of $5.0000.")
        key = {"Idempotency-Key": "k" * 256}
        says(await post("/runs", json={"task": "Go."}, headers=key), 422, *key, "1 to 255")
        with pytest.raises(UsageError, match="give at least --usd"):
            await supervisor.start("Go.", Budget(usd=1e-6))

        await reaches(site.acme, run := await start(site.acme), "waiting")
        says(await post(f"/approvals/{run}-9", json={"approved": True}), 409, None, "No request")
        says(await post(f"/runs/{run}/cancel", json={"worker": "x in /a"}), 422, "worker", "/a")
        less = {"budget": {"usd": 1e-6}}
        says(await post(f"/runs/{run}/resume", json=less), 422, "budget.usd", "the run has used")

        def check(answer):
            return True

        folder = tmp_path / "work/acme"
        checked = (await supervisor.run("Go.", tenant="acme", dir=folder, checks=[check])).run_id
        says(await post(f"/runs/{checked}/resume"), 409, None, "tells the operator")
        assert "checks=" in caplog.text

        await supervisor.tenants.adopt("acme", "nats://10.0.0.7:4222")
        says(await post("/runs", json={"task": "Go."}), 503, None, "tells the operator")
        assert "--nats" in caplog.text
        await supervisor.tenants.set("acme", usd=9, runs_per_minute=1)
        says(await post("/runs", json={"task": "Go."}), 429, None, "new runs a minute (1)")
        refused = await post("/v1/messages", json={"model": 1, "max_tokens": 1, "messages": []})
        assert "`string`, got `integer`" in refused.text


async def test_a_result_has_no_hints_for_the_terminal(tmp_path):
    async with serving(ScriptedModel([Reply(status=401)]), tmp_path) as site:
        run = await reaches(site.acme, run_id := await start(site.acme), "failed")
        assert run["result"]["error"].endswith(": tell the server's operator.")
        assert run["result"]["resume_command"] == f"POST /runs/{run_id}/resume"
        view = (await site.acme.get(f"/runs/{run_id}/view")).text
        assert "ANTHROPIC" not in json.dumps(run) + view
        assert "ANTHROPIC_API_KEY" in (await site.supervisor.journal.result(run_id)).error


async def test_nor_has_the_text_that_was_streamed(tmp_path):
    async with serving(ScriptedModel([Reply(status=401, delay=0.2)]), tmp_path) as site:
        told = str(await history(site.acme, await start(site.acme), text=True))
    assert ("tell the server's operator" in told, "ANTHROPIC" in told) == (True, False)


async def test_no_event_names_the_models_address_and_a_list_has_only_the_start_of_a_task(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        client = anthropic.AsyncAnthropic(base_url=url, api_key="none")
        async with serving(ScriptedModel(), tmp_path, client=client) as site:
            run_id = await start(site.acme, task := "Go. " * 999 + "Now.", budget={"deadline": 0.3})
            assert (await reaches(site.acme, run_id, "partial"))["task"] == task
            assert (await site.acme.get("/runs?q=now")).json()[0]["task"] == task[:1_000]
            for part in ("", "/view", "/events"):
                told = (await site.acme.get(f"/runs/{run_id}{part}")).text
                assert "Can't reach the model's server" in told
                assert not re.search(r"127\.0|ANTHROPIC|\wError", told)


def test_stored_messages_lose_what_is_the_operators():
    ask = ": tell the server's operator."
    for stored, told in {
        "Outlay failed: KeyError('x')": f"Outlay failed{ask}",
        "The journal at /srv/a b/j.db can't be used (full): mend it.": f"Storage failed{ask}",
        "The shared caps at nats://h:1 are out of reach (give --nats).": (
            "The tenants' caps are out of reach."
        ),
        "Can't reach http://10.0.0.7/ (refused): check the network and ANTHROPIC_BASE_URL.": (
            f"Can't reach the model's server{ask}"
        ),
        "It can't be snapshotted ([Errno 28] No space: '/srv/x'), so no.": (
            "It can't be snapshotted (No space), so no."
        ),
        "The connection broke: ReadError('')": "The connection broke.",
        "The check `pytest --ff` exited with 1.": "The check `pytest --ff` exited with 1.",
    }.items():
        assert public_text(stored) == told
    error = "No pip in /opt. This may help: --expose network --expose env:A"
    ended = public(events.WorkerEnded("a", "partial", "blocked", f"So far.\n{error}", error))
    assert ended.error == "No pip in /opt. The operator could let it reach: network, env:A"
    assert ended.answer == f"So far.\n{ended.error}"


async def test_a_resume_that_can_get_no_further_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(caps, "today", lambda: "2027-12-31")
    script = [*(call("wait", seconds=n / 1e6) for n in range(5)), "Done."]
    async with serving(ScriptedModel(script), tmp_path, Budget(usd=5, tool_calls=3)) as site:

        async def resumed(run_id, **budget):
            response = await site.acme.post(f"/runs/{run_id}/resume", json={"budget": budget})
            assert response.status_code == 200
            return response.json()["advice"], (await reaches(site.acme, run_id, "partial"))[
                "advice"
            ]

        run_id = await start(site.acme, "Count sheep.", budget={"tool_calls": 2})
        advice = (await reaches(site.acme, run_id, "partial"))["advice"]
        assert (advice["budget"], advice["needs_operator"]) == ({"tool_calls": 3}, False)
        assert (await resumed(run_id))[0] == advice
        at_once, later = await resumed(run_id, **advice["budget"])
        assert at_once in (None, later) and (later["budget"], later["needs_operator"]) == (
            None,
            True,
        )
        assert "maximum for a run is 3 tool calls" in later["message"]

        await site.supervisor.tenants.set("acme", usd=0, per="month")
        new_year = datetime(2028, 1, 1, tzinfo=UTC).timestamp()
        assert (await site.acme.get("/tenant")).json()["resets_at"] == new_year
        await reaches(site.acme, capped := await start(site.acme, "Count goats."), "partial")
        for advice in await resumed(capped, usd=2):
            assert (advice["budget"], advice["resets_at"]) == (None, new_year)
            assert "operator can raise the cap, which resets on 2028-01-01" in advice["message"]
        await site.supervisor.tenants.set("acme", usd=50, per="day")
        assert (await site.acme.get(f"/runs/{capped}")).json()["advice"] is None
        assert (await site.acme.get("/tenant")).json()["resets_at"] == new_year

        for query, found in {
            "status=partial,queued&q=SHEEP": [run_id],
            "status=waiting": [],
            "q=count": [capped, run_id],
        }.items():
            assert [
                each["run_id"] for each in (await site.acme.get(f"/runs?{query}")).json()
            ] == found


async def test_a_queued_run_cannot_be_followed_yet(tmp_path):
    async with serving(ScriptedModel([call("wait")]), tmp_path, max_runs=1) as site:
        await reaches(site.acme, await start(site.acme), "running")
        await reaches(site.acme, queued := await start(site.acme), "queued")
        followed = await site.acme.post("/runs", json={"task": "And?", "follows": queued})
        says(followed, 409, None, "wait for it")
        assert (await site.acme.get(f"/runs/{queued}/files")).json() == []
