"""What the person at the terminal is asked."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio.to_thread
import click
import msgspec
import yaml

from outlay.cli.options import Dollars, Duration
from outlay.cli.output import dollars, plain, print_diff, table
from outlay.cli.people import parse_arguments
from outlay.cli.terminal import Terminal
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.run.shortfall import explained
from outlay.guards.permissions import SHELL
from outlay.runtime.run import Run
from outlay.spec.approvals import ApprovalRequest, Decision
from outlay.spec.plan import Plan
from outlay.spec.plan_file import load_plan
from outlay_protocol.budget import Amount, Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Result

_WHY = "Tell the model why (optional): "


async def approval(terminal: Terminal, request: ApprovalRequest) -> Decision:
    out = terminal.out
    out.print(plain(f"\n{request.worker} asks to call {request.tool} ({request.effect}):", "bold"))
    print_diff(out, request.description)
    always = "this command" if request.tool == SHELL else request.tool
    choices = "[y]es, [n]o, [e]dit" + f", [a]lways allow {always}" * (not request.each_time)
    while True:
        said = await terminal.ask(f"{choices} (add `: why` to tell the model)? ")
        answer, _, reason = (part.strip() for part in said.partition(":"))
        match answer.lower():
            case "y" | "yes":
                return Decision(True, reason)
            case "a" | "always" if not request.each_time:
                return Decision(True, reason, always=True)
            case "n" | "no":
                return Decision(False, reason or await terminal.ask(_WHY))
            case "e" | "edit":
                text = await terminal.ask("Arguments: ", json.dumps(request.arguments))
                try:
                    return Decision(True, reason, parse_arguments(text))
                except UsageError as error:
                    out.print(plain(str(error), "red"))


async def plan_review(
    terminal: Terminal,
    plan: Plan,
    shares: dict[str, Amount],
    fault_in: Callable[[Plan], str | None],
) -> Plan | str:
    shown = table(["subtask", "after"], ["budget"], ["goal"])
    for part in plan.subtasks:
        share = shares[part.id]
        goal = part.goal + (f"\nDone when: {part.done_when}" if part.done_when else "")
        goal += "" if part.tools is None else f"\nTools: {', '.join(part.tools) or 'none'}"
        cells = part.id, ", ".join(part.after), dollars(share.usd), goal
        shown.add_row(*map(plain, cells))
    terminal.out.print(shown)
    if plan.notes:
        terminal.out.print(plain(f"Notes for all: {plan.notes}"))
    with tempfile.TemporaryDirectory() as folder:
        # One file throughout, so that a slip in an edit doesn't lose the rest of it.
        draft = Path(folder, "plan.yaml")
        draft.write_text(
            yaml.safe_dump(msgspec.to_builtins(plan), sort_keys=False, allow_unicode=True)
        )
        while True:
            match (await terminal.ask("[y]es, [e]dit, or send back with a [c]omment? ")).lower():
                case "y" | "yes":
                    return plan
                case "c" | "comment":
                    if comment := await terminal.ask("What should change? "):
                        return comment
                case "e" | "edit":
                    try:
                        edited = await _edited(draft)
                        if not (fault := fault_in(edited)):
                            return edited
                    except (UsageError, OSError) as error:
                        fault = str(error)
                    terminal.out.print(
                        plain(f"{fault}\n(e reopens your edit; y takes the original)", "red")
                    )


async def instruction(terminal: Terminal, run: Run) -> None:
    help_text = "Paused. Enter carries on; '@worker text' tells one; '/cancel [worker]' stops."
    terminal.out.print(plain(help_text, "yellow"))
    while (text := await terminal.ask("Instruction: ")) and not run.done:
        first, _, rest = text.partition(" ")
        try:
            if first == "/cancel":
                run.cancel(rest.strip() or None)
            elif first.startswith("@"):
                run.steer(rest, worker=first[1:], interrupt=True)
            else:
                run.steer(text, interrupt=True)
            return
        except UsageError as error:
            terminal.out.print(plain(str(error), "red"))


async def more_budget(terminal: Terminal, result: Result, limits: Limits) -> dict[str, Any] | None:
    """The new total of the limit that ended the run, or None to leave it there."""
    part = result.stop_reason
    now = limits.total(part)
    kind = {"usd": Dollars(), "deadline": Duration()}.get(part, click.INT)
    how_many = {"usd": "many dollars", "deadline": "much time"}.get(part, f"many {part}")
    cause, advice = result.error or "", explained(result.shortfall) if result.shortfall else ""
    cause = cause if advice in cause else f"{cause} {advice}".strip()
    terminal.out.print(plain(f"The run stopped because {EXPLANATIONS[part]}. {cause}", "yellow"))
    while text := await terminal.ask(f"Add how {how_many.replace('_', ' ')}? (Enter for none) "):
        try:
            if (extra := kind.convert(text, None, None)) > 0:
                totals: dict[str, Any] = {part: round(now + extra, 9)}
                Budget(**totals)
                return totals
        except (click.BadParameter, UsageError) as error:
            terminal.out.print(plain(str(error), "red"))
    return None


async def _edited(draft: Path) -> Plan:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    command = [*shlex.split(editor), str(draft)]
    await anyio.to_thread.run_sync(lambda: subprocess.run(command, stdout=sys.stderr, check=False))
    return load_plan(draft)
