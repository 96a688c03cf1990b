"""The Messages API, for a tenant's own programs."""

import signal
import time

import anthropic
import anyio
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from outlay import Agent, Budget, Journal, Plan, Subtask, Supervisor
from outlay.concurrency import task_group
from outlay.service import server
from outlay.testing import Reply, ScriptedModel, call
from outlay_protocol.messages import Endpoint
from outlay_workers.clients import async_client
from support import service_rig
from support.outside import MODEL, converse
from support.rig import runaway
from support.service_rig import listening, reaches, serving, start

pytestmark = pytest.mark.slow

HELLO = {"model": MODEL, "max_tokens": 100, "messages": [{"role": "user", "content": "Hello."}]}


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.setattr("outlay.runtime.shared_accounts._LOOK_SECONDS", 0.01)


async def test_a_tenant_needs_a_token_and_a_cap_and_sees_its_spend_by_model(tmp_path):
    async with serving(model := ScriptedModel(), tmp_path) as site:
        assert (await site.nobody.post("/v1/messages", json=HELLO)).status_code == 401
        refused = await site.acme.post("/v1/messages", json=HELLO)
        assert refused.status_code == 403 and "has no cap" in refused.json()["error"]["message"]
        await site.supervisor.tenants.set("acme", usd=0)
        assert (await site.acme.post("/v1/messages", json=HELLO)).status_code == 429
        assert model.usd == 0

        await site.supervisor.tenants.set("acme", usd=1, runs_at_once=1, runs_per_minute=1)
        async with (
            listening(Starlette(routes=[Mount("/api", site.app)])) as url,
            async_client(Endpoint(f"{url}/api", site.tokens["acme"])) as client,
        ):
            await client.messages.create(**HELLO)
            await reaches(site.acme, await start(site.acme), "completed")  # Calls are no run.
            async with client.messages.stream(**HELLO | {"model": "claude-haiku-5-5"}) as stream:
                assert "Hello." in await stream.get_final_text()
            await site.supervisor.journal.tokens.revoke(site.tokens["acme"])
            with pytest.raises(anthropic.AuthenticationError):
                await client.messages.create(**HELLO)

        token = await site.supervisor.journal.tokens.create("acme")
        async with service_rig.client(site.url, token) as acme:
            used = (await acme.get("/usage?by=model")).json()
        assert {row["model"] for row in used} == {MODEL, "claude-haiku-5-5"}
        assert sum(row["usd"] for row in used) == pytest.approx(model.usd)
        assert (await site.globex.get("/usage")).json() == []


async def test_one_user_is_wrapped_up_alone_and_the_cap_holds_until_it_grows(tmp_path, monkeypatch):
    scripts = {"Circle.": [call("lookup", query="same")], "Spend.": runaway(thinking=2_000)}
    async with (
        serving(model := ScriptedModel(scripts), tmp_path) as site,
        async_client(Endpoint(site.url, site.tokens["acme"])) as client,
    ):

        async def spend_it_all():
            with pytest.raises(anthropic.RateLimitError):
                for _ in range(100):
                    await converse(client, "Spend.")
            return model.usd

        await site.supervisor.tenants.set("acme", usd=0.1, per="day")
        await converse(client, "Circle.")
        assert not model.requests[-1].may_call
        await converse(client, "Hello.")
        assert model.requests[-1].may_call
        assert 0.07 < await spend_it_all() <= 0.1
        await site.supervisor.tenants.set("acme", usd=0.2, per="day")
        assert 0.17 < (first_day := await spend_it_all()) <= 0.2
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 86_400)
        assert 0.17 < await spend_it_all() - first_day <= 0.2


async def test_a_command_runs_only_for_the_tenants_that_it_names(tmp_path):
    agents = {"coder": Agent("Codes.", command=["echo", "Ran."], tenants=["acme"])}
    plan = Plan([Subtask("a", "Go.", agent="coder")])
    async with serving(model := ScriptedModel(), tmp_path, agents=agents, plan=plan) as site:
        token = await site.supervisor.journal.tokens.create("default")
        async with service_rig.client(site.url, token) as default:
            for http in (default, site.globex):
                refused = await http.post("/runs", json={"task": "Go."})
                assert "can't use the agent coder" in refused.json()["error"]
        run = await reaches(site.acme, await start(site.acme), "completed")
        assert (run["result"]["answer"], model.usd) == ("Ran.", 0)


async def test_at_shutdown_a_call_may_end_and_nothing_else_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_LAST_RESPONSE_SECONDS", 0.01)
    stopping, tokens = anyio.Event(), []

    async def script(request):
        signal.raise_signal(signal.SIGTERM)
        await stopping.wait()
        assert (await post()).status_code == 503
        return Reply("In time.", delay=0.3)

    async def post():
        async with service_rig.client(url, tokens[0]) as acme:
            return await acme.post("/v1/messages", json=HELLO)

    async def use_it():
        assert "In time." in (await post()).text

    async def on_ready():
        await supervisor.tenants.set("acme", usd=1)
        tokens.append(await supervisor.journal.tokens.create("acme"))
        group.start_soon(use_it)

    model = ScriptedModel(script)
    supervisor = Supervisor(client=model.client(), isolation="task", drain=600)
    terms = {"workspaces": tmp_path, "max_budget": Budget(), "on_stop": stopping.set}
    with server.listen("127.0.0.1", 0) as listener, anyio.fail_after(30):
        url = server.url_of(listener)
        async with task_group() as group:
            await server.serve(supervisor, listener, on_ready=on_ready, **terms)
    async with Journal() as journal:
        assert (await journal.tenants.get("acme")).spent_usd == pytest.approx(model.usd)
