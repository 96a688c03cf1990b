"""The manual's examples run, its figures add up, and its links and flags exist."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest

from outlay import load_plan
from outlay.cli import outlay as commands
from outlay.money.ledger import RUN, Ledger, LedgerError
from outlay.state.phases import Phase
from outlay.testing import ScriptedModel
from outlay_protocol.budget import NANO, Amount
from support.forking import Forked

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    fenced = re.compile(rf"```{language}\n(.*?)```", re.S)
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(fenced.findall(page.read_text()))
    ]


def table_under(page, heading):
    """The rows of the section's table, each a dict by column."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", section.replace("`", ""), re.M)
    columns, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def cents(figure):
    return Amount(int(figure) * NANO // 100)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code, outlay):
    model = outlay.serve(ScriptedModel())
    (outlay.workspace / "example.py").write_text(code)
    ran = Forked.run("example.py")
    assert (ran.returncode, model.refused) == (0, []), ran.err


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands_parse(script):
    for line in re.findall(r"^(?:\./dev )?outlay (.*)", script.replace("\\\n", " "), re.M):
        command, words = commands, shlex.split(re.split(r" [>|&] | &$", line)[0], comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        assert command.make_context("outlay", words).args == []


@pytest.mark.parametrize("text", blocks("yaml"))
def test_plans_load(text, tmp_path):
    (tmp_path / "plan.yaml").write_text(text)
    assert load_plan(tmp_path / "plan.yaml").fault(["read_file", "search_files"]) is None


@pytest.mark.parametrize("text", blocks("toml"))
def test_defaults_load(text, outlay, tmp_path, monkeypatch):
    (tmp_path / "claude").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    outlay.serve(ScriptedModel())
    (outlay.workspace / "outlay.toml").write_text(text)
    assert outlay("run", "Do it.", "--config", "outlay.toml").code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_worked_example_is_what_the_ledger_does():
    rows = table_under("budgets.md", "A worked example")
    budget = cents(rows[0]["Step"].removeprefix("Start with "))
    ledger, holds = Ledger(budget), {}
    ledger.open("a")
    ledger.open("b")
    for number, row in enumerate(rows):
        assert row.pop("") == str(number)
        match row.pop("Step").lower().split():
            case ["allocate", amount, "to", worker]:
                ledger.allocate(worker, cents(amount))
            case ["hold", amount, "for", worker]:
                holds[worker] = number
                ledger.hold(worker, number, cents(amount))
            case ["settle", worker, "at", amount]:
                ledger.settle(holds.pop(worker), cents(amount))
            case ["borrow", amount, "for", worker]:
                ledger.borrow(worker, cents(amount))
            case ["reclaim", amount, "from", worker]:
                ledger.reclaim(worker, cents(amount))
            case step:
                assert number == 0, step
        assert {column: cents(figure) for column, figure in row.items()} == {
            f"{label} {balance}": getattr(ledger[account], balance)
            for label, account in [("Run", RUN), ("a", "a"), ("b", "b")]
            for balance in ("free", "held", "spent")
        }, f"after step {number}"
        assert sum((each.free for each in ledger.accounts.values()), ledger.run.spent) == budget
        if number == 4:  # The page says that a third hold of more than 10 must wait.
            with pytest.raises(LedgerError):
                ledger.hold("a", -1, cents(11))


def test_every_phase_is_described():
    rows = table_under("internals.md", "A worker's phases")
    assert [row["Phase"] for row in rows] == [phase.name for phase in Phase]


def test_the_map_has_every_layer():
    rows = table_under("internals.md", "Where does my change go?")
    mapped = {name.split("/")[0] for row in rows for name in row["Layer"].split(", ")}
    assert mapped == {path.stem for path in ROOT.glob("supervisor/outlay/[a-z]*")} - {"py"}
