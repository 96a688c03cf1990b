"""`context.client`: a tool's own model calls, which its worker pays for."""

import anyio
import httpx2
import pytest

from outlay import Budget, ToolContext, tool
from outlay.testing import Reply, ScriptedModel, call
from support import cluster_rig
from support.calling_tools import ask, ask_here, ask_later, loads_the_sdk
from support.outside import converse
from support.rig import job, run, runaway, supervising

pytestmark = pytest.mark.slow


@tool(effect="read")
async def research(context: ToolContext, topic: str = "Inner.") -> str:
    """Have an agent look into it."""
    return (await converse(context.client, topic))[-1]["content"][-1]["text"][:200]


def results_of(model):
    return [each.get("data") or each["error_message"] for each in model.requests[-1].results]


async def test_any_kind_of_tool_has_one_and_its_token_dies_with_the_call():
    clients = []

    @tool(effect="read")
    async def keep(context: ToolContext) -> str:
        clients.append(context.client)
        return "Kept."

    @tool(effect="read")
    async def reuse() -> int:
        headers, url = {"x-api-key": clients[0].api_key}, clients[0].base_url.join("v1/models")
        async with httpx2.AsyncClient(trust_env=False) as http:
            return (await http.get(url, headers=headers)).status_code

    tools = [ask, ask_later, ask_here, keep, reuse]
    together = Reply(calls=[(each.name, {}) for each in tools[:4]])
    model = ScriptedModel({"Inner.": ["Hello."], "task": [together, call("reuse"), "Done."]})
    result = await run(model, tools=tools)
    assert results_of(model) == ["Hello.", "Hello.", "Hello.", "Kept.", 401]
    assert result.subtasks[0].spent.usd == pytest.approx(model.usd) and model.calls == 6


async def test_an_agent_that_is_stuck_in_one_tool_does_not_stop_that_in_another():
    both = Reply(calls=[("research", {"topic": "Circle."}), ("research", {})])
    scripts = {"Circle.": [call("lookup", query="same")], "Inner.": job(8), "task": [both, "Done."]}
    await run(model := ScriptedModel(scripts), tools=[research])
    stuck, sound = results_of(model)
    assert "Circle." in stuck and sound == "answer k"


async def test_an_agent_in_a_tool_stops_at_the_cap_and_the_run_still_answers():
    model = ScriptedModel({"Inner.": runaway(thinking=500), "task": [call("research"), "Found."]})
    result = await run(model, Budget(usd=0.1), tools=[research])
    assert result.answer == "Found." and 0.05 < model.usd <= 0.1
    assert not model.requests[-2].may_call, "the agent had no wrap-up"


@pytest.mark.parametrize("inner", [job(12, thinking=3_000), [Reply("answer k", thinking=15_000)]])
async def test_in_a_batch_it_gets_a_larger_slice_rather_than_stop_short(inner):
    def outer(request):
        return request.results[0]["data"] if request.results else call("research")

    model = ScriptedModel({"Inner.": inner, "Large": outer, "Small": "Done."})
    async with supervising(model, [research]) as supervisor:
        tasks = ["Large", *(f"Small {n}" for n in range(19))]
        results = await supervisor.map(tasks, Budget(usd=2), progress=False)
    assert [result.answer for result in results] == ["answer k", *["Done."] * 19]
    assert sum(result.spent.usd for result in results) == pytest.approx(model.usd)


async def test_a_call_that_outlasts_its_tool_is_charged(monkeypatch):
    monkeypatch.setattr("outlay.engine.outside.tab._LINGER_SECONDS", 0.01)

    @tool(effect="read", timeout=0.2)
    async def slow(context: ToolContext) -> str:
        return str(await converse(context.client, "Inner."))

    model = ScriptedModel({"Inner.": [Reply("Late.", delay=600)], "task": [call("slow"), "Done."]})
    with anyio.fail_after(10):
        result = await run(model, tools=[slow])
    assert model.requests[-1].last_results[0]["error_type"] == "timeout"
    assert result.answer == "Done." and result.spent.unconfirmed_usd and model.calls == 3


async def test_a_process_loads_the_sdk_only_when_it_is_asked_for():
    script = [call("loads_the_sdk"), call("ask"), "Done."]
    model = ScriptedModel({"Inner.": ["Hello."], "task": script})
    result = await run(model, tools=[ask, loads_the_sdk], isolation="process")
    assert results_of(model) == ["no", "Hello."] and result.spent.usd == pytest.approx(model.usd)


async def test_on_another_host_a_tool_is_told_to_stay_with_its_supervisor(server, tmp_path):
    script = [Reply(calls=[("ask", {}), ("ask_here", {})]), "Done."]
    model = ScriptedModel({"Inner.": ["Hello."], "task": script})
    async with (
        cluster_rig.hosting(server.url, tmp_path, [ask]),
        cluster_rig.supervising(model, server.url, tmp_path, [ask, ask_here]) as supervisor,
    ):
        result = await supervisor.run("Do the task.")
    there, here = results_of(model)
    assert "give the tool host=True" in there and here == "Hello."
    assert result.spent.usd == pytest.approx(model.usd)
