"""Sees the calls of one reply through to their results."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing

import anyio
import anyio.lowlevel
import msgspec

from outlay import events
from outlay.engine.books.controls import Controls
from outlay.engine.books.interruptions import cut_short
from outlay.engine.books.meter import Meter, Promise
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside.tabs import Tabs
from outlay.engine.worker import prompts
from outlay.engine.worker.approval import Approvals
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.fees import Fees, NoRoom
from outlay.engine.worker.history import Cover, History
from outlay.engine.worker.own_tools import delegate
from outlay.engine.worker.process_slot import ProcessSlot, WorkerLost
from outlay.engine.worker.tool_gate import Cleared, Ruling, ToolGate
from outlay.engine.worker.toolkit import is_built_in
from outlay.engine.worker.watchdog import Watchdog
from outlay.money.quote import Need
from outlay.state.worker import OpenCall
from outlay_protocol.budget import Amount
from outlay_protocol.envelope import Envelope
from outlay_protocol.messages import Call, Finished, Intent, Proceed
from outlay_protocol.text import printable
from outlay_workers.toolbox import Toolbox

MOST_RESTARTS = 5
_MOST_TIMES_OUTDATED = 20
_log = logging.getLogger("outlay.tools")


class ToolTurn:
    def __init__(
        self,
        assignment: Assignment,
        slot: ProcessSlot,
        hosted: Toolbox,
        gate: ToolGate,
        approvals: Approvals,
        history: History,
        fees: Fees,
        tabs: Tabs,
        meter: Meter,
        treasury: Treasury,
        controls: Controls,
        recorder: Recorder,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._slot, self._gate, self._approvals = slot, gate, approvals
        self._history, self._tabs, self._times_outdated = history, tabs, 0
        self._meter, self._treasury, self._controls = meter, treasury, controls
        self._recorder, self._emit = recorder, recorder.emit
        self._hosted, self._fees, self._paying_singly = hosted, fees, False
        self._watchdog = Watchdog(self._worker.id, slot, self._hosted, self._report, recorder)

    @property
    def delegations(self) -> list[OpenCall]:
        """The `delegate` calls that were cleared, and await their children."""
        return [c for c in self._worker.unanswered if c.tool == delegate.name and c.started_as]

    async def take(self) -> None:
        """Work through the unanswered calls, as far as can be done without giving up the slot."""
        await self._slot.take()
        ruling = Ruling()
        with self._controls.interruptible(self._worker.id) as interruption:
            try:
                ruling = await self._work_through_batches()
            except WorkerLost as lost:
                await self._lost_between_calls(str(lost))
        if interruption.cancel_called:
            await self._slot.leave()
            self._answer_as_interrupted()
        elif ruling.needs_person:
            await self._slot.leave()
            await self._approvals.until_decided(self._worker, ruling.needs_person)
        elif ruling.needs_budget and not self.delegations:
            need = Need(ruling.needs_budget, ruling.needs_budget)
            await self._assignment.wait_for_budget(need, self._slot.leave)
        if self._worker.setbacks.kills > MOST_RESTARTS:
            raise Stop("stuck", f"Its process had to be replaced more than {MOST_RESTARTS} times.")

    def answer(
        self,
        call: OpenCall,
        result: Envelope,
        finished: Finished | None = None,
        retry_after: float | None = None,
    ) -> None:
        worker, tool = self._worker, self._assignment.tools.get(call.tool)
        # Polls and retries have allowances of their own, and are loops only past those.
        allowed = result.retryable or (tool and tool.max_polls and result.status == "success")
        ended = events.ToolEnded(
            worker.id, call.id, call.tool, result.encode(), {}, not allowed, retry_after
        )
        if finished:
            ended.seen, ended.attachments = finished.seen, finished.attachments
            ended.traceback = finished.traceback
        self._emit(ended)
        if why := worker.loops.warning_due:
            self._emit(events.Noted(worker.id, prompts.stuck_warning(why), "stuck"))

    async def _work_through_batches(self) -> Ruling:
        for batch in self._batches():
            ruling = self._rule_on(await self._prepare_once_let_go(batch))
            survived = await self._run(ruling)
            if not survived or ruling.needs_person or ruling.needs_budget or self.delegations:
                return ruling
        return Ruling()

    async def _lost_between_calls(self, reason: str) -> None:
        """Once may be chance. Twice at the same place, and the call's validation is to blame."""
        call = next(iter(self._worker.unanswered), None)
        reason = await self._watchdog.kill(reason, call.id if call else None)
        if call and call.processes_lost > 1:
            self.answer(call, cut_short(call, "crash", f"The process was lost: {reason}."))

    def _batches(self) -> Iterator[list[OpenCall]]:
        """Reads that stand together run in parallel. Anything else runs alone, in order."""
        for parallel, neighbours in itertools.groupby(self._worker.unanswered, self._is_parallel):
            together = list(neighbours)
            yield from [together] if parallel else ([call] for call in together)

    def _is_parallel(self, call: OpenCall) -> bool:
        tool = self._assignment.tools.get(call.tool)
        return not tool or (tool.effect == "read" and not (self._paying_singly and tool.max_usd))

    async def _prepare_once_let_go(self, batch: list[OpenCall]) -> list[Intent]:
        """Nothing stays prepared through a pause, to go stale or to keep a host from leaving."""
        while True:
            await self._controls.until_let_go()
            intents = await self._prepare(batch)
            if not self._controls.held_back:
                return intents
            await self._slot.proceed(Proceed([]))

    async def _prepare(self, batch: list[OpenCall]) -> list[Intent]:
        """Have each call validated and described, in the place where it would run."""
        tools, calls = self._assignment.tools, [self._order_for(call) for call in batch]
        remote = [call for call in calls if call.tool in tools and not tools[call.tool].host]
        prepared = await self._slot.prepare(remote)
        if len(remote) < len(calls):
            self._hosted.context.deadline = self._assignment.unix_deadline
        intents = [prepared.get(call.id) or self._hosted.prepare(call) for call in calls]
        for call, intent in zip(calls, intents, strict=True):
            self._log_failure(call.tool, intent.traceback)
        return intents

    def _order_for(self, call: OpenCall) -> Call:
        key = f"{self._recorder.state.id}:{self._worker.id}:{self._worker.key_of(call)}"
        return Call(call.id, call.tool, call.arguments, key)

    def _rule_on(self, intents: list[Intent]) -> Ruling:
        try:
            ruling = self._gate.rule_on(intents)
        except msgspec.DecodeError as error:
            raise WorkerLost(f"it sent a malformed result: {error}") from error
        for call, result in ruling.refused:
            self.answer(call, result)
        return ruling

    async def _run(self, ruling: Ruling) -> bool:
        """Returns whether the process can go on to the next batch."""
        cleared = ruling.cleared
        changer = next((each.intent for each in cleared if each.effect != "read"), None)
        if not (changer or ruling.delay or any(each.fee for each in cleared)):
            return await self._start(cleared, Cover())
        try:
            return await self._run_with_care(cleared, changer, ruling.delay)
        except NoRoom:
            self._paying_singly = True
        await self._slot.leave()
        return False

    async def _run_with_care(
        self, cleared: list[Cleared], changer: Intent | None, delay: float
    ) -> bool:
        calls = Amount(tool_calls=sum(each.counted for each in cleared))
        with closing(Promise(self._meter, calls)) as promise:
            await anyio.sleep(delay)
            around = self._history.around(self._worker.id, changer)
            async with self._fees.held_for(cleared), around as cover:
                promise.close()
                self._times_outdated = (self._times_outdated + 1) * cover.outdated
                if 0 < self._times_outdated < _MOST_TIMES_OUTDATED:
                    await self._slot.leave()  # Its next process works the edit out again.
                    return False
                try:
                    return await self._start(cleared, cover)
                except BaseException:
                    await self._slot.kill()  # Before the snapshot, which must see all that it did.
                    raise

    async def _start(self, cleared: list[Cleared], cover: Cover) -> bool:
        await anyio.lowlevel.checkpoint_if_cancelled()
        for each in cleared:
            self._emit(each.start(self._worker.id, cover.planned))
        self._treasury.settle_up(self._worker.id)
        batch = [each for each in cleared if each.tool.name != delegate.name]
        # If a crash loses the start of a read, it merely runs again, unless calls are rationed.
        changes = any(each.effect != "read" for each in batch)
        is_rationed = batch and self._recorder.state.budget.tool_calls
        if changes or is_rationed or any(each.tool.host for each in batch):
            await self._recorder.commit(durable=changes)
            await anyio.lowlevel.checkpoint_if_cancelled()
        for each in batch:
            self._fees.started(each)
        callers = [c.call.id for c in batch if c.tool.takes_context and not is_built_in(c.tool)]
        if not callers:
            return await self._watchdog.run(batch, cover, {})
        # A tab for each, or one tool's wrap-up would stop the agents in the others.
        async with AsyncExitStack() as tabs:
            endpoints = {
                call_id: await tabs.enter_async_context(self._tabs.for_tools(self._assignment))
                for call_id in callers
            }
            return await self._watchdog.run(batch, cover, endpoints)

    def _report(self, each: Cleared, result: Envelope, finished: Finished | None) -> None:
        if finished:
            self._fees.charged(each, finished.charged)
            self._log_failure(each.tool.name, finished.traceback)
        result, retry_after = self._worker.repeats.advised(each.intent.fingerprint, result)
        self.answer(each.call, result, finished, retry_after)

    def _log_failure(self, tool: str, traceback: str | None) -> None:
        if traceback:
            shown = printable(self._recorder.redactor.text(traceback.rstrip()))
            _log.warning("Run %s: the tool %s failed\n%s", self._recorder.state.id, tool, shown)

    def _answer_as_interrupted(self) -> None:
        message = "A person interrupted this call, to give you an instruction."
        undecided = self._recorder.state.approvals
        for call in self._worker.unanswered:
            if call not in self.delegations and call.approval not in undecided:
                result = cut_short(call, "interrupted", message).encode()
                self._emit(events.ToolEnded(self._worker.id, call.id, call.tool, result))
