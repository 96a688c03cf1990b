"""CPU per turn through the `outlay run` command, with its progress lines and without its start.

This file is also the command's tools file. The tool takes the readings, since the run stands still
while it does.
"""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import tools
from benchmarks.bench import Bench, Failed
from benchmarks.cpu_time import stopwatch
from benchmarks.trial import MODEL, Job, Trial
from outlay import tool

_LAST_STEP = "BENCHMARK_LAST_STEP"
_READING = "cpu-seconds.txt"
_START_UP_SECONDS = 1.5
_stopwatches: list[Callable[[], float]] = []


@tool(effect="read")
async def lookup(query: str, size: int) -> str:
    """Look something up."""
    step = query.rpartition(" ")[2]
    if step == "0":
        await asyncio.sleep(_START_UP_SECONDS)  # A spare process is still to start.
        _keeper, command, *_ = psutil.Process().parents()
        _stopwatches.append(stopwatch(command))
    elif step == os.environ[_LAST_STEP]:
        Path(_READING).write_text(str(_stopwatches.pop()()))
    return await tools.lookup(query, size)


def cpu_seconds(bench: Bench, steps: int) -> float:
    """Of the command and its descendants, for `steps` turns in the middle of one run."""
    (reading := bench.folder / _READING).unlink(missing_ok=True)
    run(bench, Job(steps=steps + 1), "--tools", __name__, **{_LAST_STEP: str(steps)})
    if not reading.exists():
        raise Failed("the command ended before its last step")
    return float(reading.read_text())


def run(bench: Bench, job: Job, *flags: str, **variables: str) -> float:
    """Returns the seconds from the command's start to its end."""
    usual = ["--model", MODEL, "--usd", "100", "--no-plan", "--no-verify"]
    command = [sys.executable, "-m", "outlay", "run", job.task(), *usual, *flags]
    # To a file, since a reader would be one more process than the peers share the cores with.
    with bench.serving(Trial(job=job)) as url, (bench.folder / "output.txt").open("w") as output:
        environment = bench.environment(ANTHROPIC_BASE_URL=url, **variables)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        began = time.perf_counter()
        if code := subprocess.run(command, env=environment, cwd=bench.folder, **streams).returncode:
            raise Failed(f"the command exited with {code}")
        return time.perf_counter() - began
