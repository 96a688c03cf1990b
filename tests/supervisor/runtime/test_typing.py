"""What type checkers make of an application's code."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.soak]

APPLICATION = """
from typing import Literal, assert_type

from msgspec import Struct
from pydantic import BaseModel

from outlay import Agent, Budget, Result, Supervisor, ToolContext, Withdrawn, tool


class User(Struct):
    id: int


class Ticket(BaseModel):
    title: str


@tool(ask=lambda call: call.usd > 100, max_usd=0.05)
def refund(context: ToolContext[User], usd: float) -> str:
    assert_type(context.data, User)
    context.charge(usd=0.02)
    return context.tenant + context.run_id + context.call_id


@tool(effect="read")
def where(context: ToolContext) -> str:
    return str(context.workspace)


async def main() -> None:
    agents = {"reader": Agent("Reads.", tools=["where"])}
    async with Supervisor(tools=[refund, where], instructions="Hi.", agents=agents) as supervisor:
        result = await supervisor.run("A.", context=User(7), output=Ticket, attachments=["a.png"])
        assert_type(result, Result[Ticket])
        assert_type(result.output, Ticket | None)
        run = await supervisor.start("B.", follows=result.run_id, output=list[Ticket])
        assert_type((await run.result()).output, list[Ticket] | None)
        async for piece in run.text():
            print(piece.reason if isinstance(piece, Withdrawn) else piece)
        labels = await supervisor.map(["C."], Budget(usd=2), output=bool, key="night")
        assert_type(labels, list[Result[bool]])
        assert_type(await supervisor.journal.result(run.id, Ticket), Result[Ticket] | None)
        print((await supervisor.run("D.", output=Literal["yes", "no"])).answer)
        print((await supervisor.run("E.")).answer)

        print(result.output.title)  # wrong
        await supervisor.run("F.", folows=run.id)  # wrong
        await supervisor.run("G.", autonomy="all")  # wrong
        refund(ToolContext(data=User(7)), "much")  # wrong
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_they_find_the_mistakes_and_nothing_else(checker, tmp_path, cache):
    (tmp_path / "application.py").write_text(APPLICATION)
    # The application names none of the SDK's thousands of modules.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-anthropic.*]\nfollow_imports = skip\n")
    flags = {
        "mypy": ["--strict", "--cache-dir", str(cache.mkdir("mypy"))],
        "pyright": ["--pythonpath", sys.executable],
    }
    line = [sys.executable, "-m", checker, *flags[checker], "application.py"]
    said = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [
        line.partition("application.py:")[2] for line in said.splitlines() if "error:" in line
    ]
    wrong = {n for n, line in enumerate(APPLICATION.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(error.partition(":")[0]) for error in errors} == wrong, said
