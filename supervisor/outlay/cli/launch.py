"""Turns flags into what a `Supervisor` takes."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from outlay.money.prices import Price
from outlay.spec.commands import LONGEST_TEXT, check_text
from outlay.spec.settings import OPTIONS, Options
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_workers.builtins import BUILTIN_TOOLS
from outlay_workers.loading import load_source, load_tools
from outlay_workers.tools import AnyTool

Flags = dict[str, Any]


def limits_in(flags: Flags) -> dict[str, Any]:
    return {name: flags[name] for name in Budget.__struct_fields__ if flags.get(name) is not None}


def options_in(flags: Flags) -> Options:
    """Only those that were given."""
    flags = flags | {"checks": flags.get("check"), "plan": _plan(flags)}
    if path := flags.get("instructions"):
        flags["instructions"] = read_instructions(Path(path))
    options = {name: flags[name] for name in OPTIONS if flags.get(name) not in (None, ())}
    if prices := {model: Price(*rates) for model, rates in flags.get("price", ())}:
        options["prices"] = prices
    return cast(Options, options)


def tools_in(flags: Flags) -> list[AnyTool]:
    """The built-ins, and the user's, which replace any built-in of the same name."""
    own: list[AnyTool] = []
    for source in flags.get("tools", ()):
        if not source.endswith(".py"):
            sys.path.append(str(Path.cwd()))
        own += load_tools(source)
    names = {tool.name for tool in own}
    return [*(tool for tool in BUILTIN_TOOLS if tool.name not in names), *own]


def saved_tools(specs: Iterable[ToolSpec], *, from_mcp: bool) -> list[AnyTool]:
    """A run's tools, loaded again from where they were."""
    tools = []
    for spec in specs:
        try:
            if spec.source:
                tools.append(load_source(spec.source))
            elif not (spec.host and from_mcp):
                raise UsageError("It lives in the program that started the run.")
        except UsageError as error:
            raise UsageError(
                f"The run's tool `{spec.name}` can't be loaded. {error}"
                " To resume with other tools, give --tools."
            ) from error
    return tools


def read_instructions(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_TEXT + 1)
    except OSError as error:
        raise UsageError(f"Can't read the instructions {path}: {error.strerror}.") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text: save it as that.")
    return check_text(f"file {path}", text).strip()


def _plan(flags: Flags) -> Any:
    if flags.get("planner"):
        return True
    if flags.get("plan") is None:
        return False if flags.get("no_plan") else None
    from outlay.spec.plan_file import load_plan

    return load_plan(flags["plan"])
