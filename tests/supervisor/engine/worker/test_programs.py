"""Agents with a command: outside programs that take a subtask."""

import anyio
import pytest

from outlay import Agent, Budget, Plan, Subtask, UsageError
from outlay.testing import Reply, ScriptedModel, call
from outlay_workers.builtins import write_file
from support.command import alive, wait_until
from support.plain_agent import COMMAND
from support.rig import (
    assert_sound,
    by_part,
    ended,
    job,
    of_type,
    part,
    picture,
    requests_of,
    run,
    run_with_events,
    runaway,
    supervising,
    until,
)

pytestmark = pytest.mark.slow

CODER = {"coder": Agent("Codes.", command=COMMAND)}
WHOLE = Plan([Subtask("a", "Do part-a.", agent="coder")])


def shell(script, **fields):
    return {"coder": Agent("Codes.", command=["sh", "-c", script, "sh", "{goal}"], **fields)}


async def test_budget_moves_between_programs_and_a_runaway_starves_none(tmp_path):
    scripts = by_part(a=job(1, "a"), b=job(6, "b", thinking=600), c=runaway("c", thinking=1_500))
    plan = [part("a", agent="coder", weight=4), part("b", "a", agent="coder", weight=0.5)]
    model = ScriptedModel(scripts, plan=[*plan, part("c", agent="coder")])
    result = await run(model, Budget(usd=0.6), agents=CODER, plan=True, dir=tmp_path)
    a, b, c = result.subtasks
    assert [(s.answer, s.status) for s in (a, b)] == [(f"answer {n}", "completed") for n in "ab"]
    assert a.reclaimed.usd and b.borrowed.usd and b.spent.usd > b.allocated.usd
    assert ended(c) == ("partial", "usd") and c.spent.usd > c.allocated.usd
    assert "answer a" in requests_of(model, "b")[0].opening
    assert "coder: Codes. An outside program" in model.requests[0].opening


async def test_one_that_has_waited_for_money_waits_for_a_slot_too(tmp_path):
    scripts = by_part(a=job(6, "a", thinking=900), b=job(6, "b", thinking=900))
    large = Subtask("c", "Do part-c.")
    plan = Plan([Subtask(n, f"Do part-{n}.", 0.01, agent="coder") for n in "ab"] + [large])
    model = ScriptedModel(scripts, latency=0.01)
    options = {"agents": CODER, "workers": 1, "plan": plan, "dir": tmp_path}
    _, history = await run_with_events(model, Budget(usd=1), **options)
    calls = [e.type for e in history if e.type in ("model_called", "model_replied")]
    assert calls == ["model_called", "model_replied"] * model.calls
    assert "budget" in [event.on for event in of_type(history, "waiting")]


async def test_a_long_brief_goes_on_in_stdin_and_a_failure_says_why(tmp_path):
    goal = "\N{GRINNING FACE}" * 40_000 + " $(touch ran) THE END"
    agents = shell('printf %s "$1" > argument; cat > rest; echo No luck. >&2; exit 9')
    plan = Plan([Subtask("a", goal, agent="coder")])
    async with supervising(model := ScriptedModel(), agents=agents, dir=tmp_path) as supervisor:
        attached = [("notes.txt", b"Some notes."), ("plan.png", picture())]
        result = await supervisor.run("Go.", plan=plan, attachments=attached)
    argument, _, told = (tmp_path / "argument").read_text().rpartition("\n")
    brief = argument + (tmp_path / "rest").read_text()
    assert goal in brief and "standard input" in told
    assert "Some notes." in brief and "plan.png\n\n[A picture" in brief
    assert (result.status, result.error) == ("failed", "It exited with status 9. No luck.")
    assert (result.changed_files, model.usd) == (["argument", "rest"], 0)


async def test_it_is_run_again_to_hear_an_instruction_or_a_rejection(tmp_path):
    hang = call("sh", script="sleep 600 & echo $! > pid; wait")

    def script(request):
        return "Short." if "Be brief." in request.opening else hang

    model = ScriptedModel({"Do part-a.": script}, verdicts=["Too curt.", True])
    async with supervising(model, agents=CODER, plan=WHOLE, verify=True, dir=tmp_path) as boss:
        handle = await boss.start("Do part-a.", budget := Budget(usd=1))
        await until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        handle.steer("Be brief.", interrupt=True)
        result = await handle.result()
        await assert_sound(boss, model, result, budget)
    assert (result.answer, result.verified, result.warnings) == ("Short.", True, [])
    _, _, repair = requests_of(model, "a")
    assert "Too curt." in repair.opening and "sh" in repair.tools
    assert not alive([(tmp_path / "pid").read_text()])


async def test_one_that_keeps_breaking_a_rule_is_not_run_for_ever(tmp_path):
    agents = shell("echo run >> log; touch secret.$$; echo Done.")
    options = {"deny": ["write_file:secret.*"], "tools": [write_file], "dir": tmp_path}
    with anyio.fail_after(10):
        result = await run(model := ScriptedModel(), agents=agents, plan=WHOLE, **options)
    assert (result.status, result.changed_files, model.usd) == ("completed", ["log"], 0)
    assert (tmp_path / "log").read_text() == "run\n" * 2


async def test_what_it_printed_outlasts_its_deadline(tmp_path):
    agents, model = shell("echo Half done.; exec sleep 600"), ScriptedModel()
    result = await run(model, Budget(deadline=0.7), agents=agents, plan=WHOLE, dir=tmp_path)
    assert ended(result) == ("partial", "deadline") and "Half done." in result.answer
    assert model.usd == 0


async def test_a_worker_delegates_to_it_unless_its_own_tools_are_limited(tmp_path):
    script = [call("delegate", goal="Fix it.", agent="coder"), "Finished."]
    plan = Plan([Subtask("a", "Do part-a."), Subtask("b", "Do part-b.", tools=["delegate"])])
    model = ScriptedModel(by_part(a=script, b=script))
    options = {"agents": shell('echo "$1" | head -1'), "delegate": True, "dir": tmp_path}
    result = await run(model, plan=plan, **options)
    [free], [limited] = (requests_of(model, name)[1].last_results for name in "ab")
    assert free["data"] == "Your goal: Fix it."
    assert "can't keep to a list of tools" in limited["error_message"]
    assert [warning.partition(":")[0] for warning in result.warnings] == ["a/1"]


async def test_it_is_withheld_from_tenants_who_are_not_named_and_from_wary_runs(tmp_path):
    model, agents = ScriptedModel(), shell("echo Ran.", tenants=["acme"])
    async with supervising(model, agents=agents, dir=tmp_path) as supervisor:
        for name in ("acme", "globex"):
            await supervisor.tenants.set(name)
        for options in ({"tenant": "globex"}, {"autonomy": "read"}, {"autonomy": "ask"}):
            with pytest.raises(UsageError, match="can't use the agent coder"):
                await supervisor.run("Go.", plan=WHOLE, **options)
        limited = Plan([Subtask("a", "Go.", tools=["lookup"], agent="coder")])
        with pytest.raises(UsageError, match="can't keep to a list of tools"):
            await supervisor.run("Go.", plan=limited)
        assert (await supervisor.run("Go.", plan=WHOLE, tenant="acme")).answer == "Ran."
        assert model.usd == 0
        await supervisor.run("Go.", plan=True, tenant="globex")
    assert "coder" not in str(model.requests[0].body)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"command": "claude -p"}, "is a list"),
        ({"command": []}, "is a list"),
        ({"command": 5}, "is a list"),
        ({"command": ["sh", "-c", "claude -p '{goal}'"]}, "whole argument"),
        ({"command": ["claude"], "tools": []}, "its own model"),
        ({"command": ["claude"], "tenants": "acme"}, "list of names"),
        ({"tenants": ["acme"]}, "with a command"),
    ],
)
def test_a_bad_definition_is_refused(fields, why):
    with pytest.raises(UsageError, match=why):
        Agent("Codes.", **fields)


def test_a_bad_definition_in_a_file_is_named(outlay):
    (outlay.workspace / "my.toml").write_text('[agents.coder]\ndescription = "a"\ncommand = "b c"')
    code, _, err = outlay("run", "Go.", "--config", "my.toml")
    assert code == 2 and "my.toml: [agents.coder]: Expected `array" in err


def test_from_a_file_it_dies_with_outlay_and_goes_on_after_a_resume(outlay, tmp_path):
    def script(request):
        if "You have already worked on this" in request.opening:
            return "Finished."
        write = call("sh", script="echo $PPID > pid")
        return Reply("Too late.", delay=600) if request.turn else write

    model = outlay.serve(ScriptedModel(by_part(a=script)))
    config = tmp_path / "outlay.toml"
    (tmp_path / "python").symlink_to(COMMAND[0])
    beside = ["./python", *COMMAND[1:]]
    config.write_text(f"[agents.coder]\ndescription = 'Codes.'\ncommand = {beside}")
    plan = tmp_path / "plan.json"
    plan.write_text('{"subtasks": [{"id": "a", "goal": "Do part-a.", "agent": "coder"}]}')
    flags = "--config", config, "--plan", plan, "--no-verify", "--usd", 0.5
    process = outlay.start("run", "Go.", *flags)
    wait_until(lambda: len(model.requests) == 2)
    process.kill()
    wait_until(lambda: not alive(outlay.lines("pid")))
    result = outlay("resume", outlay("runs", "--json").json[0]["run_id"], "--json").json
    assert (result["answer"], result["changed_files"]) == ("Finished.", ["pid"])
    assert model.usd <= result["spent"]["usd"] <= 0.5 and result["spent"]["unconfirmed_usd"]
    assert outlay("undo").code == 0 and not outlay.lines("pid")
