"""How often a job that fits its budget is finished: `python -m benchmarks.finish`."""

import argparse
import logging
from collections import Counter
from dataclasses import dataclass
from statistics import mean

import anyio
import trio.testing

from benchmarks.finish_jobs import SHAPES, Job, make_job
from benchmarks.finish_script import Performance
from benchmarks.report import print_table
from outlay import Budget, Supervisor, tool
from outlay.testing import ScriptedModel

SHARES = (0.5, 0.7, 0.85)
"""A job's cost, as a share of its cap."""
AMPLE_USD = 1_000
TASK = "Work through all the records, and report what they show."


@dataclass(frozen=True)
class Attempt:
    cap: float
    bill: float
    shortfall: str | None
    """Why the job is unfinished, if it is."""


async def _attempt(job: Job, cap: float) -> Attempt:
    performance = Performance(job)
    model = ScriptedModel(performance.reply_to, keep_requests=False)
    tools = [tool(performance.read_record, effect="read")]
    async with Supervisor(
        client=model.client(), tools=tools, isolation="task", journal=":memory:", **job.options
    ) as supervisor:
        result = await supervisor.run(TASK, Budget(usd=cap))
    if model.usd > cap:
        raise SystemExit(f"{job.name}: the bill of ${model.usd} passed the cap of ${cap}.")
    if model.refused:
        raise SystemExit(f"{job.name}: the model refused a request: {model.refused[0]}")
    if result.status != "completed":
        return Attempt(cap, model.usd, result.stop_reason)
    return Attempt(cap, model.usd, None if performance.is_complete else "steps left out")


def attempt(job: Job, cap: float) -> Attempt:
    clock = trio.testing.MockClock(autojump_threshold=0)
    return anyio.run(_attempt, job, cap, backend="trio", backend_options={"clock": clock})


def under_each_cap(job: Job) -> dict[float, Attempt]:
    ample = attempt(job, AMPLE_USD)
    if ample.shortfall:
        failed = Attempt(ample.cap, ample.bill, f"{ample.shortfall} with ample money")
        return dict.fromkeys(SHARES, failed)
    return {share: attempt(job, ample.bill / share) for share in SHARES}


def _row(title: str, jobs: list[dict[float, Attempt]]) -> list[str]:
    rates = [mean(not job[share].shortfall for job in jobs) for share in SHARES]
    reasons = Counter(run.shortfall for job in jobs for run in job.values() if run.shortfall)
    stops = ", ".join(f"{reason}: {count}" for reason, count in reasons.most_common())
    return [title, *(f"{rate:.0%}" for rate in [*rates, mean(rates)]), stops or "none"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finish", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, metavar="N", help="jobs of each shape")
    parser.add_argument("--first-seed", type=int, default=0, metavar="N")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    logging.getLogger("outlay").setLevel(logging.ERROR)  # Running short is what is measured.

    by_shape = {shape: [under_each_cap(make_job(shape, n)) for n in seeds] for shape in SHAPES}
    jobs = [job for shaped in by_shape.values() for job in shaped]
    print_table(
        f"Jobs finished, seeds {seeds[0]} to {seeds[-1]}",
        ["Shape", *(f"Cost is {share:.0%} of cap" for share in SHARES), "All", "Unfinished runs"],
        [*(_row(shape, shaped) for shape, shaped in by_shape.items()), _row("**Total**", jobs)],
    )
    unspent = [1 - r.bill / r.cap for job in jobs for r in job.values() if r.shortfall == "usd"]
    if unspent:
        print(f"\nRuns that stopped for money left a mean {mean(unspent):.0%} of the cap unspent.")
    else:
        print("\nNo run stopped for money.")


if __name__ == "__main__":
    main()
