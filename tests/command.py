"""Runs the `outlay` command, as its own process or, where that will do, in this one."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from outlay.cli import main

KEY = "sk-test-0123456789abcdef"
OUTLAY = [sys.executable, "-m", "outlay"]
UNRULY = str(Path(__file__).with_name("unruly_tools.py"))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Command:
    def __init__(self, workspace, monkeypatch, capfd, stack):
        self.workspace, self._patch, self._capture, self._stack = (
            workspace,
            monkeypatch,
            capfd,
            stack,
        )

    def serve(self, model):
        self._patch.setenv(
            "ANTHROPIC_BASE_URL", self._stack.enter_context(model.serve(api_key=KEY))
        )
        self._patch.setenv("ANTHROPIC_API_KEY", KEY)
        return model

    def __call__(self, *arguments):
        self._patch.setattr(sys, "argv", ["outlay", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return Outcome(exited.value.code or 0, *self._capture.readouterr())

    def start(self, *arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([*OUTLAY, *map(str, arguments)], text=True, **pipes)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def finish(self, process):
        out, err = process.communicate(timeout=120)
        assert "Traceback" not in err
        return Outcome(process.returncode, out, err)

    def lines(self, name):
        path = self.workspace / name
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture(name="outlay")
def outlay_command(tmp_path, monkeypatch, capfd):
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The command quietens the library's logs, which other tests read.
    monkeypatch.setattr("outlay.cli.driver.quiet_logs", lambda: None)
    with ExitStack() as stack:
        yield Command(workspace, monkeypatch, capfd, stack)


def wait_until(holds, seconds=60):
    give_up = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)


def alive(pids):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, pids) if lives(pid)]
