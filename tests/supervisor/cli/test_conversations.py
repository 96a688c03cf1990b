"""Instructions, agents, attachments and follow-ups at the terminal."""

import pytest

from outlay.testing import Reply, ScriptedModel
from support.command import UNRULY
from support.rig import picture

QUICK = ("--no-plan", "--no-verify", "--json")


def test_a_follow_up_keeps_the_flags_tools_and_folder(outlay, tmp_path, monkeypatch):
    model = outlay.serve(ScriptedModel(["A square.", "Black."]))
    (outlay.workspace / "persona.md").write_bytes("\ufeffBe brief.\r\nSay café.\r\n".encode())
    (outlay.workspace / "shot.png").write_bytes(picture())
    flags = "--instructions", "persona.md", "--attach", "shot.png", "--tools", UNRULY
    first = outlay("run", "What is it?", *flags, *QUICK).json
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    (elsewhere / "AGENTS.md").write_text("Another project's.")
    assert outlay("run", "Its colour?", "--follows", "last", "--json").json["answer"] == "Black."
    before, after = model.requests
    assert before.body["system"][0]["text"].endswith("Be brief.\nSay café.")
    assert (after.body["system"], after.tools) == (before.body["system"], before.tools)
    assert "image/png" in str(after.messages[0])
    assert f"It follows run {first['run_id']}" in outlay("show").out


def test_files_can_name_agents_instructions_and_a_fallback(outlay):
    def script(request):
        return Reply(status=429, retry_after=99) if "opus" in request.model else "Read."

    model = outlay.serve(ScriptedModel(script))
    (folder := outlay.workspace / "settings").mkdir()
    (folder / "persona.md").write_text("FOR ALL")
    (folder / "outlay.toml").write_text(
        'instructions = "persona.md"\nfallback = "claude-haiku-5-5"\n[agents.reader]\n'
        'description = "Reads."\ninstructions = "CLOSELY"\nmodel = "claude-opus-5-6"\n'
    )
    (folder / "plan.yaml").write_text("- id: a\n  goal: Read it.\n  agent: reader\n")
    files = "--config", folder / "outlay.toml", "--plan", folder / "plan.yaml"
    ran = outlay("run", "Read it.", *files, "--no-verify")
    assert (ran.out, "goes on with claude-haiku-5-5" in ran.err) == ("Read.\n", True)
    assert model.requests[-1].body["system"][0]["text"].endswith("FOR ALL\n\nCLOSELY")


@pytest.mark.parametrize(
    ("flag", "content", "said"),
    [
        ("--instructions", None, "Can't read the instructions"),
        ("--instructions", b"", "is empty"),
        ("--instructions", "Hi.".encode("utf-16"), "not UTF-8"),
        ("--attach", b"\0\1", "not a picture"),
        ("--config", b'[agents.a]\ndescripton = "A."', "descripton"),
    ],
)
def test_a_file_that_will_not_do_is_named_before_spending(outlay, flag, content, said):
    model = outlay.serve(ScriptedModel())
    if content is not None:
        (outlay.workspace / "given").write_bytes(content)
    ran = outlay("run", "Do it.", flag, "given")
    assert (ran.code, said in ran.err, model.calls) == (2, True, 0), ran.err
