"""What a journal costs in Postgres beside SQLite, and how many turns one database carries."""

import secrets
from collections import Counter
from statistics import median
from typing import Any
from unittest import mock

import anyio
import msgspec
import psycopg

from benchmarks.bench import Bench, Failed
from benchmarks.contenders import outlay
from benchmarks.postgres import Postgres, find_programs
from benchmarks.report import print_table, verdict
from benchmarks.trial import Job, Trial
from outlay import Journal

_MOST_TIMES_SQLITE = 1.5
_AMPLE_CAP = 100_000


def measure(bench: Bench) -> None:
    if not find_programs():
        raise Failed("Postgres is not installed")
    steps, crowd = (10, 10) if bench.quick else (200, 200)
    long = Trial(job=Job(steps=steps), warm_up=True)
    many = Trial(job=Job(steps=10), runs=crowd, at_once=True, warm_up=True, latency=0.2)
    trials = {
        "30-step run": Trial(job=Job(steps=30), runs=4, warm_up=True),
        "200-step run": long,
        "200-step run, with a cap": _with(long, tenant_cap=_AMPLE_CAP),
        "200 runs at once": many,
        "200 runs at once, with a cap": _with(many, tenant_cap=_AMPLE_CAP),
    }
    with Postgres() as server:
        rows = [[label, *_cpu(bench, server, trial)] for label, trial in trials.items()]
        print_table("CPU per turn, ms", ["", "SQLite", "Postgres", "Ratio", "Result"], rows)
        rows = [[label, *_load(bench, server, trial)] for label, trial in [*trials.items()][1:]]
    columns = ["", "Statements", "Commits", "Round trips", "Server's time, ms"]
    print_table("Postgres, for each turn", [*columns, "So, turns a second"], rows)


def _with(trial: Trial, **changes: Any) -> Trial:
    return msgspec.structs.replace(trial, **changes)


def _in_a_new_schema(server: Postgres, trial: Trial) -> Trial:
    return _with(trial, journal=f"{server.url}?options=-csearch_path%3Db{secrets.token_hex(4)}")


def _turns(trial: Trial) -> int:
    return trial.runs * (trial.job.steps + 1)


def _cpu(bench: Bench, server: Postgres, trial: Trial) -> list[str]:
    def per_turn(trial: Trial) -> float:
        return 1000 * run(trial).outcome.rounds[0].cpu / _turns(trial)

    with bench.process_of("outlay") as run:
        rounds = range(1 if bench.quick else 5)
        pairs = [(per_turn(trial), per_turn(_in_a_new_schema(server, trial))) for _ in rounds]
    sqlite, postgres = map(median, zip(*pairs, strict=True))
    ratio = postgres / sqlite
    return [
        f"{sqlite:.1f}",
        f"{postgres:.1f}",
        f"{ratio:.2f}",
        verdict(ratio <= _MOST_TIMES_SQLITE),
    ]


def _load(bench: Bench, server: Postgres, trial: Trial) -> list[str]:
    """Writes take turns, so a database carries as many turns as fit into one second of its time."""
    counts: Counter[str] = Counter()
    execute, trial = psycopg.Connection.execute, _in_a_new_schema(server, trial)

    def counting(line: Any, query: Any) -> Any:
        cursor = execute(line, query)
        done = [result.statusmessage for result in cursor.results()]
        counts.update(trips=1, statements=len(done), commits=done.count("COMMIT"))
        return cursor

    async def run() -> float:
        async with Journal(trial.journal):  # So that making its tables isn't counted.
            pass
        before = await _busy_seconds(server)
        async with outlay.start(trial) as solve:
            with mock.patch.object(psycopg.Connection, "execute", counting):
                await anyio.amap(solve, [trial.job.task() for _ in range(trial.runs)])
        return await _busy_seconds(server) - before

    with bench.serving(trial) as url:
        environment = bench.environment(ANTHROPIC_BASE_URL=url)
        with mock.patch.dict("os.environ", environment, clear=True):
            seconds = anyio.run(run) / _turns(trial)
    each = (f"{counts[name] / _turns(trial):.2f}" for name in ("statements", "commits", "trips"))
    return [*each, f"{1000 * seconds:.2f}", f"{1 / seconds:,.0f}"]


async def _busy_seconds(server: Postgres) -> float:
    """By the server's own count, waits for its disk included."""
    await anyio.sleep(1)  # A connection reports as it closes.
    with psycopg.connect(server.url) as line:
        [(milliseconds,)] = line.execute("SELECT sum(active_time) FROM pg_stat_database")
    return float(milliseconds) / 1000
