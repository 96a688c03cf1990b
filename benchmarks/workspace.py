"""What snapshots and searches cost in a large repository: `python -m benchmarks.workspace`."""

import itertools
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.report import print_table, verdict
from outlay import BUILTIN_TOOLS, Budget, Supervisor
from outlay.testing import Reply, Request, ScriptedModel, call

AIMS = {10_000: 0.1, 100_000: 1.0}
"""By the number of files, the seconds that snapshots may add to a command."""
_PER_FOLDER, _ROUNDS = 20, 7
_GIT = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "gc.auto=0"]


def repository(root: Path, files: int) -> Path:
    for number in range(files):
        folder = number // _PER_FOLDER
        file = root / f"package{folder // _PER_FOLDER}/part{folder}/module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"value_{number}_{line} = {line}\n" for line in range(80)))
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "start"]):
        subprocess.run([*_GIT, *words], cwd=root, check=True)
    return root


def seconds_of(calls: list[Reply], root: Path) -> list[float]:
    """For each call, from the request that asks for it until the one that has its result."""
    times = []

    def script(request: Request) -> Reply | str:
        times.append(time.perf_counter())
        if any(result["status"] != "success" for result in request.last_results):
            raise RuntimeError(request.last_results)
        return calls[request.turn] if request.turn < len(calls) else "Done."

    model, journal = ScriptedModel(script), root.with_suffix(".db")
    supervisor = Supervisor(client=model.client(), tools=BUILTIN_TOOLS, journal=journal, dir=root)
    result = supervisor.run_sync("Work.", Budget(usd=10), plan=False, verify=False)
    if result.status != "completed":
        raise SystemExit(f"The run ended {result.status}: {result.error or model.refused}")
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def commands(root: Path) -> tuple[float, float]:
    """The seconds of a run's first command, and of a later one."""
    calls = [call("shell", command=f"echo {n} >> note{n}.txt") for n in range(1 + _ROUNDS)]
    first, *later = seconds_of(calls, root)
    return first, median(later)


def searches(root: Path) -> tuple[float, float]:
    """The seconds of `search_files`, and of `git grep`."""
    patterns, gits = [rf"value_{n}_7\b" for n in range(_ROUNDS)], []
    for pattern in patterns:
        began = time.perf_counter()
        subprocess.run([*_GIT, "grep", "-nE", pattern], cwd=root, check=True, capture_output=True)
        gits.append(time.perf_counter() - began)
    ours = seconds_of([call("search_files", pattern=each) for each in patterns], root)
    return median(ours), median(gits)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        base_first, base = commands(repository(Path(folder, "one"), 1))
        for files, aim in AIMS.items():
            root = repository(Path(folder, str(files)), files)
            (first, later), (ours, gits) = commands(root), searches(root)
            figures = first - base_first, later - base, ours, gits
            met = later - base < aim and ours <= 3 * gits
            rows.append([f"{files:,}", *(f"{each:.2f}" for each in figures), verdict(met)])
    columns = ["Files", "First command", "Later command", "search_files", "git grep", "Aims"]
    print_table(f"Seconds, beyond the {base:.2f} of a command among no files", columns, rows)


if __name__ == "__main__":
    main()
