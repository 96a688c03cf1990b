"""Runs a run's own checks: commands, as the shell tool would, and Python functions."""

import functools
from pathlib import Path
from typing import NamedTuple

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop
from outlay.engine.run.typed_answer import typed_output
from outlay.engine.worker.history import History
from outlay.spec.settings import Check, Code, name_of
from outlay_protocol.messages import Access, Caller
from outlay_protocol.text import shorten, well_formed
from outlay_workers.contract import ToolContext, ToolError
from outlay_workers.sandbox import bubblewrap
from outlay_workers.sandbox.commands import run_command
from outlay_workers.toolbox import call_without_blocking

CHECK_SECONDS = 600.0
_TIME_TO_TRY = 0.25
"""The share of the time left that a check may take before the work."""
_LONGEST_REASON = 6_000
_OUTPUT_IF_FAILED, _OUTPUT_IF_PASSED = 4_000, 400


class _Ran(NamedTuple):
    passed: bool
    outcome: str
    output: str


class Checks:
    def __init__(self, code: Code, history: History, access: Access, recorder: Recorder) -> None:
        self._code, self._history, self._access = code, history, access
        self._as_given = {recorder.redactor.text(command): command for command in code.commands}
        self._state, self._emit, self._clock = recorder.state, recorder.emit, recorder.clock

    async def try_commands(self) -> None:
        """Before the work, so that workers start from how each one fails."""
        state = self._state
        for command in (each for each in state.settings.checks if each not in state.tried):
            left = max(state.limits.seconds - self._clock.now(), 0)
            ran = await self._run_command(command, min(_TIME_TO_TRY * left, CHECK_SECONDS))
            most = _OUTPUT_IF_PASSED if ran.passed else _OUTPUT_IF_FAILED
            self._emit(events.Tried(command, ran.outcome, ran.output[-most:].strip()))

    async def judge(self, answer: str) -> list[events.Checked]:
        """Each in turn, until one fails."""
        verdicts = []
        checks: list[str | Check] = [*self._state.settings.checks, *self._code.checks]
        for check in checks:
            by = check if isinstance(check, str) else name_of(check)
            with self._clock.move_on_at(self._state.limits.seconds) as time_left:
                fault = await self._fault(check, answer)
            if time_left.cancelled_caught:
                raise Stop("deadline", f"The check `{by}` did not finish.")
            reason = well_formed(shorten(fault or "", _LONGEST_REASON))
            verdicts.append(self._emit(events.Checked(by, None, fault is None, reason)))
            if fault is not None:
                break
        return verdicts

    async def _fault(self, check: str | Check, answer: str) -> str | None:
        if isinstance(check, str):
            passed, outcome, output = await self._run_command(check, CHECK_SECONDS)
            return (
                None
                if passed
                else f"the check `{check}` {outcome}:\n{output[-_LONGEST_REASON + 500 :]}"
            )
        value = typed_output(answer, self._code.output) if self._code.output else answer
        async with self._history.around_call(None, is_command=False):
            try:
                said = await call_without_blocking(functools.partial(check, value))
            except Exception as error:
                said = f"{type(error).__name__}: {error}"
        if said and not isinstance(said, str):
            return None
        return f"the check {name_of(check)} failed" + (f": {said}" if said else ".")

    async def _run_command(self, command: str, seconds: float) -> _Ran:
        workspace, given = Path(self._state.settings.dir), self._as_given.get(command, command)
        sandboxed = bool(bubblewrap.find_bubblewrap(workspace))
        async with self._history.around_call(None, is_command=True) as cover:
            context = ToolContext(
                workspace, access=self._access, shields=cover.shields, caller=Caller(self._state.id)
            )
            try:
                ran = await run_command(given, context, timeout=seconds, sandboxed=sandboxed)
            except ToolError as error:
                raise Fatal(f"The check `{command}` can't be run: {error}") from error
        killed = ran.killed_because and f"was killed, because {ran.killed_because}"
        return _Ran(ran.exit_code == 0, killed or f"exited with {ran.exit_code}", ran.output)
