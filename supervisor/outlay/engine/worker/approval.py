"""Puts a call to a person, and waits for the first decision from anywhere."""

import contextlib
import json
import logging
import time

import anyio
import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.worker.session import Session
from outlay.errors import Conflict
from outlay.snapshots.diffs import patch_text
from outlay.spec.approvals import ApprovalRequest, Approver, Decision
from outlay.state.worker import OpenCall, WorkerState
from outlay_protocol.messages import Intent, ToolSpec
from outlay_protocol.text import printable

EXPIRED = Decision(False, "The request expired with no answer.")
_log = logging.getLogger("outlay")


def request_approval(
    session: Session, worker: WorkerState, call: OpenCall, tool: ToolSpec, intent: Intent
) -> None:
    arguments = msgspec.json.decode(call.arguments)
    diff = patch_text([intent.change]) if intent.change else ""
    request = ApprovalRequest(
        id=f"{session.state.id}-{session.state.approvals_asked + 1}",
        run_id=session.state.id,
        worker=worker.id,
        tool=call.tool,
        effect=tool.effect,
        arguments=arguments,
        description=printable(diff or json.dumps(arguments, indent=2, ensure_ascii=False)),
        expires=time.time() + session.settings.approval_timeout,
    )
    session.emit(events.ApprovalRequested(worker.id, call.id, request, intent.subject))


async def until_decided(session: Session, worker: WorkerState, call: OpenCall) -> None:
    if not (asked := session.state.approvals.get(call.approval or "")):
        return
    session.emit(events.Waiting(worker.id, "person"))
    await session.commit()
    session.treasury.review()
    async with task_group() as asking:
        asking.start_soon(_ask, session, asked.request)
        await session.recorder.changed.until(lambda: call.decision)
        asking.cancel_scope.cancel()


async def _ask(session: Session, request: ApprovalRequest) -> None:
    decision = EXPIRED
    with anyio.move_on_after(request.expires - time.time()):
        if not session.services.approver:
            await anyio.sleep_forever()
        else:
            decision = await _consult(session.services.approver, request)
    # Through the journal, which picks one winner if someone elsewhere has answered too.
    for attempt in (decision, EXPIRED):
        with contextlib.suppress(Conflict):
            await session.services.journal.mail.decide(request.id, attempt)
            return


async def _consult(approver: Approver, request: ApprovalRequest) -> Decision:
    try:
        answer = await approver(request)
    except Exception:
        _log.exception("The approver failed, so request %s is denied", request.id)
        return Decision(False, "Nobody could be asked.")
    return answer if isinstance(answer, Decision) else Decision(answer is True)
