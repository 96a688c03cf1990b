"""`outlay report`, and the view that it embeds. test_page.py opens it in a browser."""

import json
import re
import subprocess
import sys

import msgspec
import pytest

from outlay import Budget, Supervisor, tool, web
from outlay.store.journal import Journal
from outlay.testing import ScriptedModel, call
from outlay.web.entries import LONGEST_EXCERPT, Called
from outlay_workers.builtins import write_file

pytestmark = pytest.mark.slow

ANSWER = "</script><!-- \u202e \x1b[2J \u2028 é"
WITHOUT_THE_EXTRA = (
    "import sys; sys.modules.update(starlette=None, uvicorn=None, anthropic=None);"
    "from outlay.cli import main; main()"
)


@tool(effect="read")
def count(number: int) -> int:
    """Count."""
    return number


async def finished_run(script, folder):
    client, tools = ScriptedModel(script).client(), [count, write_file]
    async with Supervisor(client=client, tools=tools, isolation="task", dir=folder) as supervisor:
        result = await supervisor.run("Work.", Budget(usd=5), plan=False, verify=False)
    assert result.status == "completed"
    return result.run_id


@pytest.fixture
async def run_id(tmp_path_factory):
    content = "x" * 2 * LONGEST_EXCERPT + "the file's end"
    script = [call("write_file", path="big.txt", content=content), ANSWER]
    return await finished_run(script, tmp_path_factory.mktemp("private-workspace"))


def report(*arguments, cwd):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, "report", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


async def test_it_is_written_here_with_no_path_whole_file_or_live_markup(run_id, tmp_path):
    done = report(run_id, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, f"outlay-{run_id}.html\n"), done.stderr
    html = (tmp_path / done.stdout.strip()).read_text(encoding="utf-8")
    data = re.search('id="views">(.*?)</script>', html)[1]
    assert data.isascii() and data.isprintable() and "<" not in data
    finished = json.loads(data)[-1]["entries"][-1]
    assert (finished["answer"], finished["changed_files"]) == (ANSWER, ["big.txt"])
    assert "private-workspace" not in html
    assert "the file's end" not in html
    assert report(run_id, "-o", "-", cwd=tmp_path).stdout == html


async def test_it_replaces_a_report_and_nothing_else(run_id, tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html>\n<p>Mine.")
    refused = report(run_id, "-o", "index.html", cwd=tmp_path)
    assert refused.returncode == 2
    assert "index.html exists and is not a report" in refused.stderr
    assert (tmp_path / "index.html").read_text() == "<!doctype html>\n<p>Mine."
    assert [report(run_id, "-o", "r.html", cwd=tmp_path).returncode for _ in range(2)] == [0, 0]


async def test_an_unknown_run_or_folder_is_named_and_leaves_no_file(run_id, tmp_path):
    unknown, nowhere = report("nope", cwd=tmp_path), report(run_id, "-o", "gone/", cwd=tmp_path)
    assert (unknown.returncode, nowhere.returncode) == (2, 2)
    assert "There is no run 'nope'" in unknown.stderr
    assert f"Can't write gone/outlay-{run_id}.html" in nowhere.stderr
    assert not list(tmp_path.iterdir())


async def test_a_long_run_is_viewed_in_parts_and_then_costs_next_to_nothing(tmp_path):
    run_id = await finished_run([*(call("count", number=n) for n in range(150)), "Done."], tmp_path)
    async with Journal() as journal:
        views = [await web.view(journal, run_id)]
        while views[-1].more:
            views.append(await web.view(journal, run_id, views[-1].seq))
        latest = await web.view(journal, run_id, views[-1].seq)

    assert len(views) > 1
    turns = [entry.turn for view in views for entry in view.entries if isinstance(entry, Called)]
    assert turns == list(range(1, 152))
    assert latest == msgspec.structs.replace(views[-1], entries=[])
