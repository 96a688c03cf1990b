"""Which move of the phase table an event is, for the worker that it happens to."""

from outlay import events
from outlay.state.phases import IllegalEvent, Move
from outlay.state.worker import WorkerState
from outlay_protocol.envelope import decode_envelope

_PLAIN: dict[type[events.WorkerEvent], Move] = {
    events.Allocated: Move.BOOK,
    events.Borrowed: Move.BOOK,
    events.Reclaimed: Move.BOOK,
    events.ApprovalDecided: Move.BOOK,
    events.CancelAsked: Move.BOOK,
    events.Noted: Move.TELL,
    events.Waiting: Move.WAIT,
    events.Compacted: Move.RESTART,
    events.WorkerKilled: Move.LOSE_PROCESS,
    events.WorkerEnded: Move.END,
}


def move_of(
    worker: WorkerState, event: events.WorkerEvent, call: events.ModelCalled | None
) -> Move:
    """`call` is the model call that the event begins or ends, if any."""
    match event:
        case events.ModelCalled() | events.ModelReplied() if call and call.purpose != "work":
            return Move.CALL_ASIDE
        case events.ModelCalled():
            return Move.THINK
        case events.ModelReplied():
            return _after_reply(worker, event)
        case events.ToolStarted() | events.ApprovalRequested() | events.ToolEnded():
            return _in_tool_turn(worker, event)
        case events.Briefed():
            return Move.BRIEF if worker.brief is None else Move.TELL
    return _PLAIN[type(event)]


def on_reopening(worker: WorkerState) -> Move:
    if not worker.outcome:
        return Move.BOOK
    if worker.brief is None:
        return Move.TO_BRIEFING
    if worker.unanswered:
        return Move.TO_TOOLS
    return Move.TO_VERDICT if worker.claim and not worker.notes else Move.TO_MODEL


def _after_reply(worker: WorkerState, reply: events.ModelReplied) -> Move:
    if not reply.kept:
        return Move.TO_MODEL
    if any(block["type"] == "tool_use" for block in reply.content):
        return Move.TO_TOOLS
    more_to_hear = len(worker.notes) > reply.notes_read
    return Move.TO_MODEL if more_to_hear or worker.agent.ends_by else Move.TO_VERDICT


def _in_tool_turn(
    worker: WorkerState, event: events.ToolStarted | events.ApprovalRequested | events.ToolEnded
) -> Move:
    unanswered = [call.id for call in worker.unanswered]
    if event.call_id not in unanswered:
        raise IllegalEvent(f"{worker.id} has no open call {event.call_id}")
    if not isinstance(event, events.ToolEnded):
        return Move.USE_TOOL
    succeeded = decode_envelope(event.result).status == "success"
    if len(unanswered) > 1:
        return Move.USE_TOOL
    claims = worker.claim or (succeeded and event.tool == worker.agent.ends_by)
    return Move.TO_VERDICT if claims and not worker.notes else Move.TO_MODEL
