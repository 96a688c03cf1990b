import re
import sys

import pytest

from outlay import BUILTIN_TOOLS, FILE_TOOLS, Budget, Decision, Plan, Subtask, Supervisor
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    part,
    requests_of,
    run,
    run_with_events,
    supervising,
    until,
)

pytestmark = pytest.mark.virtual_time


def offering(model, tool):
    return [request for request in model.requests if tool in request.tools]


async def test_it_is_on_by_default_with_a_fresh_context():
    model = ScriptedModel([call("delegate", goal="PRIVATE"), "the claim"])
    setup = {"client": model.client(), "isolation": "task", "journal": ":memory:"}
    async with Supervisor(**setup) as supervisor:
        result = await supervisor.run("Do the task.", plan=False, deny=["delegate:*"])
    (verifier,) = offering(model, "submit_verdict")
    assert (result.verified, result.spent.usd) == (True, pytest.approx(model.usd))
    assert "Do the task." in verifier.opening
    assert "the claim" in verifier.opening
    assert "PRIVATE" not in str(verifier.body)


async def test_with_no_check_verified_is_null():
    assert (await run(ScriptedModel())).verified is None
    unaffordable = await run(ScriptedModel(), Budget(steps=1), verify=True)
    assert (unaffordable.status, unaffordable.verified) == ("completed", None)


async def test_a_rejected_answer_is_repaired_twice_at_most():
    model = ScriptedModel(verdicts=["wrong 1", "wrong 2", "wrong 3", True])
    result = await run(model, verify=True)
    assert (*ended(result), result.verified, model.calls) == ("partial", "unverified", False, 6)
    assert "wrong 2" in offering(model, "delegate")[-1].opening
    assert "wrong 3" in result.answer


async def test_code_checks_judge_first():
    async def mentions_the_total(answer):
        return "42" in answer or "it lacks the total"

    model = ScriptedModel(
        {"Do": lambda r: "It is 42." if "lacks the total" in r.opening else "Some."}
    )
    result = await run(model, verify=True, checks=[mentions_the_total])
    assert (result.answer, result.verified) == ("It is 42.", True)
    assert len(offering(model, "submit_verdict")) == 1


@pytest.mark.parametrize("outcome", [False, None, ZeroDivisionError("no")])
async def test_a_check_that_does_not_say_yes_fails(outcome):
    async def check(answer):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    assert ended(await run(ScriptedModel(), checks=[check])) == ("partial", "unverified")


async def test_only_subtasks_that_others_depend_on_are_verified():
    plan = [part("a", done_when="the list is whole"), part("b", "a"), part("c")]
    model = ScriptedModel(by_part(a=["half", "whole"]), plan=plan, verdicts=["half is missing"])
    result = await run(model, plan=True, verify=True)
    verifiers = offering(model, "submit_verdict")
    assert (result.verified, len(verifiers)) == (True, 3)
    assert "the list is whole" in verifiers[0].opening
    assert "half is missing" in requests_of(model, "a")[1].notes[0]
    assert "\nwhole" in requests_of(model, "b")[0].opening


async def test_nothing_is_built_on_a_claim_that_stays_rejected():
    plan = Plan([Subtask("a", "Do part-a."), Subtask("b", "Do part-b.", after=["a"])])
    model = ScriptedModel(verdicts=["no"] * 3)
    result = await run(model, plan=plan, verify=True)
    assert (*ended(result), result.verified) == ("partial", "unverified", False)
    assert (len(requests_of(model, "a")), requests_of(model, "b")) == (3, [])
    assert not offering(model, "submit_plan")


async def test_the_remainder_is_planned_again():
    plans = iter([[part("a"), part("b", "a"), part("c")], [part("a"), part("d", "a", "c")]])

    def script(request):
        return call("submit_plan", subtasks=next(plans)) if "submit_plan" in request.tools else None

    model = ScriptedModel(script, verdicts=["no"] * 3)
    result = await run(model, plan=True, verify=True)
    assert (*ended(result), result.unfinished) == ("completed", "done", [])
    assert {s.id: s.status for s in result.subtasks} == {
        "a": "failed",
        "b": "failed",
        "c": "completed",
        "a-2": "completed",
        "d": "completed",
    }
    assert "Result of c (completed)" in offering(model, "submit_plan")[1].opening
    assert len(requests_of(model, "c")) == 1


async def test_planning_again_is_bounded():
    model = ScriptedModel(plan=[part("a"), part("b", "a")], verdicts=["no"] * 99)
    assert ended(await run(model, plan=True, verify=True)) == ("partial", "unverified")
    assert len(offering(model, "submit_plan")) == 3


async def test_a_verifier_that_never_decides_is_cut_short():
    def script(request):
        return (
            call("lookup", query=str(request.turn)) if "submit_verdict" in request.tools else None
        )

    model = ScriptedModel(script)
    result = await run(model, verify=True)
    assert (result.status, result.verified, model.calls < 20) == ("completed", None, True)


def after(seconds, *answers):
    return [call("nap", seconds=seconds), *answers]


async def test_subtasks_that_end_together_share_a_verifier():
    verdicts = [call("submit_verdict", passed=False, reason="b is wrong", failed=["b"])]

    def script(request):
        if "submit_verdict" in request.tools:
            return verdicts.pop() if verdicts else None
        for name, seconds in {"a": 1, "b": 20, "c": 500}.items():
            if request.opening.startswith(f"Your goal: Do part-{name}."):
                return after(seconds, f"claim {name}", f"better {name}")[request.turn]
        return None

    model = ScriptedModel(script, plan=[*map(part, "abc"), part("d", "a", "b", "c")])
    result = await run(model, plan=True, verify=True)
    judged = [
        re.findall(r"What was asked of (\w)", r.opening) for r in offering(model, "submit_verdict")
    ]
    assert (judged, result.verified) == ([["a", "b"], ["b"], ["c"], []], True)
    assert [s.answer for s in result.subtasks[:3]] == ["claim a", "better b", "claim c"]
    assert (result.verifying.steps, 0 < result.verifying.usd < result.spent.usd) == (4, True)


async def test_a_claim_is_still_judged_if_the_one_that_hired_its_verifier_is_cancelled():
    def script(request):
        return after(100, None)[request.turn] if "submit_verdict" in request.tools else None

    model = ScriptedModel(script, plan=[part("a"), part("b"), part("c", "a", "b")])
    async with supervising(model, plan=True, verify=True) as supervisor:
        running = await supervisor.start("Do it.", Budget(usd=5))
        await until(lambda: running.state.verifiers)
        running.cancel(hirer := running.state.verifiers[0].job.parent)
        await running.result()
    assert [name for name, v in running.state.verdicts.items() if v.passed] == [
        *{"a", "b"} - {hirer}
    ]


class TestOnRealFiles:
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    async def test_a_file_that_was_claimed_but_never_written_is_caught_and_repaired(self, tmp_path):
        def script(request):
            if "submit_verdict" in request.tools:
                if not request.results:
                    return call("read_file", path="report.md")
                found = request.results[0]["status"] == "success"
                return call("submit_verdict", passed=found, reason="There is no report.md.")
            if "There is no report.md." in request.opening and not request.turn:
                return call("write_file", path="report.md", content="# Report\n")
            return "I wrote report.md."

        model = ScriptedModel(script)
        options = {"tools": FILE_TOOLS, "dir": tmp_path, "verify": True, "isolation": "process"}
        result, history = await run_with_events(model, task="Write report.md.", **options)
        assert [event.passed for event in history if event.type == "checked"] == [False, True]
        assert (result.verified, result.changed_files) == (True, ["report.md"])
        assert (tmp_path / "report.md").read_text() == "# Report\n"
        assert "write_file" not in model.requests[-1].tools
        assert "+# Report" in model.requests[-1].opening

    async def test_changed_tests_are_flagged(self, tmp_path):
        writes = [
            ("write_file", {"path": p, "content": "x\n"}) for p in ("tests/a.py", "latest.py")
        ]
        model = ScriptedModel([Reply(calls=writes), "done"])
        await run(model, tools=FILE_TOOLS, dir=tmp_path, verify=True)
        assert "not weakened: tests/a.py\n" in model.requests[-1].opening

    async def test_a_verifier_sees_only_its_subtasks_changes(self, tmp_path):
        writes = {
            name: [call("write_file", path=name, content=f"by {name}"), "Done."] for name in "ab"
        }
        model = ScriptedModel(by_part(**writes), plan=[part("a"), part("b", "a"), part("c", "b")])
        await run(model, tools=FILE_TOOLS, dir=tmp_path, plan=True, verify=True)
        seen = [re.findall(r"\+by (\w)", r.opening) for r in offering(model, "submit_verdict")]
        assert seen == [["a"], ["b"], ["a", "b"]]

    async def test_a_check_command_has_no_credentials_and_workers_may_run_it(
        self, tmp_path, monkeypatch
    ):
        monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-test-0123456789")
        check = f'test -z "$ANTHROPIC_API_KEY" && {sys.executable} -c "open(\'made\')"'
        fix = [call("write_file", path="made", content="x"), call("shell", command=check), "fixed"]
        model = ScriptedModel(
            {"Do": lambda r: fix[r.turn] if "not accepted" in r.opening else "done"}
        )
        result = await run(model, tools=BUILTIN_TOOLS, dir=tmp_path, checks=[check])
        assert (result.answer, result.verified) == ("fixed", True)
        assert model.requests[-1].last_results[0]["data"]["exit_code"] == 0

    async def test_the_request_for_an_edit_shows_its_diff(self, tmp_path):
        (tmp_path / "a.txt").write_text("one\ntwo\n")
        shown = []

        async def approver(request):
            shown.append(request.description)
            return Decision(True)

        replies = [
            call("read_file", path="a.txt"),
            call("edit_file", path="a.txt", old="two", new="2"),
        ]
        options = {"tools": FILE_TOOLS, "dir": tmp_path, "autonomy": "ask", "approver": approver}
        await run(ScriptedModel([*replies, "done"]), **options)
        assert shown[0].endswith(" one\n-two\n+2\n")
        assert (tmp_path / "a.txt").read_text() == "one\n2\n"
