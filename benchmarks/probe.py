"""A contender's process. A line with a trial gets a line with its outcome."""

import asyncio
import contextlib
import importlib
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import msgspec
import psutil

from benchmarks.cpu_time import stopwatch
from benchmarks.trial import Job, Outcome, Round, Solve, Trial, Worker

_MB = 2**20
_SETTLING_SECONDS = 1.5

Start = Callable[[Trial], AbstractAsyncContextManager[Solve]]


async def measure(start: Start, trial: Trial) -> Outcome:
    os.environ["ANTHROPIC_BASE_URL"] = trial.url
    answers: list[str] = []
    errors: list[str] = []
    rounds: list[Round] = []

    async def attempt(task: str) -> None:
        try:
            answers.append(await solve(task))
        except Exception as error:  # which is how some frameworks stop at their cap
            errors.append(f"{type(error).__name__}: {error}"[:300])

    async with start(trial) as solve:
        if trial.warm_up:
            await solve(Job(steps=3).task())
            await asyncio.sleep(_SETTLING_SECONDS)
        for _ in range(trial.rounds):
            tasks = [trial.job.task() for _ in range(trial.runs)]
            cpu, wall = stopwatch(psutil.Process()), time.perf_counter()
            if trial.at_once:
                await asyncio.gather(*map(attempt, tasks))
            else:
                for task in tasks:
                    await attempt(task)
            wall = time.perf_counter() - wall
            rounds.append(Round(cpu(), wall))
        idle = _idle_workers()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mb = peak / (_MB if sys.platform == "darwin" else 2**10)
    return Outcome(rounds, sum(bool(answer.strip()) for answer in answers), errors, peak_mb, idle)


def _idle_workers() -> list[Worker]:
    """Each child of this process is a keeper, and the keeper's child is a worker."""
    workers = []
    for keeper in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in keeper.children():
                pss = None
                if sys.platform == "linux":
                    pss = (worker.memory_full_info().pss + keeper.memory_full_info().pss) / _MB
                workers.append(Worker(worker.memory_info().rss / _MB, pss))
    return workers


async def main(contender: str) -> None:
    # Whatever a framework prints must not be taken for an outcome.
    outcomes, sys.stdout = sys.stdout, sys.stderr
    start = importlib.import_module(f"benchmarks.contenders.{contender}").start
    for line in sys.stdin:
        outcome = await measure(start, msgspec.json.decode(line, type=Trial))
        print(msgspec.json.encode(outcome).decode(), file=outcomes, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
