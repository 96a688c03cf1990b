"""What the commands print. Text from anywhere else is never markup, and never moves the cursor."""

import json
import logging
import sys
from collections.abc import Iterable
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from outlay_protocol.budget import Amount, Budget
from outlay_protocol.text import printable

STATUS_STYLES = {"completed": "green", "failed": "red", "running": "cyan", "queued": "blue"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 160
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def status(name: str, reason: str | None = None) -> Text:
    detail = f" ({reason})" if reason not in (None, "done", name) else ""
    return Text(name + detail, STATUS_STYLES.get(name, "yellow"))


def table(left: Iterable[str], right: Iterable[str] = (), last: Iterable[str] = ()) -> Table:
    """Columns of words, then of numbers, then of words again."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, header_style="bold")
    for headers, justify in ((left, "left"), (right, "right"), (last, "left")):
        for header in headers:
            made.add_column(header, justify=justify, overflow="fold")  # type: ignore[arg-type]
    return made


def print_json(value: Any) -> None:
    # In ASCII, since JSON lets some control characters through as they are.
    print(json.dumps(msgspec.json.decode(msgspec.json.encode(value)), indent=2))


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding
    print(
        printable(text.replace("\r\n", "\n")).encode(encoding, "backslashreplace").decode(encoding)
    )


def print_diff(out: Console, diff: str) -> None:
    for line in diff.split("\n"):
        out.print(plain(line, _DIFF_STYLES.get(line[:1], "")), soft_wrap=True)


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 100 else f"${usd:.4f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    hours, rest = divmod(round(seconds), 3_600)
    parts = zip((hours, *divmod(rest, 60)), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def amount(moved: Amount, stated: Budget) -> str:
    """The parts of it that matter to a reader."""
    parts = [dollars(moved.usd)] if moved.nano_usd else []
    parts += [counted(moved.steps, "step")] if moved.steps and stated.steps else []
    if not parts:
        parts += [counted(moved.steps, "step")] if moved.steps else []
        parts += [counted(moved.tokens, "token")] if moved.tokens else []
        parts += [counted(moved.tool_calls, "tool call")] if moved.tool_calls else []
    return " and ".join(parts) or "nothing"


def quiet_logs() -> None:
    """Warnings are shown from the run's events already, and a collector that is down is no news."""
    logging.getLogger("outlay").setLevel(logging.ERROR)
    for name in ("outlay.mcp", "outlay.journal"):  # These belong to no run.
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
