"""The manual's examples run, and its links and flags exist."""

import re
import shlex
from pathlib import Path

import click
import pytest

from outlay import load_plan
from outlay.cli import outlay as commands
from outlay.testing import ScriptedModel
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
def test_defaults_load(text, outlay):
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
