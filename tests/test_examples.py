import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from support.forking import Forked

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def plain_pytest(monkeypatch):
    """The examples run pytest, which would load this project's plugins each time."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(script):
    ran = Forked.run(EXAMPLES / script)
    assert ran.returncode == 0, ran.err
    return ran.out


def test_the_hotel_search_shows_each_kind_of_result():
    *results, answer = output_of("hotel_search.py").split("\n\n")
    invalid, empty, limited, found = map(json.loads, results)
    assert invalid["errors"] == {"check_out": "must be after check_in"}
    assert (empty["status"], empty["total_matches"]) == ("success", 0)
    assert (limited["error_type"], limited["retry_after_ms"]) == ("rate_limit", 1_000)
    assert found["total_matches"] == 1
    assert answer.startswith("Hotel(name='Old Tram Inn'")


def test_the_failing_test_is_fixed():
    assert "completed, verified: True, changed: ['invoice.py']" in output_of("fix_a_test/main.py")


def test_failing_tests_are_fixed_unattended_with_no_other_flag(outlay, monkeypatch):
    example = runpy.run_path(EXAMPLES / "fix_a_test/main.py")
    shutil.copytree(example["REPOSITORY"], outlay.workspace, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    model = outlay.serve(example["scripted_model"]("pytest -q"))
    ran = outlay("run", "fix the failing tests", "--usd", "5", "--check", "pytest -q")
    assert (ran.code, "pytest -q: the answer passes" in ran.err) == (0, True)
    before, _, _, after = model.requests[-2].results
    assert (before["data"]["exit_code"], after["data"]["exit_code"]) == (1, 0)
