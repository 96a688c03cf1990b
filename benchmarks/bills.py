"""What each contender is billed, and whether it keeps to a cap."""

from benchmarks.bench import NAMES, Bench, Measured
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
    bills = {name: [default.usd] for name, (default, _) in found.items()}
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
    worst = {name: [max(share_of_cap(name, run) for run in runs)] for name, runs in found.items()}
    return [Target("Bill ÷ cap, worst of five scenarios", "{:.2f}", worst)]
