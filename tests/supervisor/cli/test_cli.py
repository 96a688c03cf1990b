import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from outlay.cli.options import Duration
from outlay.demo import script as demo_script
from outlay.testing import Reply, ScriptedModel, call
from support.command import OUTLAY, UNRULY, wait_until
from support.programs import require
from support.rig import part

ALONE = ("--no-plan", "--no-verify")


def appending(count):
    return {"Do": lambda r: call("append", line=f"n{r.turn}") if r.turn < count else "done"}


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(outlay):
    (outlay.workspace / "notes.txt").write_text("The code is 7.\n")
    script = {"part-a": [call("read_file", path="notes.txt"), "It is 7. [red]\x1b]0;x\a"]}
    model = outlay.serve(ScriptedModel(script, plan=[part("a")]))
    ran = outlay("run", "Find the code.", "--usd", "9", "--usd", "$2")
    assert (ran.code, ran.out) == (0, "It is 7. [red]\\x1b]0;x\\x07\n")
    assert "Budget: $2, 24h." in ran.err
    assert "will park" not in ran.err
    assert all(word in ran.err for word in ("allocated", "spent", "reclaimed", "16686/trace/"))
    assert "\x1b" not in ran.err
    assert "The code is 7." in str(model.requests[2].results)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "  "], "task is empty"),
        *(
            (["run", "Do it.", "--usd", usd], "positive")
            for usd in ("0", "-1", "nan", "inf", "1,5")
        ),
        (["run", "Do it.", "--usd", "0.0001"], "at least --usd"),
        (["run", "Do it.", "--steps", "0"], "positive"),
        (["run", "Do it.", "--deadline", "soon"], "such as 90s"),
        (["run", "Do it.", "--model", "unheard-of"], "--price"),
        (["run", "Do it.", "--price", "2"], "such as 2,10"),
        (["run", "Do it.", "--tools", "missing.py"], "missing.py"),
        (["run", "Do it.", "--tools", "broken.py"], "ZeroDivisionError"),
        (["run", "Do it.", "--dir", "nowhere"], "not a folder"),
        (["run", "Do it.", "--tenant", "nobody"], "outlay tenant set"),
        (["run", "Do it.", "--review-plan"], "terminal"),
        (["run", "Do it.", "--deny", "shel"], "the tools are"),
        (["run", "Do it.", "--config", "missing.toml"], "missing.toml"),
        (["run", "Do it.", "--budget", "1"], "--budget"),
        *(([name, "nope"], "outlay runs") for name in ("resume", "show", "cancel", "diff", "undo")),
        (["approve", "nope"], "outlay approvals"),
        (["show", "\udcff"], "UTF-8"),
        (["run", "Do it.", "--dir", "~no-such-user/a"], "not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else ascii(" ".join(value)),
)
def test_bad_input_gets_one_line_and_spends_nothing(outlay, arguments, cause):
    model = outlay.serve(ScriptedModel())
    (outlay.workspace / "broken.py").write_text("1 / 0")
    ran = outlay(*arguments)
    assert (ran.code, ran.out, ran.err.count("\n"), model.requests) == (2, "", 1, [])
    assert cause in ran.err


def test_a_missing_or_wrong_key_names_the_fix(outlay, monkeypatch):
    model = outlay.serve(ScriptedModel())
    for key, code in (("", 2), ("sk-wrong", 1), ("sk-pasted\n", 2)):
        monkeypatch.setenv("ANTHROPIC_API_KEY", key)
        ran = outlay("run", "Do it.")
        (line,) = [line for line in ran.err.splitlines() if "ANTHROPIC_API_KEY" in line]
        assert (ran.code, ran.out, line.startswith("outlay: ")) == (code, "", True)
    assert model.usd == 0


def test_a_server_that_is_not_there_is_named_and_costs_nothing(outlay, monkeypatch):
    outlay.serve(ScriptedModel())
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{unlistening.getsockname()[1]}")
        ran = outlay("run", "Do it.", "--deadline", "3s", "--json")
    assert (ran.code, ran.json["spent"]["usd"]) == (3, 0)
    assert "ANTHROPIC_BASE_URL" in ran.json["error"]
    assert "waits for the model. Can't reach" in ran.err


def test_a_silent_socket_times_out_and_is_retried(outlay):
    replies = iter([Reply("lost", fault="stall"), Reply("slow", delay=1.2)])
    outlay.serve(ScriptedModel(lambda request: next(replies)))
    result = outlay("run", "Do it.", *ALONE, "--stream-timeout", "1s", "--json").json
    assert (result["answer"], result["spent"]["steps"]) == ("slow", 2)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5m", 90), ("1h30m", 5_400), ("2 Hours", 7_200), ("30d", 2_592_000)],
)
def test_times_are_read_as_people_type_them(text, seconds):
    assert Duration().convert(text, None, None) == seconds


def test_help_loads_nothing_heavy():
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *OUTLAY[1:], "--help"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ("resume" in ran.stdout, "click" in loaded) == (True, True)
    assert not loaded & {"anthropic", "anyio", "opentelemetry", "rich"}


def test_the_demo_needs_no_key_and_shows_what_it_promises(outlay, monkeypatch):
    monkeypatch.setattr(demo_script, "LATENCY", 0.02)
    ran = outlay("demo")
    assert ran.code == 0
    for words in (
        "is scripted",
        "plan: ",
        "logs: killed",
        "carrier: stops",
        "deliveries: borrows $",
    ):
        assert words in ran.err
    assert outlay("runs", "--json").json == []


def test_a_run_is_listed_shown_topped_up_and_pruned(outlay):
    outlay.serve(ScriptedModel(appending(6)))
    first = outlay("run", "Do it.", *ALONE, "--tools", UNRULY, "--steps", "4", "--json")
    run_id = first.json["run_id"]
    assert (first.code, first.json["resume_command"]) == (3, f"outlay resume {run_id} --steps 11")
    second = outlay(*first.json["resume_command"].split()[1:], "--steps", "20", "--json")
    assert (second.code, outlay.lines("log")) == (0, [f"n{n}" for n in range(6)])
    (listed,) = outlay("runs", "--json").json
    assert (listed["run_id"], listed["spent_usd"]) == (run_id, second.json["spent"]["usd"])
    assert run_id in outlay("runs").out
    shown = outlay("show", run_id).out
    assert all(
        words in shown for words in ("Plan", "turn 4 (wrap-up)  $0.0", "added n5", "reclaimed")
    )
    stored = outlay("show", run_id, "--json").json["events"]
    paid = sum(event["cost"]["nano_usd"] for event in stored if event["type"] == "model_replied")
    assert paid / 1e9 == listed["spent_usd"]
    assert outlay("prune", "--older-than", "0").out == "Forgot 1 run.\n"


def test_a_resume_whose_tools_are_gone_says_what_to_do(outlay):
    outlay.serve(ScriptedModel([call("mine"), "done"]))
    tools = outlay.workspace / "mine.py"
    tools.write_text("from outlay import tool\nprint('loading')\n@tool\ndef mine() -> None: ...\n")
    run_id = outlay("run", "Do it.", *ALONE, "--tools", tools, "--steps", "1", "--json").json[
        "run_id"
    ]
    tools.unlink()
    ran = outlay.finish(outlay.start("resume", run_id, "--steps", "9"))
    assert (ran.code, "`mine` can't be loaded" in ran.err, "--tools" in ran.err) == (2, True, True)
    ran = outlay("resume", run_id, "--steps", "9", "--tools", UNRULY)
    assert (ran.code, "These tools have changed" in ran.err) == (0, True)


def test_a_deny_rule_added_to_the_defaults_holds_for_a_resume(outlay):
    outlay.serve(ScriptedModel(appending(3)))
    first = outlay("run", "Do it.", *ALONE, "--tools", UNRULY, "--tool-calls", "1", "--json").json
    (folder := Path(os.environ["XDG_CONFIG_HOME"], "outlay")).mkdir(parents=True)
    (folder / "outlay.toml").write_text('deny = ["append:*"]\nusd = 0.001')
    assert outlay("resume", first["run_id"], "--tool-calls", "9").code == 0
    assert len(outlay.lines("log")) == 1


def test_another_terminal_can_steer_and_cancel_but_not_take_over(outlay):
    model = outlay.serve(ScriptedModel(appending(10**6), latency=0.05))
    process = outlay.start("run", "Do it.", *ALONE, "--tools", UNRULY, "--usd", "99", "--json")
    wait_until(lambda: model.requests)
    run_id = outlay("runs", "--json").json[0]["run_id"]
    for command in ("resume", "undo"):
        assert "running already" in outlay(command, run_id).err
    outlay("steer", run_id, "Faster.")
    wait_until(lambda: "Faster." in str(model.requests[-1].messages))
    assert outlay("cancel", run_id).code == 0
    assert outlay.finish(process).code == 130


def test_an_unattended_run_parks_and_says_how_to_go_on(outlay):
    outlay.serve(ScriptedModel([call("send", text="one"), call("send", text="two"), "done"]))
    first = outlay("run", "Do it.", *ALONE, "--tools", UNRULY, "--json")
    run_id, (request,) = first.json["run_id"], outlay("approvals", "--json").json
    assert (first.code, f"outlay approve {request['id']}" in first.err) == (4, True)
    assert '"text": "one"' in outlay("approvals").out
    assert outlay("approve", request["id"], "--arguments", "[1]").code == 2
    assert (
        f"outlay resume {run_id}"
        in outlay("approve", request["id"], "--arguments", '{"text": "1"}').err
    )
    assert outlay("deny", request["id"]).code == 2
    assert outlay("resume", run_id).code == 4
    outlay("deny", outlay("approvals", "--json").json[0]["id"], "--reason", "Enough.")
    assert (outlay("resume", run_id).code, outlay.lines("log")) == (0, ["1"])


def test_changes_can_be_reviewed_as_a_patch_and_undone(outlay):
    originals = {"crlf.txt": b"one\r\ntwo", "my notes.txt": "été\n".encode(), "touched.txt": b"a\n"}
    for name, content in originals.items():
        (outlay.workspace / name).write_bytes(content)
    calls = [
        *(("read_file", {"path": name}) for name in originals),
        ("edit_file", {"path": "crlf.txt", "old": "one", "new": "1"}),
        ("edit_file", {"path": "crlf.txt", "old": "two", "new": "2"}),
        ("write_file", {"path": "my notes.txt", "content": "hiver\n"}),
        ("write_file", {"path": "touched.txt", "content": "b\n"}),
        ("write_file", {"path": "new/file.txt", "content": "new\n"}),
    ]
    outlay.serve(ScriptedModel([Reply(calls=calls), "done"]))
    result = outlay("run", "Do it.", *ALONE, "--json").json
    assert result["changed_files"] == ["crlf.txt", "my notes.txt", "new/file.txt", "touched.txt"]
    patch = subprocess.check_output([*OUTLAY, "diff", result["run_id"]])

    def contents():
        files = (path for path in outlay.workspace.rglob("*") if path.is_file())
        return {str(path.relative_to(outlay.workspace)): path.read_bytes() for path in files}

    subprocess.run([require("git"), "apply", "-R"], input=patch, check=True, capture_output=True)
    assert contents() == originals
    subprocess.run(["git", "apply"], input=patch, check=True, capture_output=True)
    (outlay.workspace / "touched.txt").write_text("mine\n")
    undone = outlay("undo", result["run_id"])
    assert (undone.code, "touched.txt: it has been changed since." in undone.err) == (1, True)
    assert contents()["new/file.txt"] == b"new\n"
    assert outlay("undo", result["run_id"], "--keep", "./touched.txt").code == 0
    assert not (outlay.workspace / "new").exists()
    assert contents() == originals | {"touched.txt": b"mine\n"}


def test_undo_keeps_an_edit_that_someone_made_during_the_run(outlay):
    def script(request):
        if request.turn == 1:
            (outlay.workspace / "a.txt").write_text("first\nmine\n")
        write, read = (
            call("write_file", path="a.txt", content="first\n"),
            call("read_file", path="a.txt"),
        )
        return [write, read, call("edit_file", path="a.txt", old="first", new="1"), "done"][
            request.turn
        ]

    outlay.serve(ScriptedModel({"Do": script}))
    assert outlay("undo", outlay("run", "Do it.", *ALONE, "--json").json["run_id"]).code == 1
    assert outlay.lines("a.txt") == ["1", "mine"]


def test_a_printed_plan_can_be_run(outlay):
    model = outlay.serve(ScriptedModel(plan=[part("a"), part("b", "a")]))
    planned = outlay("run", "Do it.", "--plan-only")
    assert re.search(r"^a .*\$0\.47\d+.*\n^b .*\$0\.47", planned.err, re.MULTILINE)
    (outlay.workspace / "plan.json").write_text(planned.out)
    result = outlay("run", "Do it.", "--plan", "plan.json", "--json").json
    assert [subtask["id"] for subtask in result["subtasks"]] == ["a", "b"]
    assert sum("submit_plan" in request.tools for request in model.requests) == 1


def test_an_outage_and_a_dropped_plan_are_told_at_the_terminal(outlay):
    failures = iter([Reply("Down\x1b[2J", status=503)])
    outlay.serve(ScriptedModel(lambda request: next(failures, "Only talk.")))
    ran = outlay("run", "Do it.")
    assert (ran.code, ran.out) == (0, "Only talk.\n")
    assert "waits for the model. The model's server answered 503 (Down\\x1b[2J)" in ran.err
    assert all(words in ran.err for words in ("gave no plan", "gave no verdict"))


def test_tenants_are_set_and_listed_with_their_spend(outlay):
    model = outlay.serve(ScriptedModel())
    assert outlay("tenant", "set", "acme", "--usd", "5", "--per", "day").code == 0
    outlay("run", "Do it.", "--tenant", "acme")
    acme, default = outlay("tenant", "list", "--json").json
    assert (acme["usd"], acme["per"], acme["spent_usd"], default["spent_usd"]) == (
        5,
        "day",
        model.usd,
        0,
    )


class TestDefaults:
    def saved(self, outlay, *flags):
        outlay.serve(ScriptedModel())
        run_id = outlay("run", "Do it.", *ALONE, "--json", *flags).json["run_id"]
        return outlay("show", run_id, "--json").json["events"][0]

    def test_a_flag_beats_a_preset_which_beats_the_users_file(self, outlay, tmp_path, monkeypatch):
        monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path)
        text = (
            'usd = 7\ntool-calls = 9\nworker_model = "claude-haiku-5-5"\ndeny = "shell"\ndir = "."'
        )
        (tmp_path / "outlay.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        started = self.saved(outlay, "--preset", "quick", "--steps", "6", "--deny", "write_file")
        assert started["budget"] == {
            "usd": 0.25,
            "tokens": None,
            "steps": 6,
            "tool_calls": 9,
            "deadline": 120,
        }
        settings = started["settings"]
        assert (settings["worker_model"], settings["dir"]) == ("claude-haiku-5-5", str(tmp_path))
        assert settings["deny"] == ["shell", "write_file"]

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ("uds = 1", "`uds` is not a flag"),
            ("steps = 1.5", "`steps`"),
            ("usd = [1]", "`usd`"),
            ('autonomy = "all"', "`autonomy`"),
            ("tool-calls = 1\ntool_calls = 2", "twice"),
            ("deadline = 5m", "line 1"),
        ],
    )
    def test_a_bad_file_names_the_field(self, outlay, text, cause):
        (outlay.workspace / "my.toml").write_text(text)
        ran = outlay("run", "Do it.", "--config", "my.toml")
        assert (ran.code, cause in ran.err) == (2, True)


class TestExport:
    def test_spans_go_where_the_standard_variable_says(self, outlay, monkeypatch):
        posts = {}

        class Collector(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                posts[self.path] = posts.get(self.path, b"") + body
                self.send_response(200)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Collector) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            monkeypatch.setenv(
                "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}"
            )
            outlay.serve(ScriptedModel())
            ran = outlay("run", "Do it.", *ALONE, "--json")
            wait_until(lambda: len(posts) == 2)
            server.shutdown()
        batches = ExportTraceServiceRequest.FromString(posts["/v1/traces"]).resource_spans
        spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
        assert [span.trace_id.hex() for span in spans] == [ran.json["trace_id"]] * 4
        assert 'string_value: "outlay"' in str(batches[0].resource)
        assert f"/trace/{ran.json['trace_id']}\n" in ran.err

    def test_a_collector_that_never_answers_is_left_behind(self, outlay, monkeypatch):
        outlay.serve(ScriptedModel())
        with socket.create_server(("127.0.0.1", 0)) as silent:
            monkeypatch.setenv(
                "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}"
            )
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
            out = subprocess.check_output([*OUTLAY, "run", "Do it.", *ALONE, "--json"], timeout=60)
        assert json.loads(out)["answer"] == "Done."


@pytest.mark.parametrize("fault", ["drop", "cut"])
def test_a_connection_lost_after_the_request_left_is_never_taken_as_free(outlay, fault):
    replies = iter([Reply("lost", fault=fault), "done"])
    model = outlay.serve(ScriptedModel(lambda request: next(replies)))
    spent = outlay("run", "Do it.", *ALONE, "--json").json["spent"]
    assert (spent["steps"], spent["unconfirmed_usd"] > 0.1, spent["usd"] > model.usd) == (
        2,
        True,
        True,
    )
