"""How much CPU and time each contender takes.

A shared machine's speed drifts, so the contenders take turns, and medians of passes are compared.
"""

from collections import defaultdict
from statistics import mean, median

from benchmarks import command
from benchmarks.bench import NAMES, Bench, Measure
from benchmarks.report import Target, print_table
from benchmarks.trial import Job, Trial

_PASSES = 7
_COMMAND = "command"
_LABELS = {"outlay": NAMES["outlay"], _COMMAND: "Outlay, through `outlay run`", **NAMES}


def cpu(bench: Bench) -> list[Target]:
    rounds, runs, steps = (1, 1, 40) if bench.quick else (3, 4, 200)
    talkative = Job(steps=10, words=230)
    trials = {
        "30-step run": (Trial(job=Job(steps=30), rounds=rounds, runs=runs, warm_up=True), 3),
        "200-step run": (Trial(job=Job(steps=steps), rounds=rounds, warm_up=True), 5),
        "10-step run, 300 deltas a reply": (
            Trial(job=talkative, rounds=rounds, warm_up=True, delta_size=4),
            3,
        ),
    }
    targets, columns = [], []
    with bench.everyone() as contenders:
        for label, (trial, times_better) in trials.items():
            columns.append(found := _by_turns(bench, contenders, trial))
            title = f"CPU per turn, {label}"
            targets.append(Target(title, "{:.1f} ms", found, times_better))
            if _COMMAND in found:
                as_command = found | {"outlay": found[_COMMAND]}
                title += ", `outlay run`"
                targets.append(Target(title, "{:.1f} ms", as_command, times_better))
    rows = [
        [label, *(f"{median(found[name]):.1f}" if name in found else "" for found in columns)]
        for name, label in _LABELS.items()
        if name in columns[0]
    ]
    print_table("CPU per turn, ms", ["Contender", *trials], rows)
    return targets


def _by_turns(bench: Bench, contenders: dict[str, Measure], trial: Trial) -> dict[str, list[float]]:
    """The milliseconds that a turn took in each pass."""
    found, steps = defaultdict[str, list[float]](list), trial.job.steps
    for _ in range(1 if bench.quick else _PASSES):
        for name, measure in contenders.items():
            with bench.noting_failure(NAMES[name]):
                seconds = median(each.cpu for each in measure(trial).outcome.rounds)
                # The job's turns, so that any calls that a contender adds count against it.
                found[name].append(1000 * seconds / (trial.runs * (steps + 1)))
        if "outlay" in contenders and not trial.delta_size:
            with bench.noting_failure(_LABELS[_COMMAND]):
                seconds = mean(command.cpu_seconds(bench, steps) for _ in range(trial.runs))
                found[_COMMAND].append(1000 * seconds / steps)
    return dict(found)


def crowd(bench: Bench) -> list[Target]:
    runs, passes = (10, 1) if bench.quick else (200, _PASSES)
    trial = Trial(job=Job(steps=10), runs=runs, at_once=True, warm_up=True, latency=0.2)
    found = defaultdict[str, list[tuple[float, float, float]]](list)
    for _ in range(passes):
        for name, outcome in bench.each(lambda measure: measure(trial).outcome).items():
            found[name].append((outcome.rounds[0].wall, outcome.rounds[0].cpu, outcome.peak_mb))
    rows = []
    for name, figures in found.items():
        wall, cpu, peak = map(median, zip(*figures, strict=True))
        rows.append([NAMES[name], f"{wall:.1f}", f"{cpu:.1f}", f"{peak:.0f}"])
    title = f"{runs} runs at once × 10 steps"
    print_table(title, ["Contender", "Wall, s", "CPU, s", "Peak RSS, MB"], rows)
    walls = {name: [wall for wall, *_ in figures] for name, figures in found.items()}
    return [Target(f"{title}, wall time", "{:.1f} s", walls, 4)]
