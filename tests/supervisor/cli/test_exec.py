"""`outlay exec`: a command that keeps its streams and its terminal, under the ceiling."""

import os
import shlex
import signal
import subprocess
import sys
import termios

import pexpect
import pytest
from pexpect.fdpexpect import fdspawn

from outlay.testing import Reply, ScriptedModel, call
from support.command import KEY, OUTLAY, alive, wait_until
from support.forking import Forked
from support.plain_agent import COMMAND
from support.rig import runaway

AGENT = shlex.join(COMMAND)
STUBBORN = "trap '' TERM; (sleep 600 & echo $! $$ > pids);"
"""It won't go when asked, and has left an orphan."""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("outlay.cli.execution.quiet_logs", lambda: None)
    monkeypatch.setattr("outlay.engine.outside.program._SECONDS_TO_EXIT", 0.02)


def pids(outlay):
    wait_until(lambda: outlay.lines("pids"))
    return outlay.lines("pids")[0].split()


def test_it_gets_a_token_and_its_streams_and_is_a_run_like_any_other(outlay, monkeypatch):
    model = outlay.serve(ScriptedModel([call("sh", script="env > env.txt"), "All done."]))
    monkeypatch.setenv("COPY", f"Bearer {KEY}")
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    outlay("tenant", "set", "acme", "--usd", 5)
    script = f"echo Piped. | {AGENT}; echo mine >&2; exit 7"
    code, out, err = outlay("exec", "--usd", 1, "--tenant", "acme", "sh", "-c", script)
    [run] = outlay("runs", "--json").json
    name, (own, closing) = run["run_id"], err.splitlines()
    assert (code, out, own, model.requests[0].opening) == (7, "All done.\n", "mine", "Piped.\n")
    assert closing.startswith("outlay: $") and f"of $1 in 2 calls, as run {name}." in closing
    assert (run["tenant"], run["spent_usd"]) == ("acme", pytest.approx(model.usd))

    given = "\n".join(outlay.lines("env.txt"))
    assert "ANTHROPIC_BASE_URL=http://127.0.0.1:" in given and "ANTHROPIC_API_KEY=outlay-" in given
    assert KEY not in given and "BEDROCK" not in given

    assert "All done." in outlay("show", name).out
    [used] = outlay("usage", "--by", "tenant", "--json").json
    assert (used["tenant"], used["usd"]) == ("acme", pytest.approx(model.usd))
    assert outlay("report", name, "-o", "../report.html").code == 0
    for refused in (outlay("resume", name), outlay("steer", name, "Stop.")):
        assert refused.code and "outside program's" in refused.err
    assert "+ANTHROPIC_API_KEY" in outlay("diff").out
    assert outlay("undo").code == 0 and not outlay.lines("env.txt")


def test_a_run_that_it_starts_does_not_wait_for_it(outlay):
    model = outlay.serve(ScriptedModel([call("write_file", path="a.txt", content="a"), "Done."]))
    inner = *OUTLAY, "run", "Write.", "--no-plan", "--no-verify", "--deadline", 60
    assert outlay("exec", *inner).code == 0 and outlay.lines("a.txt") == ["a"]
    assert [run["spent_usd"] for run in outlay("runs", "--json").json] == [model.usd] * 2


def test_undo_covers_ignored_files_and_names_what_it_cannot_put_back(outlay, monkeypatch):
    monkeypatch.setattr("outlay.snapshots.unguarded.MOST_BYTES", 50_000)
    outlay.serve(ScriptedModel())
    files = {
        ".gitignore": "*.db\ndata/\nhuge/\n",
        "app.db": "rows",
        "data/a": "a",
        "huge/b": "b" * 99_999,
    }
    for name, text in (files | {".env": "PASSWORD=1", "other.key": "k"}).items():
        (outlay.workspace / name).parent.mkdir(exist_ok=True)
        (outlay.workspace / name).write_text(text)
    subprocess.run(["git", "init", "-q"], check=True)
    ran = outlay("exec", "sh", "-c", "rm -r data .env; echo broken | tee app.db huge/b")
    undone = outlay("undo")
    assert (outlay.lines("app.db"), outlay.lines("data/a")) == (["rows"], ["a"])
    assert all("for undo to put back: .env, huge\n" in each.err for each in (ran, undone))


def test_the_closing_line_says_why_the_last_request_failed(outlay):
    outlay.serve(ScriptedModel([Reply("No credit here.", status=403)]))
    code, _, err = outlay("exec", *COMMAND, "Go.")
    assert code == 1 and "Its last request failed: The model's server answered 403" in err
    assert "WARNING" not in err


def test_it_needs_no_extra():
    absent = "starlette uvicorn nats mcp pypdfium2 anthropic"
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent.split()}); import outlay.cli.execution"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_missing_command_leaves_no_run_and_one_that_makes_no_call_is_warned_of(outlay):
    model = outlay.serve(ScriptedModel())
    code, _, err = outlay("exec", "no-such-agent")
    assert code == 2 and "'no-such-agent' is not on PATH" in err
    assert outlay("runs", "--json").json == []
    code, _, err = outlay("exec", "true")
    assert code == 0 and "WARNING: The program made no model call through Outlay" in err
    assert model.usd == 0


@pytest.mark.parametrize(
    ("script", "usd", "why"),
    [(runaway(thinking=1_000), 0.05, "money"), ([call("lookup", query="same")], 5, "stuck")],
)
def test_it_ends_in_words_and_is_then_killed_with_all_it_started(
    outlay, monkeypatch, script, usd, why
):
    monkeypatch.setattr("outlay.engine.outside.stopping._AFTER_REFUSAL", 0.02)
    model = outlay.serve(ScriptedModel({"Go.": script}))
    script = f"{STUBBORN} {AGENT} Go. </dev/null; {AGENT} Go. </dev/null; sleep 600"
    code, out, err = outlay("exec", "--usd", usd, "sh", "-c", script)
    assert (code, "Go." in out, alive(pids(outlay))) == (3, True, [])
    assert why in err.splitlines()[-1]
    assert 0 < model.usd <= usd and model.calls < 12


def test_the_deadline_stops_one_that_makes_no_call(outlay):
    model = outlay.serve(ScriptedModel())
    code, _, err = outlay("exec", "--deadline", "0.2s", "sleep", 600)
    assert (code, model.usd) == (3, 0) and "time" in err


@pytest.mark.parametrize(("how", "code"), [("cancel", 3), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_stopped_in_mid_call_it_dies_and_is_charged_and_can_be_undone(outlay, how, code):
    write = call("sh", script="sleep 600 & echo $! $PPID > pids")
    model = outlay.serve(ScriptedModel([write, Reply("Too late.", delay=600)]))
    process = outlay.start("exec", "--usd", 0.1, *COMMAND, "Go.")
    wait_until(lambda: len(model.requests) == 2)
    [run] = outlay("runs", "--json").json
    if how == "cancel":
        assert outlay("cancel", run["run_id"]).code == 0
    else:
        process.send_signal(signal.Signals[how])
    assert process.wait() == code
    wait_until(lambda: not alive(pids(outlay)))
    [used] = outlay("usage", "--by", "tenant", "--json").json
    assert 0 < model.usd <= used["usd"] <= 0.1 and used["unconfirmed_usd"]
    assert "pids" in outlay("diff").out
    assert outlay("undo").code == 0 and not outlay.lines("pids")


def test_ctrl_c_is_the_commands_and_the_terminal_is_put_back_after_a_kill(outlay):
    model, (near, far) = outlay.serve(ScriptedModel()), os.openpty()
    script = "trap 'stty raw -echo; echo caught' INT; echo ready; while :; do read line; done"
    arguments = "-m", "outlay", "exec", "sh", "-c", script
    with fdspawn(near, timeout=60) as screen, Forked(*arguments, terminal=os.ttyname(far)) as job:
        screen.expect("ready")
        os.close(far)
        screen.send("\x03")
        screen.expect("caught")
        job.terminate()
        screen.expect(pexpect.EOF)
        assert (job.wait(), model.usd) == (143, 0)
        assert termios.tcgetattr(near)[3] & termios.ECHO
        assert screen.before.strip().startswith(b"outlay: $0")
