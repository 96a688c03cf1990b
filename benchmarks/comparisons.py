"""The sections that every contender runs."""

from statistics import mean, median

from benchmarks import command
from benchmarks.bench import NAMES, Bench, Measure, Measured
from benchmarks.report import Target, print_table
from benchmarks.trial import CAP_TOKENS, CAP_USD, ENDLESS, Job, Trial

RUNAWAY = Job(steps=ENDLESS, size=6_000, words=400)
_OVERSPENDERS = {
    "Runaway": RUNAWAY,
    "Huge results": Job(steps=ENDLESS, size=400_000),
    "Endless reply": Job(steps=ENDLESS, words=100_000),
    "Eight at once": Job(parts="+".join([str(ENDLESS)] * 8), size=6_000, words=400),
    "Cut connections": Job(steps=ENDLESS, words=400, cuts=2),
}


def cpu(bench: Bench) -> list[Target]:
    rounds = 1 if bench.quick else 3
    trials = {
        # Several short runs to a round, since the kernel reports a worker's CPU in 10 ms ticks.
        "30-step run": Trial(
            job=Job(steps=30), rounds=rounds, runs=1 if bench.quick else 4, warm_up=True
        ),
        "200-step run": Trial(job=Job(steps=40 if bench.quick else 200), rounds=rounds),
        "10-step run, 300 deltas a reply": Trial(
            job=Job(steps=10, words=230), rounds=rounds, delta_size=4
        ),
    }

    def per_turn(measure: Measure) -> dict[str, float]:
        # The job's turns, so that any calls that a contender adds count against it.
        return {
            label: 1000
            * median(r.cpu for r in measure(trial).outcome.rounds)
            / (trial.runs * (trial.job.steps + 1))
            for label, trial in trials.items()
        }

    found = bench.each(per_turn)
    rows = [[NAMES[name], *(f"{ms:.1f}" for ms in row.values())] for name, row in found.items()]
    targets = [
        Target(f"CPU per turn, {label}", "{:.1f} ms", {n: found[n][label] for n in found}, times)
        for label, times in zip(trials, (3, 5, 3), strict=True)
    ]
    if "outlay" in found:
        with bench.noting_failure("Outlay, through `outlay run`"):
            figures = [_through_command(bench, trial) for trial in list(trials.values())[:2]]
            rows.insert(1, ["Outlay, through `outlay run`", *(f"{ms:.1f}" for ms in figures), ""])
            targets += [
                Target(
                    f"{t.measure}, `outlay run`",
                    t.unit,
                    {**t.figures, "outlay": ms},
                    t.times_better,
                )
                for t, ms in zip(targets, figures, strict=False)
            ]
    print_table("CPU per turn, ms", ["Contender", *trials], rows)
    return targets


def _through_command(bench: Bench, trial: Trial) -> float:
    runs, steps = range(trial.rounds * trial.runs), trial.job.steps
    return 1000 * mean(command.cpu_seconds(bench, steps) for _ in runs) / steps


def crowd(bench: Bench) -> list[Target]:
    runs = 10 if bench.quick else 200
    trial = Trial(job=Job(steps=10), runs=runs, at_once=True, warm_up=True, latency=0.2)
    found = bench.each(lambda measure: measure(trial).outcome)
    title = f"{runs} runs at once × 10 steps"
    rows = [
        [NAMES[name], f"{o.rounds[0].wall:.1f}", f"{o.rounds[0].cpu:.1f}", f"{o.peak_mb:.0f}"]
        for name, o in found.items()
    ]
    print_table(title, ["Contender", "Wall, s", "CPU, s", "Peak RSS, MB"], rows)
    walls = {name: outcome.rounds[0].wall for name, outcome in found.items()}
    return [Target(f"{title}, wall time", "{:.1f} s", walls, 4)]


def bill(bench: Bench) -> list[Target]:
    job = Job(steps=30, size=6_000)
    trials = Trial(job=job, defaults=True), Trial(job=job)
    found = bench.each(lambda measure: [measure(trial).tally for trial in trials])
    rows = [
        [NAMES[name], f"${default.usd:.3f}", default.calls, f"${cached.usd:.3f}"]
        for name, (default, cached) in found.items()
    ]
    columns = ["Contender", "Default settings", "Calls", "Caching on; no plan or verifier"]
    print_table("Bill for 30 steps", columns, rows)
    bills = {name: default.usd for name, (default, _) in found.items()}
    return [Target("Bill for 30 steps at default settings", "${:.2f}", bills, 5)]


def ceiling(bench: Bench) -> list[Target]:
    def share_of_cap(name: str, run: Measured) -> float:
        return run.tally.tokens / CAP_TOKENS if name == "strands" else run.tally.usd / CAP_USD

    def cell(name: str, run: Measured) -> str:
        return f"{share_of_cap(name, run):.2f}{'' if run.outcome.answers else ', no answer'}"

    trials = [Trial(job=job, cap_usd=CAP_USD, latency=0.05) for job in _OVERSPENDERS.values()]
    found = bench.each(lambda measure: [measure(trial) for trial in trials])
    rows = [[NAMES[name], *(cell(name, run) for run in runs)] for name, runs in found.items()]
    title = f"Bill ÷ cap of ${CAP_USD} (Strands: tokens ÷ cap of {CAP_TOKENS:,})"
    print_table(title, ["Contender", *_OVERSPENDERS], rows)
    worst = {name: max(share_of_cap(name, run) for run in runs) for name, runs in found.items()}
    return [Target("Bill ÷ cap, worst of five scenarios", "{:.2f}", worst)]
