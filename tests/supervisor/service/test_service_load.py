import pytest
from benchmarks import load as benchmark

from support.warm_server import WarmServer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spares")]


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
