import importlib.util
from pathlib import Path

import pytest

from support.command import wait_until
from support.forking import Forked

pytestmark = pytest.mark.slow

spec = importlib.util.spec_from_file_location(
    "load", Path(__file__).parents[3] / "benchmarks/load.py"
)
spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))


class WarmServer(benchmark.Server):
    def start(self):
        self.process = Forked(*self.arguments, env=self.environment)
        wait_until(lambda: self.process.out)
        self.port = int(self.process.out.splitlines()[0].rpartition(":")[2])

    def kill(self):
        self.process.__exit__()


@pytest.mark.soak
async def test_a_server_killed_under_load_loses_no_run_and_passes_no_cap(monkeypatch):
    monkeypatch.setattr(benchmark, "Server", WarmServer)
    load = benchmark.Load(runs=30, at_once=6, kill=True)
    await load.run()
    assert load.faults == []
    assert load.endings.total() == 30
    assert set(load.endings) == {"completed (done)", "partial (tenant)"}


async def test_other_tenants_runs_start_while_one_floods_the_server(monkeypatch):
    monkeypatch.setattr(benchmark, "Server", WarmServer)
    # The flood never ends, so any bound tells, and a busy machine can't keep to a second.
    load = benchmark.Flood(runs=5, places=1, queue=3, within=20)
    load.at_once = 1
    await load.run()
    assert (load.faults, load.endings.total()) == ([], 5)
    assert load.waits
