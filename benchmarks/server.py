"""The scripted server. A line with a trial gets a URL; the next line gets that trial's tally."""

import sys
import time
from collections import Counter

import msgspec

from benchmarks.trial import FINISHED, Job, Tally, Trial
from outlay.testing import Reply, Request, ScriptedModel, call


class Jobs:
    """Counts steps by job, not by turn: Outlay carries a long job on in a new conversation."""

    def __init__(self) -> None:
        self.tally = Tally()
        self._requests: Counter[str] = Counter()
        self._steps: Counter[str] = Counter()
        self._finished: set[str] = set()
        self._hung_at: dict[str, float] = {}

    def __call__(self, request: Request) -> Reply | None:
        if not request.may_call or "submit_verdict" in request.tools:
            return None
        job = Job.found_in(request.opening)
        if "submit_plan" in request.tools:
            return _plan(job) if job.parts else None
        if job.parts:
            handed_on = [("subagent", {"task": task}) for task in job.subtasks()]
            return Reply(FINISHED) if request.turn else Reply(calls=handed_on)
        return self._work(job)

    def _work(self, job: Job) -> Reply:
        self._requests[job.name] += 1
        under_way = len(self._requests) - len(self._finished)
        self.tally.most_at_once = max(self.tally.most_at_once, under_way)
        step = self._steps[job.name]
        if step >= job.steps:
            return self._finish(job)
        query = {"query": f"{job.name} topic {step}", "size": job.size}
        if self._requests[job.name] % (job.cuts + 1):
            return Reply("word " * job.words, [("lookup", query)], fault="cut")
        self._steps[job.name] += 1
        if job.hangs and step == 0:
            self._hung_at[job.name] = time.monotonic()
            return call("hang")
        return Reply("word " * job.words, [("lookup", query)])

    def _finish(self, job: Job) -> Reply:
        self._finished.add(job.name)
        self.tally.finished = len(self._finished)
        if job.name in self._hung_at:
            self.tally.hung_seconds.append(time.monotonic() - self._hung_at.pop(job.name))
        return Reply(FINISHED, delay=job.pings)


def _plan(job: Job) -> Reply:
    goals = enumerate(job.subtasks())
    subtasks = [{"id": f"part{index}", "goal": goal, "weight": 1} for index, goal in goals]
    return call("submit_plan", subtasks=subtasks)


def main() -> None:
    for line in sys.stdin:
        trial, jobs = msgspec.json.decode(line, type=Trial), Jobs()
        model = ScriptedModel(
            jobs, latency=trial.latency, delta_size=trial.delta_size, keep_requests=False
        )
        with model.serve() as url:
            print(msgspec.json.encode(url).decode(), flush=True)
            sys.stdin.readline()
        bill = {name: getattr(model, name) for name in ("usd", "tokens", "calls", "refused")}
        print(msgspec.json.encode(msgspec.structs.replace(jobs.tally, **bill)).decode(), flush=True)


if __name__ == "__main__":
    main()
