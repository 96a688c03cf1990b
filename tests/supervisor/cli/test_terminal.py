"""The prompts and keys, through a real pseudo-terminal."""

import os
import sys
import termios
from contextlib import ExitStack

import pexpect
import pytest
from pexpect.fdpexpect import fdspawn

from outlay.testing import Reply, ScriptedModel, call
from support.command import UNRULY, alive, wait_until
from support.forking import Forked
from support.rig import part


@pytest.fixture
def terminal(outlay, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")

    def open_terminal(*flags):
        near, far = os.openpty()
        stack.callback(os.close, near)
        termios.tcsetwinsize(far, (40, 120))
        arguments = ["-m", "outlay", "run", "Do it.", "--no-verify", "--tools", UNRULY, *flags]
        screen = fdspawn(near, encoding="utf-8", timeout=60)
        screen.process = stack.enter_context(Forked(*arguments, terminal=os.ttyname(far)))
        screen.expect(".")  # By now it has the terminal open.
        os.close(far)
        return screen

    with ExitStack() as stack:
        yield open_terminal


def answer(screen, prompt, keys):
    screen.expect_exact(prompt)
    screen.send(keys)
    if keys.endswith("\r"):
        screen.expect_exact("\x1b[?2004l")  # The prompt has let go of the terminal.


def exit_code(screen):
    screen.expect(pexpect.EOF)
    assert "Traceback" not in screen.before
    echoes = termios.tcgetattr(screen.child_fd)[3] & termios.ECHO
    assert echoes, "the terminal was not put back as it was"
    return screen.process.wait()


def test_each_way_of_answering_a_request(outlay, terminal):
    texts = ["a\x1b[31m\u202e", "b", "c", "d", "e"]
    model = outlay.serve(ScriptedModel([*(call("send", text=text) for text in texts), "done"]))
    screen = terminal("--no-plan")
    screen.expect_exact(r'"text": "a\u001b[31m\u202e"')
    answer(screen, "[y]es", "\r")
    answer(screen, "[y]es", "y\r")
    answer(screen, "[y]es", "n\r")
    answer(screen, "why", "Not b.\r")
    answer(screen, "[y]es", "e\r")
    answer(screen, "Arguments:", '\x7f\x7f\x7fmine"}\r')
    answer(screen, "[y]es", "a\r")
    assert exit_code(screen) == 0
    assert outlay.lines("log") == [texts[0], "mine", "d", "e"]
    assert "Not b." in model.requests[2].last_results[0]["error_message"]


def test_esc_pauses_and_takes_an_instruction(outlay, terminal):
    model = outlay.serve(ScriptedModel([call("hang"), "done"]))
    screen = terminal("--no-plan")
    screen.expect("└─ .*main.*hang")
    wait_until(lambda: outlay.lines("pids"))
    screen.send("\x1b")
    answer(screen, "Instruction:", "Give up on that.\r")
    assert exit_code(screen) == 0
    assert "Give up on that." in model.requests[1].notes[0]
    assert model.requests[1].results[0]["error_type"] == "interrupted"
    assert not alive(outlay.lines("pids"))


@pytest.mark.parametrize(
    ("last", "sign"), [(call("hang"), "hang"), (call("send", text="b"), "[y]es")]
)
def test_ctrl_c_cancels_at_the_tree_and_at_a_prompt(outlay, terminal, last, sign):
    outlay.serve(ScriptedModel([call("append", line="found"), last]))
    screen = terminal("--no-plan")
    answer(screen, sign, "\x03")
    screen.expect_exact("added found")
    assert (exit_code(screen), outlay.lines("log")) == (130, ["found"])


def test_a_plan_is_sent_back_and_edited_and_more_budget_is_added(outlay, terminal, monkeypatch):
    editor = outlay.workspace / "editor.py"
    editor.write_text(
        "import pathlib, sys\nplan = pathlib.Path(sys.argv[1])\n"
        "plan.write_text(plan.read_text().replace('part-a', 'my part'))\n"
    )
    monkeypatch.setenv("VISUAL", f"{sys.executable} {editor}")
    script = {"my part": [*(call("append", line=str(n)) for n in range(16)), "done"]}
    model = outlay.serve(ScriptedModel(script, plan=[part("a")]))
    screen = terminal("--review-plan", "--steps", "14")
    screen.expect(r"\$0\.\d+ .*Do part-a\.")
    answer(screen, "[c]omment", "c\r")
    answer(screen, "change?", "Think again.\r")
    answer(screen, "[c]omment", "e\r")
    answer(screen, "Add how many steps?", "lots\r")
    answer(screen, "Add how many steps?", "10\r")
    assert (exit_code(screen), len(outlay.lines("log"))) == (0, 16)
    assert "Think again." in model.requests[1].notes[0]


def test_the_answer_shows_before_it_is_verified(outlay, terminal):
    def script(request):
        return Reply(delay=60) if "submit_verdict" in request.tools else "A \x1b[2J[bold]draft."

    outlay.serve(ScriptedModel(script))
    screen = terminal("--no-plan", "--verify")
    answer(screen, "A \\x1b[2J[bold]draft.", "\x03")
    assert exit_code(screen) == 130
