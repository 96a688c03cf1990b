"""Carries out `outlay exec`. The terminal is the command's, so Outlay speaks only at the end."""

import shlex
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio

from outlay.cli import launch
from outlay.cli.foreground import has_terminal, inherited_files, terminal_restored
from outlay.cli.launch import Flags
from outlay.cli.nats import nats_in
from outlay.cli.output import console, counted, dollars, plain, quiet_logs
from outlay.concurrency import task_group
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.outside.program import Ended, located, running
from outlay.engine.outside.tab import Tab
from outlay.engine.run.outcome import NO_CALL, beyond_undo
from outlay.runtime.intake import NewAccount
from outlay.runtime.run import Run
from outlay.runtime.supervisor import Supervisor
from outlay.runtime.workforce import Isolation
from outlay.spec.settings import ACCOUNT_OPTIONS, DEFAULT_TENANT
from outlay_protocol.budget import Budget
from outlay_protocol.result import Result
from outlay_protocol.text import shorten, well_formed

_STOPPED, _NOT_STARTED = 3, 127
_LONGEST_SILENT_START = 3.0
_LONGEST_NAME = 10_000


def execute(flags: Flags) -> int:
    folder = str(Path.cwd())
    command, budget = located(flags["command"], folder), Budget(**launch.limits_in(flags))
    given = launch.options_in(flags | {"instructions": None, "dir": folder})
    options: Any = {name: value for name, value in given.items() if name in ACCOUNT_OPTIONS}
    name = shorten(well_formed(shlex.join(flags["command"])), _LONGEST_NAME)
    asked = NewAccount(name, budget, flags["tenant"] or DEFAULT_TENANT, options)
    nats = nats_in(flags)
    isolation: Isolation = "process" if nats else "task"
    supervisor = Supervisor(
        nats=nats, isolation=isolation, journal=flags["journal"], notify=flags["notify"]
    )
    quiet_logs()
    return anyio.run(_Execution(command, folder, supervisor).carry_out, asked)


class _Execution:
    def __init__(self, command: list[str], folder: str, supervisor: Supervisor) -> None:
        self._command, self._folder, self._supervisor = command, folder, supervisor
        self._files = inherited_files()
        self._has_begun = False
        self._status: int | None = None
        """The command's, unless Outlay stopped it."""
        self._signal = 0
        self._last_failure: str | None = None

    async def carry_out(self, asked: NewAccount) -> int:
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        heard = signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)
        async with self._supervisor:
            with anyio.open_signal_receiver(*heard) as signals:
                run = await self._supervisor.dispatcher.host(asked, self._run_command)
                async with task_group() as group:
                    group.start_soon(self._heed, signals, run)
                    group.start_soon(self._explain_a_delay, run)
                    result = await run.result()
                    group.cancel_scope.cancel()
        self._sum_up(run, result)
        if self._signal:
            return 128 + self._signal
        return _STOPPED if self._status is None else self._status

    async def _run_command(self, tab: Tab) -> Ended:
        proxy, self._has_begun = self._supervisor.dispatcher.intake.services.proxy, True
        how = dict.fromkeys(["stdin", "stdout", "stderr"]) | {"pass_fds": self._files}
        with terminal_restored():
            async with running(self._command, self._folder, tab, proxy, **how) as process:
                status = await process.wait()
        self._status = None if tab.stopping.why_short else status
        self._last_failure = tab.last_failure
        return Ended.exited(status)

    async def _heed(self, signals: AsyncIterator[signal.Signals], run: Run) -> None:
        async for number in signals:
            # What is typed reaches the command as well, which may have its own use for it.
            typed = number in (signal.SIGINT, signal.SIGQUIT) and has_terminal()
            if not (typed and self._has_begun):
                self._signal = number
                run.cancel()

    async def _explain_a_delay(self, run: Run) -> None:
        await anyio.sleep(_LONGEST_SILENT_START)
        if not self._has_begun:
            waits = any(w.activity.startswith("waiting") for w in run.state.workers.values())
            _say(f"{'Another run is changing' if waits else 'Taking a snapshot of'} this folder…")

    def _sum_up(self, run: Run, result: Result) -> None:
        spent, state = result.spent, run.state
        unsure = f" ({dollars(spent.unconfirmed_usd)} unconfirmed)" if spent.unconfirmed_usd else ""
        said = [
            f"{dollars(spent.usd)}{unsure} of ${state.budget.usd:g}"
            f" in {counted(spent.steps, 'call')}, as run {run.id}."
        ]
        if self._status is None:
            said += [f"Stopped because {EXPLANATIONS[result.stop_reason]}.", result.error or ""]
        if self._last_failure:
            said.append(f"Its last request failed: {self._last_failure}")
        if changed := result.changed_files:
            said.append(f"It changed {counted(len(changed), 'file')}: see `outlay diff`.")
        if state.uncovered:
            said.append(f"{state.uncovered} What it changed can't be undone.")
        if state.files.beyond_undo:
            said.append(beyond_undo(state))
        _say(" ".join(filter(None, said)))
        asked = self._last_failure or any(worker.turns for worker in state.workers.values())
        if self._status not in (None, _NOT_STARTED) and not asked:
            _say(f"WARNING: {NO_CALL}", "bold red")


def _say(text: str, style: str = "") -> None:
    console(stderr=True).print(plain(f"outlay: {text}", style), soft_wrap=True)
