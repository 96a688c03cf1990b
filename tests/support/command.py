"""Runs the `outlay` command, as its own process or, where that will do, in this one."""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from outlay.cli import main
from support.forking import Forked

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
        return self._stack.enter_context(Forked("-m", "outlay", *arguments))

    def finish(self, process):
        code = process.wait()
        assert "Traceback" not in process.err
        return Outcome(code, process.out, process.err)

    def lines(self, name):
        path = self.workspace / name
        return path.read_text().splitlines() if path.exists() else []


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
