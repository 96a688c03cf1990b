"""The command: `uv run --group bench python -m benchmarks`."""

import contextlib
import os
import platform
import resource
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import bills, journals, outlay_only, proxy, speed
from benchmarks.bench import NAMES, Bench
from benchmarks.report import print_table, print_targets

COMPARISONS = {
    "cpu": speed.cpu,
    "crowd": speed.crowd,
    "bill": bills.bill,
    "ceiling": bills.ceiling,
}
OUTLAY_ONLY = {
    "recovery": outlay_only.recovery,
    "memory": outlay_only.memory,
    "swarm": outlay_only.swarm,
    "skew": outlay_only.skew,
    "unspent": outlay_only.unspent,
    "startup": outlay_only.startup,
}
TABLES_OF_THEIR_OWN = {"proxy": proxy.measure, "postgres": journals.measure}
SECTIONS = (*COMPARISONS, *OUTLAY_ONLY, *TABLES_OF_THEIR_OWN)
_OPEN_FILES = 8_192


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--only", multiple=True, type=click.Choice(list(NAMES)), help="A contender to run.")
@click.option("--quick", is_flag=True, help="Shrink the work, to check that everything runs.")
def main(sections: tuple[str, ...], only: tuple[str, ...], quick: bool) -> None:
    """Measure Outlay and its peers, and print Markdown tables. By default, run everything."""
    chosen = sections or SECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()} on {machine}. The server is scripted.")
    if quick:
        print("This is a quick check with less work than the labels say: don't quote its figures.")

    targets, rows = [], []
    with (
        tempfile.TemporaryDirectory(prefix="outlay-bench-") as folder,
        contextlib.closing(Bench(only or list(NAMES), Path(folder), quick=quick)) as bench,
    ):
        for name in chosen:
            if name in COMPARISONS:
                print(f"{name}:", file=sys.stderr)
                targets += COMPARISONS[name](bench)
            elif name in TABLES_OF_THEIR_OWN:
                with bench.noting_failure(name):
                    TABLES_OF_THEIR_OWN[name](bench)
            elif "outlay" in bench.contenders:
                with bench.noting_failure(name):
                    rows += OUTLAY_ONLY[name](bench)
    if rows:
        print_table("Outlay alone", ["Measure", "Figure", "Aim", "Result"], rows)
    if targets:
        print_targets(targets)
    if bench.failures:
        print("\n### Failed\n", *bench.failures, sep="\n- ")
        sys.exit(1)


if __name__ == "__main__":
    main()
