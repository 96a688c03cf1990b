"""Sees the calls of one reply through to their results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio
import anyio.lowlevel
import msgspec

from outlay import events
from outlay.engine.books.interruptions import cut_short
from outlay.engine.books.stops import Stop
from outlay.engine.worker import prompts
from outlay.engine.worker.approval import until_decided
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.own_tools import delegate
from outlay.engine.worker.process_slot import Seat, WorkerLost
from outlay.engine.worker.tool_gate import Admission, Cleared, Ruling
from outlay.engine.worker.watchdog import Watchdog
from outlay.guards.repeats import Repeats
from outlay.guards.stuck import StuckDetector
from outlay.money.quote import Need
from outlay.state.worker import OpenCall, substance
from outlay_protocol.budget import Amount
from outlay_protocol.envelope import Envelope
from outlay_protocol.messages import Act, Begin, Call, Intent
from outlay_workers.contract import ToolContext
from outlay_workers.toolbox import Toolbox

MOST_RESTARTS = 5
_ONE_CALL = Amount(tool_calls=1)


class Actor:
    def __init__(self, assignment: Assignment, seat: Seat) -> None:
        self._assignment, self._seat = assignment, seat
        self._session, self._worker = assignment.session, assignment.worker
        self._context = ToolContext(Path(self._session.settings.dir), seen=dict(self._worker.seen))
        self._hosted = Toolbox(assignment.host_tools, self._context)
        self.repeats = Repeats(self._session.changes)
        self._admission = Admission(assignment, self.repeats)
        self._watchdog = Watchdog(assignment, seat, self._hosted, self._report)
        self._detector = StuckDetector()
        self._warned_in: int | None = None
        self._stuck: str | None = None
        self._lost_at: OpenCall | None = None

    @property
    def delegations(self) -> list[OpenCall]:
        """The `delegate` calls that were cleared, and await their children."""
        return [c for c in self._worker.unanswered if c.tool == delegate.name and c.started_as]

    async def act(self) -> None:
        """Work through the unanswered calls, as far as can be done without giving up the seat."""
        await self._seat.take()
        self._context.deadline = self._session.clock.unix_time_of(self._assignment.deadline)
        ruling = Ruling()
        with anyio.CancelScope() as interruption, self._interruptible(interruption):
            try:
                ruling = await self._work_through_batches()
            except WorkerLost as lost:
                self._lost_between_calls(await self._watchdog.kill(str(lost)))
        if interruption.cancel_called:
            await self._seat.leave()
            self._answer_as_interrupted()
        elif ruling.needs_person:
            await self._seat.leave()
            await until_decided(self._session, self._worker, ruling.needs_person)
        elif ruling.needs_budget and not self.delegations:
            await self._seat.wait_for_budget(Need(_ONE_CALL, _ONE_CALL))
        if self._worker.kills > MOST_RESTARTS:
            raise Stop("stuck", f"Its process had to be replaced more than {MOST_RESTARTS} times.")

    def raise_if_stuck(self) -> None:
        if self._stuck:
            raise Stop("stuck", f"{self._stuck[0].upper()}{self._stuck[1:]}.")

    def answer(self, call: OpenCall, result: Envelope, seen: dict[str, str] | None = None) -> None:
        text = self._session.redact(result.encode())
        self._session.emit(events.ToolEnded(self._worker.id, call.id, call.tool, text, seen or {}))
        tool = self._assignment.tools.get(call.tool)
        # Polls and retries have allowances of their own, and are loops only past those.
        if not (result.retryable or (tool and tool.max_polls and result.status == "success")):
            self._watch_for_loops(call, result)

    async def _work_through_batches(self) -> Ruling:
        calls = {call.id: self._order_for(call) for call in self._worker.unanswered}
        request = await self._seat.next_request(Act(list(calls.values())))
        while isinstance(request, Begin):
            await self._session.until_unpaused()
            ruling = self._rule_on(request, calls)
            if not await self._run(ruling):
                return ruling
            request = await self._seat.next_request()
            if ruling.needs_person or ruling.needs_budget or self.delegations:
                if isinstance(request, Begin):
                    await self._seat.leave()
                return ruling
        if self._worker.unanswered:
            raise WorkerLost("it left calls out")
        return Ruling()

    def _lost_between_calls(self, reason: str) -> None:
        """Once may be chance. Twice at the same place, and the call's validation is to blame."""
        call = next(iter(self._worker.unanswered), None)
        if call and call is self._lost_at:
            self.answer(call, cut_short(call, "crash", f"The worker was lost: {reason}."))
        self._lost_at = call

    def _order_for(self, call: OpenCall) -> Call:
        tool = self._assignment.tools.get(call.tool)
        parallel, host = (tool.effect == "read", tool.host) if tool else (True, True)
        return Call(call.id, call.tool, call.arguments, parallel, host)

    def _rule_on(self, request: Begin, calls: dict[str, Call]) -> Ruling:
        def described(intent: Intent) -> Intent:
            if (call := calls.pop(intent.call_id, None)) is None:
                raise WorkerLost("it proposed a call that the model never made")
            return self._hosted.prepare(call) if call.host else intent

        try:
            ruling = self._admission.rule_on([described(intent) for intent in request.intents])
        except msgspec.DecodeError as error:
            raise WorkerLost(f"it sent a malformed result: {error}") from error
        for call, result in ruling.refused:
            self.repeats.refused(result)
            self.answer(call, result)
        return ruling

    async def _run(self, ruling: Ruling) -> bool:
        treasury = self._session.treasury
        if ruling.delay:
            with treasury.promise(Amount(tool_calls=sum(c.counted for c in ruling.cleared))):
                await anyio.sleep(ruling.delay)
        await anyio.lowlevel.checkpoint_if_cancelled()
        for each in ruling.cleared:
            call, intent = each.call, each.intent
            self._session.emit(
                events.ToolStarted(
                    self._worker.id, call.id, call.tool, each.effect, each.counted, intent.change
                )
            )
            polls, changes = bool(each.tool.max_polls), each.effect != "read"
            self.repeats.started(intent.fingerprint, polls=polls, changes=changes)
        treasury.settle_up(self._worker.id)
        batch = [each for each in ruling.cleared if each.tool.name != delegate.name]
        try:
            if batch:
                # If a power cut loses the start of a read, it merely runs again.
                await self._session.commit(durable=any(each.effect != "read" for each in batch))
            return await self._watchdog.run(batch)
        finally:
            for each in batch:
                changes, answered = each.effect != "read", each.call.result is not None
                self.repeats.stopped(each.intent.fingerprint, changes=changes, answered=answered)

    def _report(self, each: Cleared, result: Envelope, seen: dict[str, str]) -> None:
        now = anyio.current_time()
        result = self.repeats.judged(each.tool.name, each.intent.fingerprint, result, now)
        self.answer(each.call, result, seen)

    @contextmanager
    def _interruptible(self, scope: anyio.CancelScope) -> Iterator[None]:
        self._session.tool_scopes[self._worker.id] = scope
        try:
            yield
        finally:
            del self._session.tool_scopes[self._worker.id]

    def _answer_as_interrupted(self) -> None:
        self.repeats.forget()
        message = "A person interrupted this call, to give you an instruction."
        for call in self._worker.unanswered:
            if call not in self.delegations and call.approval not in self._session.state.approvals:
                result = cut_short(call, "interrupted", message).encode()
                self._session.emit(events.ToolEnded(self._worker.id, call.id, call.tool, result))

    def _watch_for_loops(self, call: OpenCall, result: Envelope) -> None:
        arguments, failed = msgspec.json.decode(call.arguments), result.status != "success"
        verdict = self._detector.observe(call.tool, arguments, substance(result), failed)
        if verdict == "ok":
            self._warned_in = None
        elif self._warned_in is None:
            self._warned_in = self._worker.exchanges
            warning = prompts.stuck_warning(self._detector.reason)
            self._session.emit(events.Noted(self._worker.id, warning, "stuck"))
        elif verdict == "stop" and self._warned_in < self._worker.exchanges:
            # Only once the model has had a turn in which to heed the warning.
            self._stuck = self._detector.reason
