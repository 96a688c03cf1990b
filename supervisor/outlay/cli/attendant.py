"""Stands between a run and the terminal: shows progress, asks questions, and hears signals."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskStatus

from outlay.cli import questions, summary, tree
from outlay.cli.narration import Line, narrate
from outlay.cli.terminal import Interrupted, Terminal
from outlay.concurrency import task_group
from outlay.engine.books.draft import Withdrawn
from outlay.runtime.run import Run
from outlay.spec.approvals import ApprovalRequest, Decision
from outlay.spec.plan import Plan
from outlay_protocol.budget import Amount
from outlay_protocol.result import Result

T = TypeVar("T")

_HINT = "Esc to pause and steer, Ctrl-C to stop"


class Attendant:
    def __init__(self) -> None:
        self.terminal = Terminal()
        self.signalled = False
        self._run: Run | None = None
        self._draft = ""
        self._asking = False
        self._held_back: list[Line] = []
        self._between_runs = anyio.CancelScope()

    @property
    def callbacks(self) -> dict[str, Any]:
        """The arguments that put a `Supervisor`'s questions to this terminal."""
        attended = self.terminal.attended
        return {"approver": self._approve, "plan_reviewer": self._review} if attended else {}

    @asynccontextmanager
    async def hearing_signals(self) -> AsyncIterator[None]:
        async with task_group() as group:
            await group.start(self._hear_signals)
            yield
            group.cancel_scope.cancel()

    async def attend(self, run: Run, after: int = 0) -> Result:
        """See a run to its end, telling of its events from `after` on."""
        self._run = run
        if self.signalled:
            run.cancel()
        summary.opening(self.terminal.out, run.state, attended=self.terminal.attended)
        hint = _HINT if self.terminal.attended else ""
        async with task_group() as group:
            if self.terminal.animated:
                group.start_soon(
                    self.terminal.show,
                    lambda: tree.render(run.state, run.elapsed, hint, self._draft),
                    lambda: self._pause(run, group.start_soon),
                )
                group.start_soon(self._follow_draft, run)
            async for event in run.events(after):
                line = narrate(event, run.state.budget)
                if line and (line.notable or not self.terminal.animated):
                    self._held_back.append(line)
                    self._catch_up()
            group.cancel_scope.cancel()
        return await run.result()

    async def offer_more(self, run: Run, result: Result) -> dict[str, Any] | None:
        if self.terminal.attended and not self.signalled:
            with anyio.CancelScope() as self._between_runs:
                try:
                    async with self.terminal.floor():
                        return await questions.more_budget(self.terminal, result, run.state.limits)
                except Interrupted:
                    pass
        return None

    async def _follow_draft(self, run: Run) -> None:
        self._draft = ""
        async for piece in run.text():
            self._draft = "" if isinstance(piece, Withdrawn) else self._draft + piece

    async def _hear_signals(self, task_status: TaskStatus[None]) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        heard = [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)]
        with anyio.open_signal_receiver(*heard) as signals:
            task_status.started()
            async for _ in signals:
                self._stop()

    def _stop(self) -> None:
        self.signalled = True
        self._between_runs.cancel()
        if self._run:
            self._run.cancel()

    def _catch_up(self) -> None:
        while self._held_back and not self._asking:
            text, style, _ = self._held_back.pop(0)
            self.terminal.print_line(text, style)

    async def _ask(self, question: Callable[[], Awaitable[T]]) -> T:
        async with self.terminal.floor():
            self._asking = True
            try:
                return await question()
            except Interrupted:
                self._stop()
            finally:
                self._asking = False
                self._catch_up()
        await anyio.sleep_forever()  # The run is being cancelled, and this question with it.
        raise AssertionError

    async def _approve(self, request: ApprovalRequest) -> Decision:
        return await self._ask(lambda: questions.approval(self.terminal, request))

    async def _review(self, plan: Plan, shares: dict[str, Amount]) -> Plan | str:
        def fault_in(edited: Plan) -> str | None:
            assert self._run
            state = self._run.state
            tools = [*(tool.name for tool in state.tools), "delegate"]
            return edited.fault(tools, state.subtasks, state.settings.agents)

        return await self._ask(lambda: questions.plan_review(self.terminal, plan, shares, fault_in))

    def _pause(self, run: Run, start_soon: Callable[..., object]) -> None:
        async def take_instruction() -> None:
            try:
                await self._ask(lambda: questions.instruction(self.terminal, run))
            finally:
                run.unpause()

        run.pause()
        start_soon(take_instruction)
