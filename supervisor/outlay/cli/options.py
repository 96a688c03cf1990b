"""The flags that several commands share, and the values that they take."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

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

models = together(
    click.option("--model", metavar="ID", help="The model.  [default: claude-sonnet-5-6]"),
    click.option("--worker-model", metavar="ID", help="Another model, for the workers alone."),
    click.option(
        "--effort",
        type=click.Choice(["low", "medium", "high", "xhigh", "max"]),
        help="How hard the model thinks.",
    ),
    click.option("--price", type=PriceOf(), multiple=True, help="Dollars per million tokens."),
    click.option("--context-window", type=int, help="In tokens, for a model that isn't listed."),
    click.option("--stream-timeout", type=Duration(), help="Longest silence.  [default: 5m]"),
)

tools = click.option(
    "--tools", metavar="FILE_OR_MODULE", multiple=True, help="Offer its @tool functions too."
)

work = together(
    tools,
    click.option("--mcp", metavar="FILE", help="Offer the tools of these MCP servers."),
    click.option("--workers", type=int, help="How many work at once.  [default: 4]"),
    click.option(
        "--autonomy",
        type=click.Choice(["read", "ask", "write", "full"]),
        help="What runs unasked.  [default: write]",
    ),
    click.option("--allow", metavar="RULE", multiple=True, help="Run unasked: 'shell:pytest *'."),
    click.option("--deny", metavar="RULE", multiple=True, help="Never run. It beats --allow."),
    click.option("--approval-timeout", type=Duration(), help="Then deny.  [default: 24h]"),
    click.option("--check", metavar="COMMAND", multiple=True, help="It must pass at the end."),
    click.option("--verify/--no-verify", default=None, help="Have a model verify.  [default: on]"),
    click.option("--delegate/--no-delegate", default=None, help="Allow children.  [default: on]"),
)

workspace = click.option("--dir", metavar="FOLDER", help="The workspace.  [default: .]")
