"""Whether a turn costs more late in a long run: `python -m benchmarks.long_run`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import anthropic
import anyio
import msgspec
import psutil

from benchmarks.contenders.outlay_tools import lookup
from benchmarks.report import print_table, verdict
from benchmarks.trial import Job, Trial
from outlay import Budget, Supervisor, events

STEPS, STRETCH, WINDOW = 1_000, 200, 50_000


async def sample(url: str, server: int) -> list[tuple[float, float]]:
    """After each step, the CPU seconds and megabytes of the supervisor and its workers."""
    client = anthropic.AsyncAnthropic(base_url=url, api_key="scripted")
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "journal.db")
        async with Supervisor(client=client, tools=[lookup], journal=journal) as s:
            options = {"plan": False, "verify": False, "context_window": WINDOW}
            await s.run(Job(steps=3).task(), **options)
            await anyio.sleep(2)  # for the spare worker to finish starting
            ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
            ours = [process for process in ours if process.pid != server]
            run = await s.start(Job(steps=STEPS).task(), Budget(usd=100), **options)
            samples = []
            async for event in run.events():
                if isinstance(event, events.ToolEnded):
                    cpu = sum(sum(process.cpu_times()[:2]) for process in ours)
                    samples.append((cpu, sum(p.memory_info().rss for p in ours) / 2**20))
    if len(samples) != STEPS:
        sys.exit(f"The run made {len(samples)} of its {STEPS} steps.")
    return samples


def main() -> None:
    command = [sys.executable, "-m", "benchmarks.server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdin and server.stdout
        os.write(server.stdin.fileno(), msgspec.json.encode(Trial(job=Job())) + b"\n")
        samples = anyio.run(sample, msgspec.json.decode(server.stdout.readline()), server.pid)
        server.kill()
    stretches = samples[:STRETCH], samples[-STRETCH:]
    figures = {
        "CPU per step, ms": [1_000 * (each[-1][0] - each[0][0]) / STRETCH for each in stretches],
        "Memory, MB": [mean(memory for _, memory in each) for each in stretches],
    }
    rows = [
        [name, f"{first:.1f}", f"{last:.1f}", verdict(last <= 1.2 * first)]
        for name, (first, last) in figures.items()
    ]
    print_table("A long run", ["Measure", "First 200 steps", "Last 200", "Within 20%"], rows)


if __name__ == "__main__":
    main()
