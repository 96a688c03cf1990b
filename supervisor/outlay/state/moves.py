"""Which moves of the phase table an event makes. Nothing here changes anything."""

from typing import TYPE_CHECKING

from outlay import events
from outlay.state.phases import IllegalEvent, Move
from outlay.state.worker import WorkerState
from outlay_protocol.envelope import decode_envelope

if TYPE_CHECKING:
    from outlay.state.run import RunState

_PLAIN: dict[type[events.WorkerEvent], Move] = {
    events.Allocated: Move.BOOK,
    events.Borrowed: Move.BOOK,
    events.Reclaimed: Move.BOOK,
    events.ApprovalDecided: Move.BOOK,
    events.CancelAsked: Move.BOOK,
    events.FeeHeld: Move.USE_TOOL,
    events.FeePaid: Move.BOOK,
    events.ToolSeen: Move.CALL_ASIDE,
    events.CarriedOn: Move.RESTART,
    events.FellBack: Move.WAIT,
    events.Noted: Move.TELL,
    events.Waiting: Move.WAIT,
    events.Compacted: Move.RESTART,
    events.WorkerKilled: Move.LOSE_PROCESS,
    events.WorkerEnded: Move.END,
}


def call_in(state: "RunState", event: events.AnyEvent) -> events.ModelCalled | None:
    """The model call that the event begins or ends, if any."""
    if isinstance(event, events.ModelReplied):
        call = state.calls_in_flight.get(event.hold)
        if not call or call.worker != event.worker:
            raise IllegalEvent(f"{event.worker} has no hold {event.hold}")
        return call
    return event if isinstance(event, events.ModelCalled) else None


def made_by(
    state: "RunState", event: events.AnyEvent, call: events.ModelCalled | None
) -> list[tuple[WorkerState, Move]]:
    """Raises `KeyError` if the event names something that the run lacks."""
    match event:
        case events.WorkerEvent() if call and event.worker not in state.workers:
            return []  # The account is not a worker's.
        case events.ApprovalDecided() if state.approvals[event.approval].worker != event.worker:
            raise IllegalEvent(f"{event.approval} is not {event.worker}'s")
        case events.FeePaid() if state.fees_held[event.hold].worker != event.worker:
            raise IllegalEvent(f"{event.worker} has no hold {event.hold}")
        case events.WorkerEvent():
            worker = state.workers[event.worker]
            return [(worker, _move_of(worker, event, call))]
        case events.Steered():
            return [(worker, Move.TELL) for worker in state.addressed(event)]
        case events.Reopened(workers=names) | events.RunResumed(reopened=names):
            return [(w, _on_reopening(w)) for w in (state.workers[n] for n in names)]
        case events.Planned():
            _check_new(state, event.subtasks)
        case events.Hired():
            _check_new(state, [event.job])
        case events.RunStarted():
            raise IllegalEvent("the run has started already")
    return []


def _check_new(state: "RunState", jobs: list[events.Job]) -> None:
    names = {job.id for job in jobs}
    if len(names) < len(jobs) or names & state.ledger.accounts.keys():
        raise IllegalEvent("a worker's name is taken")
    if any(job.parent and job.parent not in state.workers for job in jobs):
        raise IllegalEvent("a worker's parent is unknown")
    if any(job.agent and job.agent not in state.settings.agents for job in jobs):
        raise IllegalEvent("a worker's agent is unknown")


def _move_of(
    worker: WorkerState, event: events.WorkerEvent, call: events.ModelCalled | None
) -> Move:
    match event:
        case events.ModelCalled() | events.ModelReplied() if call and call.purpose != "work":
            return Move.CALL_ASIDE
        case events.ModelCalled():
            return Move.THINK
        case events.ModelReplied():
            return _after_reply(worker, event)
        case events.ToolStarted() | events.ApprovalRequested() | events.ToolEnded():
            return _in_tool_turn(worker, event)
        case events.ProgramEnded():
            return _after_program(worker, event)
        case events.Briefed():
            return Move.BRIEF if worker.brief is None else Move.TELL
    return _PLAIN[type(event)]


def _after_program(worker: WorkerState, event: events.ProgramEnded) -> Move:
    """An instruction always earns another run. Other news, such as that a forbidden change was
    undone, earns only one, or a program that takes no notice would be run for ever.
    """
    news = worker.notes[len(event.sent) :]
    must_hear = any(note in worker.instructions or not event.sent for note in news)
    return Move.TO_VERDICT if event.succeeded and not must_hear else Move.TO_MODEL


def _on_reopening(worker: WorkerState) -> Move:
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
