"""Loads a real `outlay serve` over loopback: `python -m benchmarks.load`.

One pass watches memory, processes and descriptors. A second kills the server halfway. In a third,
one tenant fills every place and the queue, and the others' runs must start within a second.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
import httpx2
import psutil

from outlay import Journal
from outlay.testing import Reply, Request, ScriptedModel, call, wire
from outlay.testing.server import serving

# Dollars for each of a tenant's runs. The first two are too few, so that those caps are reached.
CAPS = {"tenant-0": 0.007, "tenant-1": 0.009, "tenant-2": 1.0, "tenant-3": 1.0, "tenant-4": 1.0}
_SAMPLES = 40
_FLAT = 1.1
_PATIENCE_SECONDS = 600
_FLOODER = "tenant-9"


class Sample(NamedTuple):
    server_mb: float
    total_mb: float
    processes: int
    descriptors: int


class Server:
    def __init__(self, home: Path, model_url: str, flags: Sequence[object]) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ANTHROPIC_")}
        self.environment = inherited | {
            "ANTHROPIC_API_KEY": "scripted",
            "ANTHROPIC_BASE_URL": model_url,
            "OUTLAY_HOME": str(home),
            "XDG_CONFIG_HOME": str(home),
        }
        self._flags, self.port = flags, 0

    @property
    def arguments(self) -> list[str]:
        return ["-m", "outlay", "serve", "--port", str(self.port), *map(str, self._flags)]

    def start(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, *self.arguments],
            env=self.environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.process.stdout
        self.port = int(self.process.stdout.readline().rpartition(":")[2])

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def sample(self) -> Sample:
        server, sizes, descriptors = psutil.Process(self.process.pid), [], 0
        for process in (server, *server.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append(process.memory_info().rss / 2**20)
                descriptors += process.num_fds()
        return Sample(sizes[0], sum(sizes), len(sizes), descriptors)


class Load:
    def __init__(self, runs: int, at_once: int, *, kill: bool, latency: float = 0.05) -> None:
        self.runs, self.at_once, self.kill = runs, at_once, kill
        self._flags: list[object] = ["--max-runs", at_once]
        self.caps = {name: share * runs / len(CAPS) for name, share in CAPS.items()}
        # A model for each tenant, so that each has a bill that Outlay had no hand in.
        self.models = {
            name: ScriptedModel(_script, latency=latency, keep_requests=False) for name in CAPS
        }
        self.endings: Counter[str] = Counter()
        self.samples: list[Sample] = []
        self.faults: list[str] = []
        self.resumed = 0
        self.seconds = 0.0

    async def run(self) -> None:
        with tempfile.TemporaryDirectory() as home, serving(self._answer, None) as url:
            async with Journal(Path(home, "journal.db")) as journal:
                self._tokens = {}
                for name, cap in self.caps.items():
                    await journal.tenants.set(name, usd=cap)
                    self._tokens[name] = await journal.tokens.create(name)
                self._server = Server(Path(home), url, self._flags)
                try:
                    await anyio.to_thread.run_sync(self._server.start)
                    await self._drive(journal)
                finally:
                    self._server.kill()
                await self._audit(journal)

    async def _answer(self, path: str, content: bytes) -> wire.Response:
        [tenant] = set(re.findall(rb"tenant-\d", content))
        return await self.models[tenant.decode()]._respond(path, content)

    async def _drive(self, journal: Journal) -> None:
        numbers, began = iter(range(self.runs)), time.monotonic()
        async with anyio.create_task_group() as clients:
            for _ in range(self.at_once):
                clients.start_soon(self._client, numbers)
        self.seconds = time.monotonic() - began

    def _connect(self) -> httpx2.AsyncClient:
        # There is no TLS here, and loading certificates for each client would take seconds.
        setup: dict[str, Any] = {"trust_env": False, "verify": False, "timeout": None}
        return httpx2.AsyncClient(base_url=f"http://127.0.0.1:{self._server.port}", **setup)

    async def _client(self, numbers: Iterator[int]) -> None:
        watched = range(self.runs // 4, self.runs, max(1, self.runs // _SAMPLES))
        async with self._connect() as http:
            for number in numbers:
                with anyio.fail_after(_PATIENCE_SECONDS):
                    run = await self._one_run(http, number)
                self.endings[f"{run['status']} ({run['stop_reason']})"] += 1
                ended = self.endings.total()
                if self.kill and ended == self.runs // 2:
                    self._server.kill()
                    await anyio.to_thread.run_sync(self._server.start)
                elif not self.kill and ended in watched:
                    self.samples.append(self._server.sample())

    async def _one_run(self, http: httpx2.AsyncClient, number: int) -> dict[str, Any]:
        """As a careful client would: it repeats its key, and follows on from its last event."""
        tenant = list(CAPS)[number % len(CAPS)]
        http.headers["Authorization"] = f"Bearer {self._tokens[tenant]}"
        body, key = {"task": f"Job {number} of {tenant}."}, {"Idempotency-Key": str(number)}
        at, seq = None, 0
        while True:
            try:
                if not at:
                    started = await http.post("/runs", json=body, headers=key)
                    at = f"/runs/{started.raise_for_status().json()['run_id']}"
                after = {"Last-Event-ID": str(seq)}
                async with http.stream("GET", f"{at}/events", headers=after) as stream:
                    async for line in stream.raise_for_status().aiter_lines():
                        self.resumed += line == "event: run_resumed"
                        if line.startswith("id: ") and int(line[4:]) != (seq := seq + 1):
                            self.faults.append(f"{at} sent {line} in place of {seq}")
                run: dict[str, Any] = (await http.get(at)).raise_for_status().json()
                if run["result"]:
                    return run
            except httpx2.TransportError:
                if not self.kill:
                    raise
            await anyio.sleep(0.5)

    async def _audit(self, journal: Journal) -> None:
        records = [r for name in CAPS for r in await journal.runs(tenant=name, limit=2 * self.runs)]
        if not len(records) == len({record.task for record in records}) == self.runs:
            self.faults.append(f"{len(records)} runs are on record, not {self.runs}")
        for record in records:
            capped = record.stop_reason == "tenant" and CAPS[record.tenant] < 1
            if record.status != "completed" and not capped:
                self.faults.append(f"{record.run_id} is {record.status} ({record.stop_reason})")
        self.spent = {}
        for name, model in self.models.items():
            tenant = await journal.tenants.get(name)
            self.spent[name] = tenant.spent_usd
            if tenant.held_usd or not model.usd <= tenant.spent_usd <= self.caps[name]:
                self.faults.append(f"The model billed ${model.usd} to {tenant}")
            self.faults += model.refused
        if self.kill and not self.resumed:
            self.faults.append("The kill interrupted no run")

    def peaks(self) -> tuple[Sample, Sample]:
        """From a quarter of the runs on: the most in the first fifth of that, and in the rest."""
        cut = max(1, len(self.samples) // 5)
        early, late = (zip(*part, strict=True) for part in (self.samples[:cut], self.samples[cut:]))
        return Sample(*map(max, early)), Sample(*map(max, late))


class Flood(Load):
    """The others start a few runs at a time, while one tenant's slow runs fill the server."""

    def __init__(self, runs: int, places: int, queue: int, *, within: float = 1.0) -> None:
        super().__init__(runs, len(CAPS), kill=False)
        self._flags = ["--max-workers", places, "--max-queued", queue]
        # Near its cap, a tenant's run waits for that tenant's other calls, flood or no flood.
        self.caps = dict.fromkeys(CAPS, float(runs))
        self.places, self.queue, self.within = places, queue, within
        self._slow = ScriptedModel(latency=10 * _PATIENCE_SECONDS, keep_requests=False)
        self._slow_calls = self.refusals = 0
        self._asked_at: dict[int, float] = {}
        self.waits: list[float] = []
        """From each request for a run until the model first hears of it."""

    async def _answer(self, path: str, content: bytes) -> wire.Response:
        if _FLOODER.encode() in content:
            self._slow_calls += 1
            return await self._slow._respond(path, content)
        for number in re.findall(rb"Job (\d+) of", content):
            if asked_at := self._asked_at.pop(int(number), None):
                self.waits.append(time.monotonic() - asked_at)
        return await super()._answer(path, content)

    async def _drive(self, journal: Journal) -> None:
        await journal.tenants.set(_FLOODER)
        async with self._connect() as http, anyio.create_task_group() as flooding:
            http.headers["Authorization"] = f"Bearer {await journal.tokens.create(_FLOODER)}"
            flooding.start_soon(self._flood, http)
            with anyio.fail_after(_PATIENCE_SECONDS):
                while not self.refusals or self._slow_calls < self.places:
                    await anyio.sleep(0.02)
            await super()._drive(journal)
            flooding.cancel_scope.cancel()
        records = await journal.runs(tenant=_FLOODER, limit=2 * (self.places + self.queue))
        statuses = Counter(record.status for record in records)
        if statuses != Counter(running=self.places, queued=self.queue):
            self.faults.append(f"The flood's runs are {dict(statuses)}")
        if late := sum(wait > self.within for wait in self.waits):
            self.faults.append(f"{late} runs took over {self.within:g} s to start")

    async def _flood(self, http: httpx2.AsyncClient) -> None:
        while True:
            answer = await http.post("/runs", json={"task": f"Flood of {_FLOODER}."})
            if answer.status_code == httpx2.codes.TOO_MANY_REQUESTS:
                self.refusals += 1
                await anyio.sleep(0.02)
            else:
                answer.raise_for_status()

    async def _one_run(self, http: httpx2.AsyncClient, number: int) -> dict[str, Any]:
        self._asked_at[number] = time.monotonic()
        return await super()._one_run(http, number)


def _script(request: Request) -> Reply | str | None:
    if "read_file" not in request.tools or any(t.startswith("submit_") for t in request.tools):
        return None
    if request.turn >= 2 or not request.may_call:
        return "The folder is empty."
    return call("search_files", pattern="total") if request.turn else call("list_files")


def print_money(load: Load) -> None:
    calls = sum(model.calls for model in load.models.values())
    print(f"  {load.seconds:.0f} s, {calls} model calls, {dict(load.endings)}")
    for name, model in load.models.items():
        money = f"billed ${model.usd:.4f}, charged ${load.spent[name]:.4f}"
        print(f"  {name}: {money}, cap ${load.caps[name]:g}")


def print_faults(load: Load) -> None:
    print("\n".join(f"  FAULT: {fault}" for fault in load.faults[:20]) or "  No faults.")


def report(load: Load) -> None:
    how = f"killed halfway, {load.resumed} runs resumed" if load.kill else "uninterrupted"
    print(f"\n{load.runs} runs, {load.at_once} at a time, {how}")
    print_money(load)
    if isinstance(load, Flood):
        flood = f"{load.places} running, {load.queue} queued, {load.refusals} refused"
        waits = f"{statistics.median(load.waits):.2f} s as a rule, {max(load.waits):.2f} s at worst"
        print(f"  beside a flood ({flood}), they started in {waits}")
    elif not load.kill:
        for name, early, late in zip(Sample._fields, *load.peaks(), strict=True):
            print(f"  {name}: at most {early:.0f} early, and {late:.0f} later")
            if late > _FLAT * early:
                load.faults.append(f"{name} grew")
    print_faults(load)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2_000)
    parser.add_argument("--at-once", type=int, default=200)
    parser.add_argument("--places", type=int, default=32, help="for the flood to fill")
    parser.add_argument("--queue", type=int, default=1_000, help="for the flood to fill")
    flags = parser.parse_args()
    loads = [Load(flags.runs, flags.at_once, kill=kill) for kill in (False, True)]
    loads.append(Flood(max(flags.runs // 10, 4 * len(CAPS)), flags.places, flags.queue))
    for load in loads:
        anyio.run(load.run)
        report(load)
    return int(any(load.faults for load in loads))


if __name__ == "__main__":
    sys.exit(main())
