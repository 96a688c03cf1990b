"""Instructions, and the kinds of worker that an application names."""

import pytest

from outlay import Agent, Plan, Subtask, UsageError
from outlay.testing import ScriptedModel, call
from support.rig import by_part, part, requests_of, run, supervising

pytestmark = pytest.mark.virtual_time
HAIKU = "claude-haiku-5-5"
AGENTS = {"reader": Agent("Reads pages.", "READ CLOSELY", HAIKU, "low", ["lookup"])}


async def test_instructions_are_cached_in_every_system_prompt():
    model = ScriptedModel(plan=[part("a"), part("b")])
    await run(model, plan=True, verify=True, instructions="Answer in French.")
    assert len(model.requests) == 5
    for [system] in (request.body["system"] for request in model.requests):
        assert system["text"].endswith("Answer in French.") and system["cache_control"]


async def test_the_planner_picks_by_description_and_price_and_is_told_of_a_wrong_name():
    plans = [[part("a", agent="raeder")], [part("a", agent="reader"), part("b")]]

    def script(request):
        if "submit_plan" in request.tools:
            return call("submit_plan", subtasks=plans[request.turn])
        return None

    model = ScriptedModel(script)
    result = await run(model, plan=True, agents=AGENTS, effort="high", instructions="FOR ALL")
    assert "- reader: Reads pages. Tools: lookup. $" in model.requests[0].opening
    assert "- with no agent: Any work. $2 in, $10 out." in model.requests[0].opening
    assert "the agents are reader" in str(model.requests[1].last_results)
    [a], [b] = requests_of(model, "a"), requests_of(model, "b")
    assert (a.model, a.tools, a.body["output_config"]) == (HAIKU, ["lookup"], {"effort": "low"})
    assert a.body["system"][0]["text"].endswith("FOR ALL\n\nREAD CLOSELY")
    assert "READ" not in str(b.body["system"]) and b.body["output_config"] == {"effort": "high"}
    assert [use.worker for use in result.models if use.model == HAIKU] == ["a"]


async def test_with_no_agents_the_model_is_told_nothing_of_them():
    model = ScriptedModel()
    await run(model, plan=True)
    assert "agent" not in str([request.body for request in model.requests])


async def test_a_worker_may_delegate_to_one():
    delegating = [call("delegate", goal="Do part-x.", agent=name) for name in ("nobody", "reader")]
    model = ScriptedModel(by_part(x="Read.") | {"Do the task": [*delegating, "Done."]})
    await run(model, agents=AGENTS)
    assert "- reader: Reads pages." in model.requests[0].opening
    assert model.requests[1].last_results[0]["status"] == "validation_error"
    assert [(each.model, each.tools) for each in requests_of(model, "x")] == [(HAIKU, ["lookup"])]


async def test_neither_a_child_nor_a_repair_escapes_its_agents_tools():
    agents = {"boss": Agent("Delegates.", tools=["lookup", "delegate"])}
    script = by_part(a=[call("delegate", goal="Do part-x."), "Wrong."], x="Read.")
    model, plan = (
        ScriptedModel(script, verdicts=["No."]),
        Plan([Subtask("a", "Do part-a.", agent="boss")]),
    )
    await run(model, agents=agents, plan=plan, verify=True)
    working = [each.tools for each in model.requests if "submit_verdict" not in each.tools]
    assert working == [["lookup", "delegate"]] * 4


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"agents": {"a": Agent("")}}, "needs a description"),
        ({"agents": {"a": Agent("A.", tools=["fetch"])}}, "has 'fetch', but the tools are"),
        ({"agents": {"a": Agent("A.", model="unheard-of")}}, "unheard-of"),
        ({"agents": {"a": "Reads."}}, "A bad option"),
        ({"plan": Plan([Subtask("a", "A.", agent="b")])}, "there is no agent 'b'"),
        ({"fallback": "claude-haiku-5-5"}, "fallback"),
        ({"fallback": ["unheard-of"]}, "unheard-of"),
    ],
)
async def test_mistakes_are_refused_before_spending(options, said):
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match=said):
            await supervisor.run("Do it.", **options)
