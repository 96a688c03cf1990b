import json
import os
import re
import signal
import threading
from contextlib import contextmanager

import anyio
import anyio.to_thread
import psutil
import pytest

from outlay import UsageError
from outlay.cli import serving
from outlay.cli.serve import serve
from outlay.service.server import listen
from outlay.testing import Reply, ScriptedModel, call
from support.command import wait_until
from support.forking import Forked
from support.service_rig import client, frames, reaches, start, until_event

pytestmark = pytest.mark.slow


def outlay(*arguments):
    return Forked.run("-m", "outlay", *arguments)


@pytest.fixture
def use(monkeypatch, tmp_path):
    # The SDK prints a warning if it might find a profile as well as the key.
    monkeypatch.delenv("ANTHROPIC_CONFIG_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
    return lambda url: monkeypatch.setenv("ANTHROPIC_BASE_URL", url)


@contextmanager
def server(*flags):
    with Forked("-m", "outlay", "serve", "--port", "0", *flags) as process:
        wait_until(lambda: process.out or process.poll() is not None)
        assert process.out, process.err
        process.url = re.match(r"Serving on (\S+)", process.out)[1]
        yield process


async def test_the_first_start_prints_a_token_and_a_stop_parks_runs_for_the_next(use, tmp_path):
    slow = threading.Event()

    def script(request):
        if not slow.is_set():
            slow.set()
            return Reply("Too late.", delay=600)
        if request.turn:
            return "Written."
        return call("write_file", path="a.txt", content="hello")

    flags = "--dir", tmp_path / "work", "--no-verify", "--max-usd", "2", "--drain", "10m"
    with ScriptedModel(script).serve() as model_url:
        use(model_url)
        with server(*flags) as first:
            assert first.url.startswith("http://127.0.0.1:")
            token = re.search(rf"{first.url}/#token=(\S+)", first.out)[1]
            async with client(first.url, token) as http:
                dear = await http.post("/runs", json={"task": "Go.", "budget": {"usd": 3}})
                assert (
                    dear.json()["error"] == "budget.usd is above this server's maximum of $2.0000."
                )
                run_id = await start(http, plan=False)
                async with http.stream("GET", f"/runs/{run_id}/events") as response:
                    await until_event(stream := frames(response), "model_called")
                    assert await anyio.to_thread.run_sync(slow.wait, 60)
                    workers = psutil.Process(first.pid).children(recursive=True)
                    first.send_signal(signal.SIGTERM)
                    assert [frame async for frame in stream] == []
            wait_until(lambda: "Letting runs finish" in first.err)
            assert first.poll() is None
            first.send_signal(signal.SIGINT)
            assert (first.wait(60), first.err.count("\n")) == (0, 1)
            assert workers
            assert not any(worker.is_running() for worker in workers)
        assert json.loads(outlay("runs", "--json").out)[0]["status"] == "parked"

        with server(*flags) as second:
            assert "outlay_" not in second.out
            async with client(second.url, token) as http:
                await reaches(http, run_id, "completed")
                assert outlay("token", "revoke", token).returncode == 0
                assert (await http.get("/runs")).status_code == 401
            second.terminate()
            assert second.wait(60) == 0
    assert (tmp_path / "work/default/a.txt").read_text() == "hello"


def test_tokens_are_created_listed_and_revoked():
    assert "no tenant 'acme'" in outlay("token", "create", "acme").err
    outlay("tenant", "set", "acme", "--usd", "5")
    token = outlay("token", "create", "acme").out.strip()
    [record] = json.loads(outlay("token", "list", "--json").out)
    assert (record["tenant"], record["revoked"]) == ("acme", False)
    assert outlay("token", "revoke", record["id"][:-1]).returncode == 2
    assert outlay("token", "revoke", record["id"]).returncode == 0
    listing = outlay("token", "list").out
    assert "revoked" in listing
    assert token not in listing


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-usd", "0"], "maximum usd must be a positive"),
        (["--deny", "shel"], "names the tool 'shel'"),
        (["--dir", f"{os.devnull}/work"], "Can't keep workspaces in"),
    ],
)
def test_a_server_that_could_run_nothing_does_not_start(use, flags, cause):
    with ScriptedModel().serve() as model_url:
        use(model_url)
        done = outlay("serve", "--port", "0", "--unconfined", *flags)
    assert done.returncode
    assert (done.out, done.err.count("\n")) == ("", 1), done.err
    assert cause in done.err


def test_a_port_in_use_is_named():
    with listen("127.0.0.1", 0) as taken:
        port = str(taken.getsockname()[1])
        done = outlay("serve", "--port", port)
    assert done.returncode == 2
    assert f"port {port}" in done.err


@pytest.mark.parametrize(
    ("sandbox", "flags", "has_shell"),
    [(None, [], False), (None, ["--unconfined"], True), ("bwrap", [], True)],
)
def test_with_no_sandbox_the_shell_is_offered_only_on_request(
    use, monkeypatch, sandbox, flags, has_shell
):
    async def one_run(supervisor, listener, **_):
        async with supervisor:
            await supervisor.run("Go.", plan=False)

    monkeypatch.setattr(serving, "find_bubblewrap", lambda _: sandbox)
    monkeypatch.setattr(serving.server, "serve", one_run)
    model = ScriptedModel()
    with model.serve() as model_url:
        use(model_url)
        serve.main(["--port", "0", "--allow", "shell:ls *", *flags], standalone_mode=False)
    assert ("shell" in model.requests[0].tools) is has_shell


def test_with_no_sandbox_a_check_is_refused(monkeypatch):
    monkeypatch.setattr(serving, "find_bubblewrap", lambda _: None)
    with pytest.raises(UsageError, match="--unconfined"):
        serve.main(["--port", "0", "--check", "pytest"], standalone_mode=False)
