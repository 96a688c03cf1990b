import os
import shlex
import socket
import subprocess
import sys
import venv
from pathlib import Path

import anyio
import pytest

from outlay_protocol.messages import Shields
from outlay_workers.builtins import shell
from outlay_workers.contract import ToolContext
from outlay_workers.sandbox import bubblewrap, limits
from outlay_workers.sandbox.bubblewrap import SandboxError
from outlay_workers.sandbox.commands import run_command
from support.programs import require
from support.tool_calls import Caller, sleepers, unique_seconds, wait_until

pytestmark = pytest.mark.slow

PYTHON = shlex.quote(sys.executable)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work space").mkdir()
    return tmp_path / "work space"


@pytest.fixture
def sandboxed():
    if sys.platform != "linux":
        pytest.skip("bubblewrap is for Linux")
    require("bwrap")


@pytest.fixture(params=["sandboxed", "plain"])
def call(request, root, monkeypatch):
    if request.param == "sandboxed":
        request.getfixturevalue("sandboxed")
    else:
        monkeypatch.setattr(bubblewrap, "find_bubblewrap", lambda workspace: None)
    return Caller([shell], root)


def put(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def lead_path(monkeypatch, folder):
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def installation(folder, monkeypatch):
    """Makes a folder visible in the sandbox though it is under /tmp, as a real home is."""
    (folder / "lib").mkdir(parents=True)
    (folder / "bin").mkdir()
    lead_path(monkeypatch, folder / "bin")
    return folder


async def output(command, root):
    context, sandboxed = (
        ToolContext(root, shields=Shields()),
        bool(bubblewrap.find_bubblewrap(root)),
    )
    return (await run_command(command, context, timeout=60, sandboxed=sandboxed)).output


async def test_output_is_merged_and_the_status_is_told(call, root):
    result = await call(
        "shell", command=r"echo да; echo b >&2; printf '\377'; cat; touch made; exit 3"
    )
    assert result["data"] == {"exit_code": 3, "output": "да\nb\n\ufffd"}
    assert result["is_complete"]
    assert (root / "made").exists()


async def test_a_syntax_error_is_the_commands_own(call):
    result = await call("shell", command="if (")
    assert result["data"]["exit_code"] == 2
    assert "syntax error" in result["data"]["output"].lower()


async def test_long_output_keeps_its_start_and_end(call):
    result = await call("shell", command="seq 1000000")
    text = result["data"]["output"]
    assert text.startswith("1\n2\n")
    assert text.endswith("\n1000000\n")
    assert "bytes left out" in text
    assert len(text) < 10_100
    assert not result["is_complete"]


async def test_a_timeout_kills_a_child_that_ignores_sigterm_and_holds_stdout(call):
    seconds = unique_seconds()
    command = f"(trap '' TERM; echo started; sleep {seconds}) & wait"
    result = await call("shell", command=command, timeout=2)
    assert (result["error_type"], result["retryable"]) == ("outcome_unknown", False)
    assert result["data"] == {"output": "started\n"}
    assert not sleepers(seconds)


async def test_a_background_process_neither_delays_nor_outlives_the_call(call):
    seconds = unique_seconds()
    daemon = f"import subprocess; subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)"
    result = await call("shell", command=f"{PYTHON} -c {shlex.quote(daemon)}", timeout=30)
    assert result["data"] == {"exit_code": 0, "output": ""}
    assert not sleepers(seconds)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_kills_the_command(call, root, backend):
    seconds = unique_seconds()

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(output, f"sleep {seconds} & wait", root)
            await anyio.to_thread.run_sync(wait_until, lambda: sleepers(seconds))
            group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert not sleepers(seconds)


def test_the_command_dies_with_its_caller(root):
    seconds = unique_seconds()
    script = (
        "import asyncio; from outlay_workers.builtins import shell;"
        "from support.tool_calls import Caller;"
        f"asyncio.run(Caller([shell])('shell', command='sleep {seconds} & wait'))"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1]) as caller:
        wait_until(lambda: sleepers(seconds))
        caller.kill()
    wait_until(lambda: not sleepers(seconds))


async def test_the_environment_has_no_credentials(call, monkeypatch):
    for name in ("ANTHROPIC_BASE_URL", "OPENAI_API_KEY", "gh_token", "PGPASSWORD", "A_SECRET_B"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:hunter2@db/app")
    monkeypatch.setenv("GIT_AUTHOR_NAME", "kept")
    result = await call("shell", command="env | grep -e hunter2 -e GIT_AUTHOR_NAME")
    assert result["data"]["output"] == "GIT_AUTHOR_NAME=kept\n"


async def test_limits_are_checked_first(root):
    call = Caller([shell], root)
    assert list((await call("shell", command="true", timeout=601))["errors"]) == ["timeout"]
    for command in (" ", "a\0", "x" * 200_000):
        assert list((await call("shell", command=command))["errors"]) == ["command"]
    assert shell.spec.timeout > shell.spec.input_schema["properties"]["timeout"]["maximum"]
    assert call.prepare("shell", command="pytest -q").subject == "pytest -q"


async def test_a_missing_workspace_is_an_error(root):
    with pytest.raises(SandboxError, match="could not be started"):
        await output("true", root / "gone")


async def test_only_the_sandbox_cuts_off_the_network(call, request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"import socket; socket.create_connection({listener.getsockname()})"
        result = await call("shell", command=f"{PYTHON} -c {shlex.quote(script)}")
    refused = "ConnectionRefusedError" in result["data"]["output"]
    assert refused == (request.node.callspec.params["call"] == "sandboxed")


async def test_the_hosts_processes_and_run_folder_are_out_of_sight(sandboxed, root):
    assert int(await output("ls -d /run /proc/[0-9]* 2>/dev/null | wc -l", root)) <= 5
    assert "Read-only" in await output("touch /a", root)


async def test_a_workspace_inside_the_state_folder_still_works(sandboxed, root, monkeypatch):
    state = installation(root.parent, monkeypatch)
    monkeypatch.setenv("OUTLAY_HOME", str(state))
    put(state / "journal", "hunter2")
    assert await output("echo x > a; cat a ../journal 2>/dev/null", root) == "x\n"


async def test_a_virtualenv_under_tmp_still_works(sandboxed, root, monkeypatch):
    env = root.parent / "env"
    venv.create(env, symlinks=True)
    put(next(env.glob("lib/*/site-packages")) / "greeting.py", "print('hello')")
    put(env / "bin/greet", f"#!{env}/bin/python\nimport greeting", 0o755)
    (root.parent / "links").mkdir()
    (root.parent / "links/greet").symlink_to(env / "bin/greet")
    lead_path(monkeypatch, root.parent / "links")
    assert await output("greet", root) == "hello\n"


async def test_pytest_runs(sandboxed, root):
    put(root / "test_it.py", "def test_it(tmp_path): (tmp_path / 'a').touch()")
    command = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {PYTHON} -m pytest -q"
    assert "1 passed" in await output(command, root)


async def test_a_bubblewrap_that_cannot_work_is_an_error(root, monkeypatch):
    put(root.parent / "bin/bwrap", "#!/bin/sh\necho 'bwrap: no namespaces' >&2; exit 1", 0o755)
    lead_path(monkeypatch, root.parent / "bin")
    result = await Caller([shell], root)("shell", command="touch ran")
    assert result["error_type"] == "sandbox"
    assert "no namespaces): allow it" in result["error_message"]
    assert not (root / "ran").exists()


async def test_a_bubblewrap_in_the_workspace_is_not_used(root, monkeypatch):
    put(root / "bin/bwrap", "#!/bin/sh\nexit 1", 0o755)
    lead_path(monkeypatch, root / "bin")
    assert await output("echo ok", root) == "ok\n"


async def test_a_nats_token_does_not_reach_a_command(root, monkeypatch):
    monkeypatch.setenv("BUS", "nats://hunter2@bus:4222")
    ran = await Caller([shell], root)("shell", command="env", unsandboxed=True)
    assert ("PATH=" in str(ran), "hunter2" in str(ran)) == (True, False)


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("for i in $(seq 30); do sleep 60 & done; wait", "processes"),
        (f"{PYTHON} -c 'import time; a = b\"x\" * 2**27; time.sleep(60)'", "memory"),
    ],
)
async def test_a_command_that_takes_too_much_is_killed(
    sandboxed, root, monkeypatch, command, limit
):
    monkeypatch.setattr(limits, "MOST_PROCESSES", 20)
    monkeypatch.setattr(limits, "MOST_MEMORY", 100 * 2**20)
    assert limit in (await Caller([shell], root)("shell", command=command))["error_message"]


async def test_a_program_brings_its_libraries_and_nothing_else(sandboxed, root, monkeypatch):
    monkeypatch.setenv("HOME", str(home := root.parent / "home"))
    needed = [".local/lib/a", "project/lib/a", ".pyenv/versions/a", "scripts/linked"]
    private = [".local/share/a", "project/.env", "scripts/other", "letters/a", ".profile"]
    for name in (*needed, *private):
        put(home / name, f"{name}\n")
    for folder in (".local/bin", "project/bin", ".pyenv/shims", "."):
        (home / folder).mkdir(exist_ok=True)
        lead_path(monkeypatch, home / folder)
    (home / ".local/bin/linked").symlink_to(home / "scripts/linked")
    assert (
        await output(f"cd; cat {' '.join(needed + private)} 2>/dev/null", root)
    ).split() == needed


async def test_a_command_cannot_choose_what_the_next_one_sees(sandboxed, root, monkeypatch):
    put(root.parent / "private/bin/python", "hunter2")
    put(root / ".venv/pyvenv.cfg", f"home = {root.parent}/private/bin")
    (root / ".venv/bin").mkdir()
    (root / ".venv/bin/python").symlink_to(root.parent / "private/bin/python")
    lead_path(monkeypatch, root / ".venv/bin")
    assert "hunter2" not in await output("cat .venv/bin/python", root)
    moves = f"mv {root.parent} /tmp/moved; mv /tmp/{root.parts[2]} /tmp/moved; ls -d /tmp/moved/*/"
    assert "cannot" in await output(moves, root)
