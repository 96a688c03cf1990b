"""Puts a call to a person, and waits for the first decision from anywhere."""

import contextlib
import json
import logging
import time
import traceback

import anyio
import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.controls import Controls
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.treasury import Treasury
from outlay.errors import Conflict
from outlay.model.redaction import Redactor
from outlay.snapshots.diffs import edit_text
from outlay.spec.approvals import EXPIRED, ApprovalRequest, Approver, Decision
from outlay.state.worker import OpenCall, WorkerState
from outlay.store.mail import Mail
from outlay_protocol.messages import Intent, ToolSpec
from outlay_protocol.text import printable

_WHERE = {
    "sandboxed": "In the sandbox:",
    "unsandboxed": "OUTSIDE the sandbox, where it can do whatever you can:",
    "no_sandbox": "With no sandbox, so it can do whatever you can:",
}
_log = logging.getLogger("outlay")


class Approvals:
    def __init__(
        self,
        recorder: Recorder,
        treasury: Treasury,
        controls: Controls,
        mail: Mail,
        approver: Approver | None,
    ) -> None:
        self._recorder, self._state, self._treasury = recorder, recorder.state, treasury
        self._controls, self._mail, self._approver = controls, mail, approver

    def request(self, worker: WorkerState, call: OpenCall, tool: ToolSpec, intent: Intent) -> None:
        arguments = msgspec.json.decode(call.arguments)
        request = ApprovalRequest(
            id=f"{self._state.id}-{self._state.approvals_asked + 1}",
            run_id=self._state.id,
            worker=worker.id,
            tool=call.tool,
            effect=tool.effect,
            arguments=arguments,
            description=printable(
                _described(intent) or json.dumps(arguments, indent=2, ensure_ascii=False)
            ),
            expires=time.time() + self._state.settings.approval_timeout,
            each_time=intent.confinement == "unsandboxed" or bool(intent.ask),
        )
        self._recorder.emit(events.ApprovalRequested(worker.id, call.id, request, intent.subject))

    def withdraw(self, worker: WorkerState, call: OpenCall, *, approved: bool) -> None:
        """Close any request for a call that a rule has since settled, as on a resume."""
        if call.approval in self._state.approvals:
            decision = Decision(approved, "A rule decided this.", withdrawn=True)
            self._recorder.emit(events.ApprovalDecided(worker.id, call.approval, decision))

    async def until_decided(self, worker: WorkerState, call: OpenCall) -> None:
        if not (asked := self._state.approvals.get(call.approval or "")):
            return
        self._recorder.emit(events.Waiting(worker.id, "person"))
        await self._recorder.commit()
        self._treasury.review()
        async with task_group() as asking:
            asking.start_soon(self._ask, asked.request)
            await self._recorder.changed.until(lambda: call.decision)
            asking.cancel_scope.cancel()

    async def _ask(self, request: ApprovalRequest) -> None:
        decision = EXPIRED
        with anyio.move_on_after(request.expires - time.time()):
            approver, redactor = self._approver, self._recorder.redactor
            if approver and (answer := await _consult(approver, request, redactor)):
                decision = answer
            else:
                self._controls.left_for_later.add(request.id)
                self._treasury.review()
                await anyio.sleep_forever()
        # Through the journal, which picks one winner if someone elsewhere has answered too.
        for attempt in (decision, EXPIRED):
            with contextlib.suppress(Conflict):
                await self._mail.decide(request.id, attempt)
                return


def _described(intent: Intent) -> str | None:
    if intent.confinement:
        return f"# {_WHERE[intent.confinement]}\n{intent.subject}"
    return edit_text(intent.change) if intent.change else None


async def _consult(
    approver: Approver, request: ApprovalRequest, redactor: Redactor
) -> Decision | None:
    try:
        answer = await approver(request)
    except Exception:
        trace = redactor.text(traceback.format_exc())
        _log.error("The approver failed, so request %s is denied\n%s", request.id, trace)
        return Decision(False, "Nobody could be asked.", withdrawn=True)
    return answer if isinstance(answer, Decision | None) else Decision(answer is True)
