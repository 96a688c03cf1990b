"""What a sandboxed command, a check and the file tools can reach, and when a person is asked."""

import socket
import sys

import pytest

from outlay import BUILTIN_TOOLS, Decision, UsageError
from outlay.guards.test_files import tests_among as among
from outlay.snapshots import care
from outlay.testing import Reply, ScriptedModel, call
from outlay_workers.sandbox import bubblewrap
from support.project import Project, sh, stored
from support.rig import ended, supervising


def approving(asked, decision=True):
    async def approver(request):
        asked.append(request)
        return decision

    return approver


async def test_what_cannot_be_put_back_cannot_be_changed(project):
    ignored = "data/\n*.db\nbuild/\n"
    project.write({".gitignore": ignored, "src/a.py": "a", "setup.py": ""}, commit=True)
    project.write(
        dict.fromkeys(["src/data/x", "app.db", ".env", ".venv/pyvenv.cfg", "node_modules/m"], "1")
    )
    before = project.tree()
    project.write({"build/old": "1", "__pycache__/old": "1"})
    ruin = "echo > .gitignore; touch src/CACHEDIR.TAG; mv src moved; rm -rf * .[a-z]*"
    await project.run(sh(ruin), sh("rm -rf * .[a-z]*; touch node_modules/.cache/x"))
    await project.undo()
    assert (project.root / "node_modules/.cache/x").exists()
    assert {n: v for n, v in project.tree().items() if "node_modules/." not in n} == before


async def test_a_name_alone_does_not_make_a_cache(project):
    project.write({".gitignore": "build\nobj\n", "setup.py": ""}, commit=True)
    project.write({"src/build/new.py": "1", "models/obj/pot.obj": "1", "build/site/page": "1"})
    Project(project.root / "build/site").write({}, commit=True)
    before = project.tree()
    project.write({"build/output": "1"})
    result = await project.run(sh("rm -rf build/* src models"))
    assert result.changed_files == ["models/obj/pot.obj", "src/build/new.py"]
    await project.undo()
    assert project.tree() == before


async def test_a_folder_that_cannot_be_entered_stops_no_command(project):
    project.write({".gitignore": "volume/", "volume/x": "1"})
    (project.root / "volume").chmod(0)
    await project.run(sh("echo hi"))
    (project.root / "volume").chmod(0o700)
    assert project.outputs == ["hi\n"]


async def test_copies_of_secrets_and_ignored_keys_are_hidden_too(project):
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2"
    project.write({".gitignore": "config/\ndeploy.txt\n", "config/g.h": key, "deploy.txt": key})
    names = [".env~", "id_rsa.bak", "secrets.yaml", "a.tfstate.backup", ".dev.vars"]
    project.write(dict.fromkeys(names, "hunter2"))
    await project.run(sh("grep -r hunter ."), call("search_files", pattern="hunter"))
    assert "hunter2" not in project.sent
    assert not any(b"hunter2" in content for content in stored())


async def test_a_secret_that_is_staged_but_not_committed_stays_one(project):
    project.write({"a": "1"}, commit=True)
    project.write({".env": "hunter2"})
    project.git("add", "-A")
    await project.run(sh("git diff --cached; cat .env; rm .env"), call("read_file", path=".env"))
    assert "hunter2" not in project.sent
    assert project.text(".env") == "hunter2"


async def test_a_rule_binds_links_too(project):
    project.write({"one": "1", "two": "2", "held": "3"})
    (project.root / "current").symlink_to("one")
    (project.root / "alias").hardlink_to(project.root / "held")
    before = project.tree()
    result = await project.run(
        sh("ln -sf two current; echo 4 > alias; echo 5 > new.key"),
        deny=["write_file:curr*", "edit_file:held", "write_file:*.key", "read_file:*.key"],
    )
    assert (result.changed_files, project.tree()) == ([], before)


async def test_to_expose_a_link_is_refused_with_its_target(project, tmp_path):
    (tmp_path / "outside").mkdir()
    (project.root / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(UsageError, match=f"give path:{tmp_path}/outside"):
        await project.run(expose=["path:link"])


async def test_ignored_files_that_the_run_made_stay_its_own(project):
    project.write({".gitignore": "out/\n"})
    result = await project.run(
        sh("mkdir out; echo 1 > out/log; echo 1 > a.key"),
        sh("echo 2 >> out/log; cat out/log; rm a.key"),
    )
    assert (project.outputs[1], result.changed_files) == ("1\n2\n", ["out/log"])


async def test_ignored_files_too_many_to_protect_are_snapshotted(project, monkeypatch):
    monkeypatch.setattr(care, "_MOST_IGNORED", 2)
    project.write({".gitignore": "*.csv"} | {f"{n}.csv": str(n) for n in range(5)})
    before = project.tree()
    assert len((await project.run(sh("rm *.csv"))).changed_files) == 3
    await project.undo()
    assert project.tree() == before


async def test_secrets_are_hidden_wherever_they_lie(project, monkeypatch):
    monkeypatch.setenv("OUTLAY_HOME", str(project.root / "state"))
    monkeypatch.setenv("COLOUR", "hunter2")
    project.write(
        {".env.test": "public", ".gitignore": "local/\nbuild/\n", "dev.env": ""}, commit=True
    )
    project.git("remote", "add", "origin", "https://me:hunter2@example.org/r")
    project.write(
        dict.fromkeys(
            [".env", "dev.env", "local/a/id_rsa", "build/.env", "x/.aws/c", "state/j"], "hunter2"
        )
    )
    (project.root.parent / "beside").write_text("hunter2")
    await project.run(
        sh(
            "grep -rs hunter2 . ..; env | grep hunter; cat /etc/shadow; git remote -v;"
            " git diff --exit-code .env.test && cat .env.test"
        )
    )
    assert "hunter2" not in project.outputs[0] and "root:" not in project.outputs[0]
    assert project.outputs[0].endswith("https://example.org/r (push)\npublic")


async def test_a_command_cannot_pass_a_secret_off_as_committed(project):
    project.write({".env": "hunter2"})
    await project.run(
        sh(
            "git init -q; git update-index --add"
            " --cacheinfo 100644,$(echo | git hash-object -w --stdin),.env"
        )
    )
    await project.run(sh("cat .env"), call("read_file", path=".env"))
    assert "hunter2" not in project.sent


@pytest.mark.parametrize("kind", ["worktree", "part", "forged"])
async def test_git_works_where_its_folder_is_outside(project, kind):
    project.write({"part/a": "1"}, commit=True)
    other = Project(project.root / "part" if kind == "part" else project.root.parent / "other")
    if kind == "worktree":
        project.git("worktree", "add", "-q", other.root)
    if kind == "forged":
        other.write({".git": f"gitdir: {project.root}/.git"})
    await other.run(sh("git log --format=%s"))
    assert (other.outputs == ["start\n"]) is (kind != "forged")


async def test_expose_lets_in_just_what_it_names(project, monkeypatch):
    for name in ("DB_PASSWORD", "OTHER"):
        monkeypatch.setenv(name, name.lower())
    Project(project.root.parent).write({"data/x": "x\n", "other/x": "other\n"})
    project.write({".env": "env\n", ".gitignore": "out", "out/x": "1"})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reach = f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]} && echo reached"
        look = f"exec 2>/dev/null; {reach}; echo $DB_PASSWORD $OTHER; cat ../*/x .env"
        look += "; rm ../data/x out/x .env"
        expose = ["network", "env:DB_PASSWORD", "path:../data", "path: .env", "path:out"]
        result = await project.run(sh(look), expose=expose)
    assert project.outputs[0].split() == ["reached", "db_password", "x", "env"]
    assert (result.changed_files, (project.root / "../data/x").exists()) == (["out/x"], True)


@pytest.mark.parametrize(
    "entry", ["net", "env:", "env:UNSET_X", "env:ANTHROPIC_API_KEY", "path:none"]
)
async def test_what_cannot_be_exposed_is_refused(project, entry):
    with pytest.raises(UsageError, match="expose"):
        await project.run(expose=[entry])


async def test_a_sandbox_that_cannot_work_is_found_before_spending(project, monkeypatch):
    tools = Project(project.root.parent / "bin")
    tools.write(
        {
            "bwrap": "#!/bin/sh\necho 'setting up uid map: Permission denied' >&2; exit 1",
            "on": "1\n",
        }
    )
    (tools.root / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tools.root))
    monkeypatch.setattr(bubblewrap, "_APPARMOR", tools.root / "on")
    with pytest.raises(UsageError, match=r"/etc/apparmor\.d/bwrap"):
        await project.run()
    assert project.model.calls == 0


async def test_tmp_lasts_for_the_run_even_if_it_waits_and_no_longer(project):
    replies = [
        sh("echo kept > /tmp/a; echo too > ~/b"),
        sh("true", unsandboxed=True),
        sh("cat /tmp/a ~/b"),
    ]
    waiting = await project.run(*replies)
    async with supervising(project.model, BUILTIN_TOOLS, journal=None) as supervisor:
        await supervisor.decide(f"{waiting.run_id}-1", Decision(True))
        await supervisor.resume(waiting.run_id)
        assert not [*supervisor.journal.path.parent.glob("scratch/*")]
    assert project.outputs[2] == "kept\ntoo\n"


async def test_leaving_the_sandbox_is_asked_every_time_and_shown_as_it_will_run(project):
    asked, command = [], 'echo "a\\b"\necho é'
    replies = sh(command), sh(command, unsandboxed=True), sh("ls"), sh(command, unsandboxed=True)
    approver = approving(asked, Decision(True, always=True))
    await project.run(*replies, approver=approver, allow=["shell"], checks=[command])
    assert [request.description.partition("\n")[2] for request in asked] == [command] * 2
    assert "OUTSIDE" in asked[0].description


@pytest.mark.parametrize(
    ("autonomy", "has_sandbox", "asks"), [("ask", True, 1), ("write", False, 1), ("full", False, 0)]
)
async def test_other_commands_are_asked_as_autonomy_says(
    project, monkeypatch, autonomy, has_sandbox, asks
):
    if not has_sandbox:
        monkeypatch.setattr(bubblewrap, "find_bubblewrap", lambda _: None)
    result = await project.run(sh("touch a"), autonomy=autonomy, approver=approving(asked := []))
    assert (len(asked), result.changed_files) == (asks, ["a"])


@pytest.mark.parametrize(
    "rule", ["read_file:app/[id]", "*:./app/[id]/*", "read_file:**/*.csv", "read_file:link/"]
)
async def test_what_may_not_be_read_is_reached_no_other_way(project, rule):
    project.write({"app/[id]/pay.csv": "hunter2", "app/open": "open"}, commit=True)
    (project.root / "link").symlink_to("app/[id]")
    (project.root / "alias").symlink_to("app/[id]/pay.csv")
    looks = [
        ("search_files", {"pattern": "."}),
        ("list_files", {}),
        ("read_file", {"path": "alias"}),
    ]
    await project.run(
        Reply(calls=looks), sh("mv app x; grep -r . app x alias; git log -p"), deny=[rule]
    )
    assert ("hunter2" in project.sent, "app/open:open" in project.sent) == (False, True)
    assert {*project.results[1]["data"]} - {"link"} == {"app/open"}


@pytest.mark.parametrize(
    "rule", ["edit_file:ROOT/tests", "write_file:/tests/", "edit_file:*.{py,c}", "edit_file"]
)
async def test_what_may_not_be_edited_is_changed_no_other_way(project, rule):
    project.write({"tests/t.py": "old"})
    before = project.tree()
    calls = [
        ("read_file", {"path": "tests/t.py"}),
        ("write_file", {"path": "tests/t.py", "content": ""}),
    ]
    ruin = sh(
        "sed -i s/old/new/ tests/t.py; mv tests/t.py tests/u.py; touch tests/c.py; rm -r tests"
    )
    await project.run(Reply(calls=calls), ruin, deny=[rule.replace("ROOT", str(project.root))])
    assert (project.tree(), project.results[1]["error_type"]) == (before, "denied")


async def test_a_worker_that_the_sandbox_blocks_says_what_would_help(project, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "db")
    report = call(
        "report_blocked", reason="The tests need a database.", expose=["env:DATABASE_URL"]
    )
    model = ScriptedModel([call("report_blocked", reason="No.", expose=["all"]), report, "Done."])
    result = await project.run(model=model, checks=['test -n "$DATABASE_URL"'])
    assert (*ended(result), model.calls) == ("partial", "blocked", 2)
    assert "It withholds the network" in model.requests[0].opening
    assert "--expose env:DATABASE_URL" in result.answer
    assert result.resume_command.endswith(" --expose env:DATABASE_URL")
    async with supervising(model, BUILTIN_TOOLS, journal=None) as supervisor:
        assert (await supervisor.resume(result.run_id, expose=["env:DATABASE_URL"])).verified
    assert "let in after all: env:DATABASE_URL" in str(model.requests[-1].notes)


async def test_so_may_a_repair(project):
    report = call("report_blocked", reason="It fetches a file.", expose=["network"])
    model = ScriptedModel(lambda request: report if "not accepted" in request.opening else "Done.")
    result = await project.run(model=model, checks=["false"])
    assert (*ended(result), model.calls) == ("partial", "blocked", 2)


async def test_workers_start_with_the_checks_output_and_the_conventions(project):
    project.write(
        {
            "CLAUDE.md": "\ufeffUse tabs.\r\n",
            "check.py": "import os; assert os.path.exists('a'), 'no a'",
        }
    )
    model = ScriptedModel([call("delegate", goal="Help."), sh("touch a"), "Done."])
    result = await project.run(model=model, plan=True, checks=[f"{sys.executable} check.py"])
    kinds = [event.type for event in project.history]
    assert (result.verified, kinds.index("tried") < kinds.index("model_called")) == (True, True)
    for request in model.requests:
        [system] = request.body["system"]
        assert (system["text"].endswith("\nUse tabs."), "cache_control" in system) == (True, True)
        assert (
            "check.py` must pass" in request.opening and "AssertionError: no a" in request.opening
        )


@pytest.mark.parametrize("kind", ["first", "link", "denied"])
async def test_which_conventions_are_read(project, kind):
    project.write(
        {"CLAUDE.md": "second", ".env": "hunter2"}
        | ({} if kind == "link" else {"AGENTS.md": "first"})
    )
    if kind == "link":
        (project.root / "AGENTS.md").symlink_to(".env")
    await project.run(deny=["read_file:AGENTS.md"] * (kind == "denied"))
    assert (
        project.model.requests[0]
        .body["system"][0]["text"]
        .endswith("first" if kind == "first" else "second")
    )


@pytest.mark.parametrize(
    ("name", "verified"),
    [("src.py", True), ("tests/a", None), ("pyproject.toml", None), ("ok.sh", None)],
)
async def test_a_check_cannot_vouch_for_a_change_to_itself(project, name, verified):
    result = await project.run(
        call("write_file", path=name, content="x"), checks=["sh ./ok.sh; test -f src.py; true"]
    )
    assert (result.status, result.verified, bool(result.warnings)) == (
        "completed",
        verified,
        not verified,
    )


@pytest.mark.parametrize(
    "check",
    [
        "CI=1 ci/go.sh",
        "timeout 60 ci/go.sh",
        "cd ci && sh go.sh",
        'bash -e "./ci/go.sh" src.py',
        "uv run ci/go.sh",
        "true; . ci/go.sh",
    ],
)
def test_a_checks_script_is_known_however_it_is_run(check):
    assert among(["ci/go.sh", "src.py"], [check]) == ["ci/go.sh"]
