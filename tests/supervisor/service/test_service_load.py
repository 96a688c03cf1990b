import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

Load = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/load.py"))["Load"]


async def test_a_server_killed_under_load_loses_no_run_and_passes_no_cap():
    load = Load(runs=30, at_once=6, kill=True)
    await load.run()
    assert load.faults == []
    assert load.endings.total() == 30
    assert set(load.endings) == {"completed (done)", "partial (tenant)"}
