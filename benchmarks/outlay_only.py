"""Figures for Outlay alone. Each section gives rows of measure, figure, aim and result."""

import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import command
from benchmarks.bench import Bench, Failed, Measured
from benchmarks.bills import RUNAWAY
from benchmarks.contenders.outlay_tools import HANG_LIMIT
from benchmarks.report import verdict
from benchmarks.trial import Job, Trial

Rows = list[list[str]]

_SKEWED_PARTS = [40, 40, 2, 2, 2, 2, 2, 2]
_LOOSEST_CAP = 8
"""As a multiple of the job's cost."""


def _measure(bench: Bench, trial: Trial) -> Measured:
    with bench.process_of("outlay") as measure:
        return measure(trial)


def recovery(bench: Bench) -> Rows:
    trial = Trial(job=Job(steps=2, hangs=True), runs=2 if bench.quick else 7, warm_up=True)
    late = median(_measure(bench, trial).tally.hung_seconds) - HANG_LIMIT
    label = "From a tool's limit to its replacement's first result"
    return [[label, f"{late:.2f} s", "under 0.3 s", verdict(late < 0.3)]]


def memory(bench: Bench) -> Rows:
    workers = _measure(bench, Trial(job=Job(steps=10), warm_up=True)).outcome.idle_workers
    if not workers:
        raise Failed("no worker process was left idle")
    worker = max(workers, key=lambda worker: worker.rss_mb)
    rss, pss = worker.rss_mb, worker.pss_with_keeper_mb
    rows = [["Idle worker process, RSS", f"{rss:.1f} MB", "under 30 MB", verdict(rss < 30)]]
    if pss is not None:
        rows.append(["Idle worker process and its keeper, PSS", f"{pss:.1f} MB", "", ""])
    return rows


def swarm(bench: Bench) -> Rows:
    runs = 100 if bench.quick else 2_000
    measured = _measure(bench, Trial(job=Job(steps=3), runs=runs, at_once=True, latency=10))
    at_once, peak = measured.tally.most_at_once, measured.outcome.peak_mb
    figure = f"{peak:.0f} MB, with {at_once:,} under way at once"
    met = verdict(peak < 1024 and at_once == runs)
    return [[f"{runs:,} task workers × 3 steps, peak RSS", figure, "under 1 GB", met]]


def skew(bench: Bench) -> Rows:
    job = Job(parts="+".join(map(str, _SKEWED_PARTS)))
    with bench.process_of("outlay") as measure:
        cost = measure(Trial(job=job)).tally.usd
        too_small, enough = cost, _LOOSEST_CAP * cost
        for _ in range(3 if bench.quick else 10):
            cap = math.sqrt(too_small * enough)
            if measure(Trial(job=job, cap_usd=cap)).tally.finished == len(_SKEWED_PARTS):
                enough = cap
            else:
                too_small = cap
    if enough == _LOOSEST_CAP * cost:
        raise Failed(f"a job that costs ${cost:.3f} didn't finish under ${too_small:.3f}")
    figure = f"${enough:.3f}; the job costs {cost / enough:.1%} of it"
    label = "Smallest cap under which a skewed plan finishes"
    return [[label, figure, "at least 80%", verdict(cost / enough >= 0.8)]]


def unspent(bench: Bench) -> Rows:
    rows = []
    with bench.process_of("outlay") as measure:
        for cap in [0.25] if bench.quick else [0.25, 1, 5]:
            run = measure(Trial(job=RUNAWAY, cap_usd=cap))
            if run.outcome.errors:
                raise Failed(run.outcome.errors[0])
            left = cap - run.tally.usd
            label = f"Left unspent by a runaway, of ${cap:.2f}"
            rows.append([label, f"${left:.3f} ({left / cap:.0%})", "", ""])
    return rows


def startup(bench: Bench) -> Rows:
    def seconds(*words: str | Path) -> float:
        began = time.perf_counter()
        if subprocess.run(words, stdout=subprocess.DEVNULL, check=False).returncode:
            raise Failed(f"{Path(words[0]).name} failed")
        return time.perf_counter() - began

    outlay, repeats = Path(sys.executable).with_name("outlay"), range(1 if bench.quick else 5)
    ours = median(seconds(outlay, "--help") for _ in repeats)
    sdk = median(seconds(sys.executable, "-c", "import anthropic") for _ in repeats)
    figure = f"{ours:.2f} s ÷ {sdk:.2f} s = {ours / sdk:.2f}"
    whole = median(command.run(bench, Job()) for _ in repeats)
    return [
        ["`outlay --help` ÷ `import anthropic`", figure, "under 0.25", verdict(ours < sdk / 4)],
        ["`outlay run`, from its start to its end after one call", f"{whole:.2f} s", "", ""],
    ]
