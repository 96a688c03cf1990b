"""What people expect of any command: pipes, short names, and being left alone."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pexpect
import pytest

from outlay.cli import streams
from outlay.testing import ScriptedModel, call
from support.command import OUTLAY, UNRULY
from support.rig import part

ALONE = ("--no-plan", "--no-verify")


@contextmanager
def piped(content):
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    before = os.dup(0)
    os.dup2(reader, 0)
    try:
        yield
    finally:
        os.dup2(before, 0)
        os.close(before)
        os.close(reader)


@pytest.mark.parametrize(
    ("task", "content", "whole"),
    [
        ("Review.", b"\xef\xbb\xbf+ a\r\n- caf\xe9\r\n", "Review.\n\n+ a\n- caf\ufffd\n"),
        ("-", "Größe?".encode(), "Größe?"),
        ("Review.", b"", "Review."),
    ],
)
def test_piped_text_joins_the_task(outlay, task, content, whole):
    outlay.serve(ScriptedModel())
    with piped(content):
        ran = outlay("run", task, *ALONE)
    assert outlay("runs", "--json").json[0]["task"] == whole
    assert ("Nothing was piped in" in ran.err) is not bool(content)


@pytest.mark.parametrize(
    ("content", "said"),
    [("a".encode("utf-16"), "UTF-8"), (b" \n", "empty"), (b"x" * 99, "over 50")],
)
def test_piped_text_that_will_not_do_costs_nothing(outlay, monkeypatch, content, said):
    monkeypatch.setattr(streams, "LONGEST_TEXT", 50)
    model = outlay.serve(ScriptedModel())
    with piped(content):
        ran = outlay("run", "-")
    assert (ran.code, said in ran.err, model.calls) == (2, True, 0)


def test_a_slow_pipe_is_waited_for_and_approvals_are_still_asked(outlay):
    model = outlay.serve(ScriptedModel([call("send", text="a"), "All sent."]))
    os.mkfifo("late")
    line = f"cat late | {sys.executable} -m outlay run Go. --no-plan --no-verify --tools {UNRULY}"
    screen = pexpect.spawn("sh", ["-c", line], encoding="utf-8", timeout=60)
    screen.expect("Waiting for text on stdin")
    (outlay.workspace / "late").write_text("PIPED")
    screen.expect_exact("[y]es")
    screen.send("y\r")
    screen.expect("All sent.")
    screen.close()
    assert "PIPED" in model.requests[0].opening


def test_a_run_carries_on_under_nohup_with_its_stderr_closed(outlay):
    def script(request):
        if request.turn == 1:
            process.stderr.close()
            process.send_signal(1)
        return (
            call("write_file", path=str(request.turn), content="") if request.turn < 3 else "Done."
        )

    outlay.serve(ScriptedModel(script))
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["nohup", *OUTLAY, "run", "Go.", *ALONE], **streams) as process:
        assert (process.stdout.read(), process.wait()) == (b"Done.\n", 0)


def test_a_run_is_named_by_its_start_as_last_or_not_at_all(outlay, monkeypatch):
    assert "no runs yet" in outlay("show").err
    ids = iter(["abc111111111", "abc222222222"])
    monkeypatch.setattr(
        "outlay.runtime.intake.secrets", type("Ids", (), {"token_hex": lambda _: next(ids)})
    )
    outlay.serve(ScriptedModel(plan=[part("a"), part("b", "a")]))
    assert "(verifying)" in outlay("run", "First.").err
    outlay("run", "Second.", *ALONE)
    for name, task in (["ABC1"], "First."), (["last"], "Second."), ([], "Second."):
        ran = outlay("show", *name, "--json")
        assert (ran.json["run"]["task"], task in ran.err) == (task, True)
    assert "abc222222222, abc111111111" in outlay("undo", "abc").err
    assert [outlay(*words).code for words in (["undo", ""], ["undo", "%"], ["steer", "last"])] == [
        2
    ] * 3
    assert "abc222222222 is complete" in outlay("steer", "Be brief.").err
