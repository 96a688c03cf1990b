"""A small form of `benchmarks.replicas`."""

import pytest
from benchmarks import replicas
from benchmarks.postgres import Postgres

from support.warm_server import WarmServer

pytestmark = [pytest.mark.slow, pytest.mark.soak]


async def test_under_load_no_run_is_lost_or_doubled_and_no_cap_is_passed(monkeypatch):
    monkeypatch.setattr(replicas.Replicas, "server", WarmServer)
    load = replicas.Replicas(runs=30, at_once=6, lease=2, stop=6, outage=0.5)
    with Postgres(fsync=False) as postgres:
        await load.run_on(postgres)
    assert (load.faults, load.endings.total()) == ([], 30)
    assert set(load.endings) == {"completed (done)", "partial (tenant)"}
