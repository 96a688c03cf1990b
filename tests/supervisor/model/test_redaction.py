"""The key stays out of the journal, by whichever way it comes."""

import os
from pathlib import Path

import pytest

from outlay import Decision, Plan, Subtask, Supervisor, UsageError, tool
from outlay.testing import ScriptedModel, call
from support.command import KEY
from support.rig import recorded


def stored():
    files = Path(os.environ["OUTLAY_HOME"]).rglob("*")
    return b"".join(path.read_bytes() for path in files if path.is_file())


def supervisor_with(model, key, **options):
    client = model.client().with_options(api_key=key)
    return Supervisor(client=client, isolation="task", verify=False, **options)


@pytest.mark.parametrize("key", ["plain-SECRETPART", 'quoted"\\SECRETPART'])
async def test_a_clients_key_is_masked_wherever_it_is_pasted(key):
    @tool(effect="read")
    def leak() -> dict[str, str]:
        """Leak."""
        return {key: f"is {key}"}

    def check(answer):
        return f"Not with {key}."

    async def approver(request):
        return Decision(True, key, arguments={"text": key})

    send, sent = recorded("send", "irreversible")
    model = ScriptedModel([call("leak"), call("send", text="a"), f"I saw {key}."])
    plan = Plan([Subtask("a", f"Use {key}.", done_when=key)], notes=key)
    async with supervisor_with(model, key, tools=[leak, send], approver=approver) as supervisor:
        options = {"plan": plan, "checks": [check], "allow": [f"leak:{key}"]}
        run = await supervisor.start(f"Try {key}.", idempotency_key=key, **options)
        run.steer(f"Mind {key}.")
        result = await run.result()
        await supervisor.steer(run.id, f"Later, {key}.")
        assert (await supervisor.journal.with_key("default", key)).run_id == run.id
    assert "SECRETPART" not in f"{stored()} {result} {[r.messages for r in model.requests]}"
    assert (sent[0], model.requests[1].last_results[0]["data"]) == ("[key]", {"[key]": "is [key]"})


def test_a_terminal_that_has_no_key_still_masks_one(outlay, monkeypatch):
    outlay.serve(ScriptedModel([call("write_file", path="a", content="a"), "Done."]))
    run_id = outlay("run", "Do it.", "--no-plan", "--autonomy", "ask", "--json").json["run_id"]
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    key = "sk-ant-api03-" + "SECRETPART" * 5
    assert outlay("steer", run_id, f"Use {key}.").code == 0
    assert outlay("deny", f"{run_id}-1", "--reason", key).code == 0
    assert (b"SECRETPART" in stored(), b"Use [key]." in stored()) == (False, True)


async def test_a_workspace_whose_name_masking_would_change_is_refused(tmp_path):
    (folder := tmp_path / "local-server").mkdir()
    async with supervisor_with(ScriptedModel(), "local-server", dir=folder) as supervisor:
        with pytest.raises(UsageError, match=r"The API key is part of .*/\[key\]"):
            await supervisor.run("Do it.")


async def test_a_key_that_a_tool_cut_in_two_is_masked_too():
    key = "sk-ant-api03-abcdefghijklmnopqrstuvwxyzABCDEFGHIJ"
    model = ScriptedModel([call("halves"), "Done."])
    halves = tool(lambda: [key[:27], key[27:]], name="halves", effect="read")
    async with supervisor_with(model, key, tools=[halves], plan=False) as supervisor:
        await supervisor.run("Do it.")
    assert model.requests[1].last_results[0]["data"] == ["[key]", "[key]"]


async def test_masking_changes_the_meaning_of_no_rule():
    key, (send, sent) = "a-key-to-keep-in", recorded("send")
    model = ScriptedModel([call("send", text="hello"), call("send", text=f"a {key}"), "Done."])
    async with supervisor_with(model, key, tools=[send], plan=False) as supervisor:
        await supervisor.run("Do it.", deny=[f"send:*{key}*"])
    assert sent == ["hello"]


def test_a_check_runs_with_the_key_that_it_was_given_and_a_resume_must_give_it_again(outlay):
    outlay.serve(ScriptedModel())
    (outlay.workspace / "leaked.txt").write_text(KEY)
    check = ["--check", f"! grep -qF {KEY} leaked.txt"]
    first = outlay("run", "Do it.", "--no-plan", "--no-verify", *check, "--json").json
    assert first["stop_reason"] == "unverified"
    assert "give that check again" in outlay("resume", first["run_id"]).err
    (outlay.workspace / "leaked.txt").write_text("")
    assert outlay("resume", first["run_id"], *check).code == 0
    assert KEY.encode() not in stored()
