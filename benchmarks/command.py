"""CPU per turn through the `outlay run` command, with its progress lines and without its start.

This file is also the command's tools file.
"""

import asyncio
import os
import subprocess
import sys
import time

import psutil

from benchmarks import tools
from benchmarks.bench import Bench, Failed
from benchmarks.trial import MODEL, Job, Trial
from outlay import tool

_LAST_STEP = "BENCHMARK_LAST_STEP"
_PAUSE = 1.5


@tool(effect="read")
async def lookup(query: str, size: int) -> str:
    """Look something up."""
    # The first pause lets the start-up finish, and the last holds off the end.
    if query.rpartition(" ")[2] in ("0", os.environ[_LAST_STEP]):
        await asyncio.sleep(_PAUSE)
    return await tools.lookup(query, size)


def cpu_seconds(bench: Bench, steps: int) -> float:
    """Of the command and its descendants, for `steps` turns in the middle of one run."""
    job = Job(steps=steps + 1)
    flags = ["--model", MODEL, "--usd", "100", "--no-plan", "--no-verify", "--tools", __name__]
    command = [sys.executable, "-m", "outlay", "run", job.task(), *flags]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with bench.serving(Trial(job=job)) as url:
        settings = {"ANTHROPIC_BASE_URL": url, _LAST_STEP: str(steps)}
        environment = bench.environment(**settings)
        with subprocess.Popen(command, env=environment, cwd=bench.folder, **pipes) as run:
            readings = []
            results = (line for line in run.stderr if b" lookup" in line)
            for step, _ in enumerate(results, 1):
                if step in (1, steps):
                    time.sleep(_PAUSE / 3 * (step == steps))
                    readings.append(tree_seconds(psutil.Process(run.pid)))
    if run.returncode or len(readings) != 2:
        raise Failed(f"the command exited with {run.returncode}")
    return readings[1] - readings[0]


def tree_seconds(root: psutil.Process) -> float:
    own = sum(root.cpu_times()[:2])  # First, since finding the others takes a while.
    return own + sum(sum(each.cpu_times()[:2]) for each in root.children(recursive=True))
