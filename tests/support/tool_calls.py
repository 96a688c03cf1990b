"""Calls tools as a worker does, and watches the processes that they start."""

import itertools
import json
import time
import uuid
from pathlib import Path

import psutil

from outlay_protocol.messages import Call, Shields
from outlay_workers.contract import ToolContext
from outlay_workers.toolbox import Toolbox


class Caller:
    def __init__(self, tools, workspace=Path()):
        self.context = ToolContext(workspace)
        self.toolbox = Toolbox({tool.name: tool for tool in tools}, self.context)
        self._ids = map(str, itertools.count())

    def prepare(self, tool, /, **arguments):
        return self.toolbox.prepare(Call(next(self._ids), tool, json.dumps(arguments)))

    async def run(self, intent):
        return json.loads(
            intent.refusal or (await self.toolbox.run(intent.call_id, Shields())).result
        )

    async def __call__(self, tool, /, **arguments):
        return await self.run(self.prepare(tool, **arguments))


def unique_seconds():
    """An argument for `sleep` by which that process can be found, in any PID namespace."""
    return f"60.{uuid.uuid4().int % 10**12}"


def sleepers(seconds):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if process.info["cmdline"] == ["sleep", seconds]]


def wait_until(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
