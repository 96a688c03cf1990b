"""Loads three real `outlay serve` replicas on one Postgres: `python -m benchmarks.replicas`.

Meanwhile one is killed and replaced, another is stopped and continued, and Postgres crashes. The
replicas share their folder of workspaces, and nothing else.
"""

import argparse
import json
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import httpx2

from benchmarks import load, replica_tools
from benchmarks.load import CAPS, Load
from benchmarks.postgres import Postgres
from outlay import Journal, events
from outlay.testing import Reply, Request, ScriptedModel, call, wire
from outlay.testing.server import serving

REPLICAS = 3
LONGEST_TAKEOVER = 30.0
_PATIENCE_SECONDS = 600
_ANYONE = ""
_NOTICING_SECONDS = 1.0
"""For this long, requests still go to a replica that is down, as a load balancer's would."""


class Replicas(Load):
    server = load.Server

    def __init__(
        self, runs: int, at_once: int, *, lease: float = 15, stop: float = 60, outage: float = 20
    ) -> None:
        super().__init__(runs, at_once, kill=True)
        self.lease, self.stop, self.outage = lease, stop, outage
        self.models = {
            name: ScriptedModel(_script, latency=0.05, keep_requests=False) for name in CAPS
        }
        self.takeovers: dict[str, list[float]] = {"killed": [], "stopped": []}
        """For each run that was taken over, the seconds from the signal until it was resumed."""
        self.unknown_outcomes = self.taken_from_the_living = 0
        self._struck: dict[str, float] = {}
        self._due: dict[str, Callable[[], None]] = {}
        self._down: set[int] = set()
        self._let_in = 0.35
        self._seen: dict[str, int] = {}
        self._no_diff: set[str] = set()

    async def run(self) -> None:
        with Postgres() as postgres:
            await self.run_on(postgres)

    async def run_on(self, postgres: Postgres) -> None:
        url = f"{postgres.url}?lease={self.lease}"
        with ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._model_url = self._stack.enter_context(serving(self._answer, None))
            self._flags = ["--journal", url, "--dir", self._folder / "workspaces"]
            self._flags += ["--tools", replica_tools.__file__, "--drain", 0]
            self._replicas = [await self._new_replica(n) for n in range(REPLICAS)]
            async with Journal(url) as journal:
                self._tokens = {}
                for name, cap in self.caps.items():
                    await journal.tenants.set(name, usd=cap)
                    self._tokens[name] = await journal.tokens.create(name)
                async with anyio.create_task_group() as group:
                    group.start_soon(self._strike, postgres)
                    await self._drive(journal)
                await self._audit(journal)
                await self._audit_runs(journal)

    async def _new_replica(self, name: object) -> load.Server:
        # Each reaches the model by a path of its own, which shows when it has a call in flight.
        model_url = f"{self._model_url}/replica-{name}"
        replica = self.server(self._folder / f"home-{name}", model_url, self._flags)
        await anyio.to_thread.run_sync(replica.start)
        self._stack.callback(replica.kill)
        return replica

    async def _answer(self, path: str, content: bytes) -> wire.Response:
        _, caller, path = path.split("/", 2)
        if strike := self._due.pop(caller, None) or self._due.pop(_ANYONE, None):
            strike()
        return await super()._answer(f"/{path}", content)

    async def _strike(self, postgres: Postgres) -> None:
        await self._signal(0, signal.SIGKILL, "killed")
        await anyio.sleep(1.5 * self.lease)  # So that it is the others who carry its runs on.
        self._replicas[0] = await self._new_replica("replacement")
        self._down.clear()
        self._let_in = 0.8
        await self._signal(1, signal.SIGSTOP, "stopped")
        await anyio.sleep(self.stop - _NOTICING_SECONDS)
        self._replicas[1].process.send_signal(signal.SIGCONT)
        self._down.clear()
        self._let_in = 0.9
        await self._until_more_have_ended()
        self._let_in = 1.0
        await self._in_mid_call(_ANYONE, "the outage", postgres.stop)
        await anyio.sleep(self.outage)
        await anyio.to_thread.run_sync(postgres.start)

    async def _signal(self, replica: int, number: int, what: str) -> None:
        process = self._replicas[replica].process
        await self._until_more_have_ended()
        await self._in_mid_call(f"replica-{replica}", what, lambda: process.send_signal(number))
        await anyio.sleep(_NOTICING_SECONDS)
        self._down.add(replica)

    async def _in_mid_call(self, caller: str, what: str, fault: Callable[[], None]) -> None:
        def strike() -> None:
            fault()
            self._struck[what] = time.time()

        self._due[caller] = strike
        with anyio.fail_after(_PATIENCE_SECONDS):
            while what not in self._struck:
                await anyio.sleep(0.02)

    async def _until_more_have_ended(self) -> None:
        enough = self.endings.total() + self.runs // 30
        while self.endings.total() < enough:
            await anyio.sleep(0.02)

    async def _client(self, numbers: Iterator[int]) -> None:
        # A stream's keep-alive comes every 15 s.
        setup: dict[str, Any] = {"trust_env": False, "verify": False, "timeout": self.lease * 4 / 3}
        async with httpx2.AsyncClient(**setup) as http:
            for number in numbers:
                with anyio.fail_after(_PATIENCE_SECONDS):
                    await self._hold_back(number)
                    run = await self._one_run(http, number)
                self.endings[f"{run['status']} ({run['stop_reason']})"] += 1

    async def _hold_back(self, number: int) -> None:
        """So that on a fast machine, too, there are runs left for each fault to meet."""
        while number >= self._let_in * self.runs:
            await anyio.sleep(0.05)

    async def _one_run(self, http: httpx2.AsyncClient, number: int) -> dict[str, Any]:
        """It is started on one replica, followed on the next, and approved on the third."""
        tenant = list(CAPS)[number % len(CAPS)]
        http.headers["Authorization"] = f"Bearer {self._tokens[tenant]}"
        body, key = {"task": f"Job {number} of {tenant}."}, {"Idempotency-Key": str(number)}
        run_id = None
        while True:
            up = [each for n, each in enumerate(self._replicas) if n not in self._down]
            first, second, third = (
                f"http://127.0.0.1:{up[(number + n) % len(up)].port}" for n in range(REPLICAS)
            )
            third = third if third != first else second
            try:
                if not run_id:
                    started = await http.post(f"{first}/runs", json=body, headers=key)
                    run_id = started.raise_for_status().json()["run_id"]
                await self._follow(http, second, run_id)
                run: dict[str, Any] = (
                    (await http.get(f"{third}/runs/{run_id}")).raise_for_status().json()
                )
                for request in run["approvals"]:
                    at = f"{third}/approvals/{request['id']}"
                    answer = await http.post(at, json={"approved": True})
                    if answer.status_code != httpx2.codes.CONFLICT:  # An earlier try got there.
                        answer.raise_for_status()
                if run["result"] and run["status"] != "waiting":
                    await self._follow(http, second, run_id)
                    diff = (await http.get(f"{second}/runs/{run_id}/diff")).raise_for_status()
                    if run["status"] == "completed" and f"+Work {number}" not in diff.text:
                        self._no_diff.add(run_id)
                    return run
            except httpx2.HTTPStatusError as error:
                if error.response.status_code != httpx2.codes.SERVICE_UNAVAILABLE:
                    raise
                await anyio.sleep(0.2)
            except httpx2.TransportError:
                await anyio.sleep(0.2)

    async def _follow(self, http: httpx2.AsyncClient, replica: str, run_id: str) -> None:
        after = {"Last-Event-ID": str(self._seen.setdefault(run_id, 0))}
        async with http.stream("GET", f"{replica}/runs/{run_id}/events", headers=after) as stream:
            async for line in stream.raise_for_status().aiter_lines():
                self.resumed += line == "event: run_resumed"
                if line.startswith("data: "):
                    self._seen[run_id] += 1
                    if (seq := json.loads(line[6:])["seq"]) != self._seen[run_id]:
                        self.faults.append(f"{run_id} sent {seq} in place of {self._seen[run_id]}")

    async def _audit_runs(self, journal: Journal) -> None:
        deliveries = Counter((self._folder / "deliveries.txt").read_text().split())
        for record in await journal.runs(limit=2 * self.runs):
            history = [event async for event in journal.events(record.run_id)]
            self._note_takeovers(history)
            results = [e for e in history if isinstance(e, events.ToolEnded)]
            unknown = {e.tool for e in results if "outcome_unknown" in e.result}
            self.unknown_outcomes += len(unknown)
            times = deliveries[record.task.split()[1]]
            if times > 1 or not (times or "deliver" in unknown or record.status == "partial"):
                self.faults.append(f"{record.run_id} was delivered {times} times")
            if record.run_id in self._no_diff and "write_file" not in unknown:
                self.faults.append(f"{record.run_id}'s diff lacks its file")
            if self._seen[record.run_id] != len(history):
                self.faults.append(f"{record.run_id}'s client missed its last events")
        for what, seconds in self.takeovers.items():
            if not seconds or max(seconds) > LONGEST_TAKEOVER:
                self.faults.append(f"The {what} replica's runs were taken over after {seconds} s")

    def _note_takeovers(self, history: list[events.AnyEvent]) -> None:
        """A resume that no ending came before follows a burial."""
        has_ended = False
        for event in history:
            if isinstance(event, events.RunResumed) and not has_ended:
                since = {what: event.at - at for what, at in self._struck.items() if at < event.at}
                what = min(since, key=since.__getitem__, default="")
                if what in self.takeovers:
                    self.takeovers[what].append(since[what])
                else:
                    self.taken_from_the_living += 1
            if isinstance(event, events.RunResumed | events.RunEnded):
                has_ended = isinstance(event, events.RunEnded)


def _script(request: Request) -> Reply | str | None:
    if "deliver" not in request.tools or any(t.startswith("submit_") for t in request.tools):
        return None
    if request.turn >= 2 or not request.may_call:
        return "It is delivered."
    job = int(re.findall(r"Job (\d+) of", request.opening)[0])
    if request.turn:
        return call("deliver", job=job)
    return call("write_file", path=f"jobs/{job}.txt", content=f"Work {job}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2_000)
    parser.add_argument("--at-once", type=int, default=100)
    flags = parser.parse_args()
    replicas = Replicas(flags.runs, flags.at_once)
    anyio.run(replicas.run)
    print(f"{replicas.runs} runs, {replicas.at_once} at a time, on {REPLICAS} replicas")
    load.print_money(replicas)
    for what, seconds in replicas.takeovers.items():
        print(f"  {len(seconds)} runs of the {what} one went on within {max([0, *seconds]):.1f} s")
    print(f"  {replicas.unknown_outcomes} changes had an unknown outcome")
    if count := replicas.taken_from_the_living:
        replicas.faults.append(f"{count} runs were taken from replicas that were alive")
    load.print_faults(replicas)
    return int(bool(replicas.faults))


if __name__ == "__main__":
    sys.exit(main())
