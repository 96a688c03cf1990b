"""The flags that several commands share, and the values that they take."""

import re
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import click
import msgspec

from outlay.notifications import URL_VARIABLE
from outlay.spec.settings import Settings
from outlay.store.address import VARIABLE

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(s|m|h|d)(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou)?rs?|ays?)? *")


class Duration(click.ParamType[float]):
    name = "time"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        text = str(value).strip().lower()
        text += "s" if re.fullmatch(r"\d+(\.\d+)?", text) else ""
        if not text or _SPAN.sub("", text):
            self.fail(f"{value!r} is not a time such as 90s, 30m or 1h30m.", param, ctx)
        return sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(text))


class Dollars(click.ParamType[float]):
    name = "dollars"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        try:
            return float(str(value).strip().removeprefix("$"))
        except ValueError:
            self.fail(f"{value!r} is not a positive number such as 1.50.", param, ctx)


class PriceOf(click.ParamType[tuple[str, list[float]]]):
    name = "[MODEL=]IN,OUT"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, list[float]]:
        model, _, rates = str(value).rpartition("=")
        if not re.fullmatch(r" *\d*\.?\d+ *(, *\d*\.?\d+ *){1,2}", rates):
            self.fail(f"{value!r} is not dollars per million tokens, such as 2,10.", param, ctx)
        return model.strip() or "*", [float(rate) for rate in rates.split(",")]


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")

journal = click.option(
    "--journal",
    metavar="URL",
    envvar=VARIABLE,
    show_envvar=True,
    help="A postgresql:// URL, or a file.  [default: a file in OUTLAY_HOME]",
)

notify = click.option(
    "--notify",
    metavar="URL",
    envvar=URL_VARIABLE,
    show_envvar=True,
    help="Post approvals, endings and cap alerts to it.",
)

limits = together(
    click.option("--usd", type=Dollars(), help="The most that it may cost.  [default: 1]"),
    click.option("--tokens", type=int, help="The most tokens: all input, plus output."),
    click.option("--steps", type=int, help="The most model calls.  [default: follows --usd]"),
    click.option("--tool-calls", type=int, help="The most tool calls.  [default: follows --usd]"),
    click.option("--deadline", type=Duration(), help="Running time.  [default: follows --usd]"),
)

defaults = together(
    click.option("--preset", type=click.Choice(["quick", "task", "batch"]), help="A budget."),
    click.option("--config", metavar="FILE", help="Defaults for these flags, as TOML."),
)


def settings(group: str) -> Callable[[F], F]:
    """The flags that the fields of `Settings` declare."""
    flags = []
    for field in msgspec.structs.fields(Settings):
        if get_origin(field.type) is Annotated:
            kind, *_, meta = get_args(field.type)
            if meta.extra and meta.extra["group"] == group:
                flags.append(_flag(field.name, kind, field.default, meta))
    return together(*flags)


def _flag(option: str, kind: Any, default: Any, meta: Any) -> Callable[[Any], Any]:
    name, shown = (meta.extra["name"] or option).replace("_", "-"), default
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    how: dict[str, Any] = {"metavar": meta.extra["metavar"]}
    if kind is bool and default:
        name, shown = f"{name}/--no-{name}", "on"
    elif kind is bool:
        how["is_flag"] = True
    elif kind is float:
        how["type"], shown = Duration(), _as_time(default)
    elif get_origin(kind) is list:
        how["multiple"], shown = True, None
    else:
        how["type"] = click.Choice(get_args(kind)) if get_origin(kind) is Literal else kind
    says = meta.description + (f"  [default: {shown}]" if shown else "")
    # With no default, so that a flag that was left out can be told from one that was given.
    return click.option(f"--{name}", default=None, help=says, **how)


def _as_time(seconds: float) -> str:
    unit = next((unit for unit in "hm" if not seconds % _UNITS[unit]), "s")
    return f"{seconds / _UNITS[unit]:g}{unit}"


price = click.option("--price", type=PriceOf(), multiple=True, help="Dollars per million tokens.")

models = together(settings("models"), price)

tools = click.option(
    "--tools", metavar="FILE_OR_MODULE", multiple=True, help="Offer its @tool functions too."
)

work = together(
    tools,
    click.option("--mcp", metavar="FILE", help="Offer the tools of these MCP servers."),
    click.option("--instructions", metavar="FILE", help="Put its text in the system prompt."),
    settings("work"),
)
