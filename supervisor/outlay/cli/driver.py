"""Carries out run, resume and demo."""

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import msgspec

from outlay.cli import launch, summary
from outlay.cli.attendant import Attendant
from outlay.cli.config import journal_in
from outlay.cli.journal import run_named
from outlay.cli.launch import Flags
from outlay.cli.nats import nats_in
from outlay.cli.output import console, plain, print_json, print_text, quiet_logs
from outlay.cli.streams import task_with_input
from outlay.runtime.run import Run
from outlay.runtime.supervisor import Supervisor
from outlay.spec.commands import check_text
from outlay.spec.settings import DEFAULT_TENANT, Settings
from outlay.state.run import RunState
from outlay.store.address import MEMORY, VARIABLE
from outlay.store.journal import Journal
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError
from outlay_protocol.result import LIMITS, Result

EXIT_CODES = {"completed": 0, "failed": 1, "partial": 3, "waiting": 4, "cancelled": 130}


def run(flags: Flags) -> int:
    budget = Budget(**launch.limits_in(flags))
    options = launch.options_in(flags)
    task = check_text("task", task_with_input(flags["task"]))
    earlier = anyio.run(_saved_state, flags, flags["follows"]) if flags["follows"] else None
    tenant = flags["tenant"] or (earlier.tenant if earlier else DEFAULT_TENANT)
    own: Any = {"attachments": flags["attach"], "follows": earlier.id if earlier else None}
    with _stdout_kept_for_the_answer():
        # The run has the options so that a follow-up keeps them, and its supervisor for a top-up.
        setup = _setup(flags, earlier) | dict(options)
        result = anyio.run(
            _drive, setup, lambda s: s.start(task, budget, tenant=tenant, **options, **own)
        )
    if flags["plan_only"] and result and result.status == "completed":
        print_json(msgspec.Raw(result.answer))
        return 0
    return _report(result, flags["as_json"])


def resume(flags: Flags) -> int:
    state = anyio.run(_saved_state, flags, flags["run_id"])
    options, totals = launch.options_in(flags), launch.limits_in(flags)
    with _stdout_kept_for_the_answer():
        setup = _setup(flags, state)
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


def _setup(flags: Flags, earlier: RunState | None) -> dict[str, Any]:
    """For the supervisor. What the flags leave out is as it was for the `earlier` run."""
    saved = earlier.settings if earlier else Settings()
    mcp = flags["mcp"] or saved.mcp_file
    if earlier and not flags["tools"]:
        tools = launch.saved_tools(earlier.tools, from_mcp=bool(mcp))
    else:
        tools = launch.tools_in(flags)
    workspace = flags.get("dir") or saved.dir
    setup = {"tools": tools, "mcp": mcp, "nats": nats_in(flags, saved.nats), "dir": workspace}
    return setup | {name: flags[name] for name in ("journal", "notify")}


async def _saved_state(flags: Flags, name: str) -> RunState:
    async with Journal(flags["journal"]) as journal:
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
            resumable = not supervisor.journal.in_memory
            summary.closing(attendant.terminal.out, run.state, result, resumable=resumable)
            if setup["journal"] not in (None, MEMORY, _usual_journal()):
                attendant.terminal.out.print("Other commands need --journal to find this run.")
        return result


def _usual_journal() -> str | None:
    with contextlib.suppress(UsageError):
        return journal_in(os.environ.get(VARIABLE))
    return None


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
