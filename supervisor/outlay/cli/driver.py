"""Carries out run, resume and demo."""

import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import msgspec

from outlay.cli import launch, summary
from outlay.cli.attendant import Attendant
from outlay.cli.journal import run_named
from outlay.cli.launch import Flags
from outlay.cli.nats import nats_in
from outlay.cli.output import console, plain, print_json, print_text, quiet_logs
from outlay.cli.streams import task_with_input
from outlay.runtime.run import Run
from outlay.runtime.supervisor import Supervisor
from outlay.spec.commands import check_text
from outlay.spec.settings import DEFAULT_TENANT
from outlay.state.run import RunState
from outlay.store.journal import MEMORY, Journal
from outlay_protocol.budget import Budget
from outlay_protocol.result import LIMITS, Result

EXIT_CODES = {"completed": 0, "failed": 1, "partial": 3, "waiting": 4, "cancelled": 130}


def run(flags: Flags) -> int:
    budget = Budget(**launch.limits_in(flags))
    options, tenant = launch.options_in(flags), flags["tenant"] or DEFAULT_TENANT
    task = check_text("task", task_with_input(flags["task"]))
    with _stdout_kept_for_the_answer():
        setup = {"tools": launch.tools_in(flags), "mcp": flags["mcp"], **options}
        setup["nats"] = nats_in(flags)
        result = anyio.run(_drive, setup, lambda s: s.start(task, budget, tenant=tenant))
    if flags["plan_only"] and result and result.status == "completed":
        print_json(msgspec.Raw(result.answer))
        return 0
    return _report(result, flags["as_json"])


def resume(flags: Flags) -> int:
    state = anyio.run(_saved_state, flags["run_id"])
    options, totals = launch.options_in(flags), launch.limits_in(flags)
    mcp = flags["mcp"] or state.settings.mcp_file
    with _stdout_kept_for_the_answer():
        if flags["tools"]:
            tools = launch.tools_in(flags)
        else:
            tools = launch.saved_tools(state.tools, from_mcp=bool(mcp))
        setup = {"tools": tools, "mcp": mcp, "nats": nats_in(flags, state.settings.nats)}
        setup["dir"] = state.settings.dir  # Where its MCP servers start.
        result = anyio.run(
            _drive, setup, lambda s: s.reopen(state.id, totals, **options), state.seq
        )
    return _report(result, flags["as_json"])


def demo(as_json: bool) -> int:
    from outlay.demo import script, tools

    console(stderr=True).print(plain(script.INTRODUCTION + "\n", "italic"))
    # In memory, so that play money never counts against a tenant.
    setup = {"tools": tools.TOOLS, "client": script.model().client(), "journal": MEMORY}
    result = anyio.run(_drive, setup, lambda s: s.start(script.TASK, script.BUDGET))
    code = _report(result, as_json)
    # Its looping worker is meant to be stopped.
    return 0 if result and result.stop_reason == "stuck" else code


async def _saved_state(name: str) -> RunState:
    async with Journal() as journal:
        return await journal.state(await run_named(journal, name))


async def _drive(
    setup: dict[str, Any], begin: Callable[[Supervisor], Awaitable[Run]], after: int = 0
) -> Result | None:
    """None if a signal came before the run began."""
    quiet_logs()
    attendant = Attendant()
    async with (
        attendant.hearing_signals(),
        Supervisor(**setup, **attendant.callbacks) as supervisor,
    ):
        if attendant.signalled:
            return None
        run = await begin(supervisor)
        result = await attendant.attend(run, after)
        while result.stop_reason in LIMITS and result.stop_reason != "tenant":
            if not (totals := await attendant.offer_more(run, result)):
                break
            run, after = await supervisor.reopen(run.id, totals), run.state.seq
            result = await attendant.attend(run, after)
        if result.status != "failed":
            resumable = supervisor.journal.path is not None
            summary.closing(attendant.terminal.out, run.state, result, resumable=resumable)
        return result


def _report(result: Result | None, as_json: bool) -> int:
    if result is None:
        return EXIT_CODES["cancelled"]
    if result.status == "failed":
        console(stderr=True).print(plain(f"outlay: {result.error}"), soft_wrap=True)
    if as_json:
        print_json(result)
    elif result.status != "failed":
        print(file=sys.stderr)
        print_text(result.answer)
    return EXIT_CODES[result.status]


def _stdout_kept_for_the_answer() -> contextlib.AbstractContextManager[Any]:
    """A tools file may print, as it is imported or from a `host=True` tool."""
    return contextlib.redirect_stdout(sys.stderr)
