"""What a conversation and a batch cost: `python -m benchmarks.applications`."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import anyio
import msgspec
import psutil

from benchmarks.report import print_table, verdict
from benchmarks.trial import MODEL, Job, Trial
from outlay import Budget, Supervisor
from outlay.testing import Request, ScriptedModel

TURNS, ROWS = 10, 5_000
PERSONAS = {"None": "", "500 words": "Be kind. " * 250, "4,000 words": "Be kind. " * 2_000}
QUESTIONS = [f"Question {n}: what became of my order from last week?" for n in range(TURNS)]


def chatting() -> ScriptedModel:
    def script(request: Request) -> str | None:
        submits = any(name.startswith("submit") for name in request.tools)
        return None if submits else " ".join(f"word{request.turn}{n}" for n in range(80))

    return ScriptedModel(script, plan=[{"id": "answer", "goal": QUESTIONS[0]}])


async def outlay_chat(persona: str, **options: Any) -> float:
    model, earlier = chatting(), None
    setup: Any = {"client": model.client(), "journal": ":memory:", "instructions": persona}
    async with Supervisor(**setup, **options) as supervisor:
        for question in QUESTIONS:
            earlier = (await supervisor.run(question, follows=earlier)).run_id
    return model.usd


async def bare_chat(persona: str, **caching: Any) -> float:
    model, messages = chatting(), list[Any]()
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        reply = await model.client().messages.create(
            model=MODEL, max_tokens=4_096, system=persona or [], messages=messages, **caching
        )
        messages.append({"role": "assistant", "content": reply.content})
    return model.usd


async def conversations() -> None:
    rows = []
    for name, persona in PERSONAS.items():
        usual, lean = (
            await outlay_chat(persona),
            await outlay_chat(persona, plan=False, verify=False),
        )
        bare = await bare_chat(persona)
        cached = await bare_chat(persona, cache_control={"type": "ephemeral"})
        bills = (f"${each:.4f}" for each in (usual, lean, bare, cached))
        rows.append([name, *bills, f"{usual / bare:.2f}", f"{usual / cached:.2f}"])
    columns = ["Instructions", "Outlay", "No plan or verifier", "Bare SDK", "Bare SDK, caching"]
    print_table("Ten turns", [*columns, "÷ bare", "÷ caching"], rows)


async def batch(size: int) -> tuple[float, float, float]:
    """The CPU milliseconds of a row, the peak megabytes of all processes, and the seconds.

    Smaller batches are repeated, since a single one would end before its garbage was collected.
    """

    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:4]) for each in family())

    def family() -> list[psutil.Process]:
        return [psutil.Process(), *psutil.Process().children(recursive=True)]

    with tempfile.TemporaryDirectory() as folder:
        async with Supervisor(journal=Path(folder, "journal.db")) as supervisor:
            tasks = [Job(steps=0).task() + f" Row {n}." for n in range(ROWS)]
            cpu, began = cpu_seconds(), time.perf_counter()
            for first in range(0, ROWS, size):
                results = await supervisor.map(tasks[first : first + size], Budget(usd=100))
            cpu, seconds = cpu_seconds() - cpu, time.perf_counter() - began
            others = sum(each.memory_full_info().pss for each in family()[1:])
    if any(result.status != "completed" for result in results):
        sys.exit("Not every row was completed.")
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    return 1_000 * cpu / ROWS, (own + others) / 2**20, seconds


def batches() -> None:
    """Each in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdin and server.stdout
        os.write(server.stdin.fileno(), msgspec.json.encode(Trial(job=Job())) + b"\n")
        url = msgspec.json.decode(server.stdout.readline())
        environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "scripted"}
        again = [sys.executable, "-m", "benchmarks.applications"]
        few, many = (
            msgspec.json.decode(subprocess.check_output([*again, size], env=environment))
            for size in ("500", "5000")
        )
        server.kill()
    rows = [[n, *(f"{x:.1f}" for x in each)] for n, each in (("500", few), ("5,000", many))]
    print_table(f"{ROWS:,} rows", ["In batches of", "CPU a row, ms", "Memory, MB", "Seconds"], rows)
    print(f"Under 300 MB, and no more CPU a row: {verdict(many[1] < 300 and many[0] <= few[0])}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(msgspec.json.encode(anyio.run(batch, int(sys.argv[1]))).decode())
    else:
        anyio.run(conversations)
        batches()
