"""Closes a worker's books, however it stopped."""

from outlay import events
from outlay.engine.books.interruptions import cut_short
from outlay.engine.books.meter import forfeit_holds
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import EXPLANATIONS, NotStarted, Stop
from outlay.spec.approvals import Decision
from outlay.state.digest import digest
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.result import LIMITS, Status


def end_worker(recorder: Recorder, worker: WorkerState, stop: Stop | None) -> None:
    """With no `stop`, its claim is accepted."""
    for child in recorder.state.children(worker.id):
        if not child.outcome:
            end_worker(recorder, child, Stop(stop.reason if stop else "cancelled"))
    tie_up(recorder, worker, EXPLANATIONS[stop.reason] if stop else None)
    if stop and stop.reason == "cancelled":
        withdraw_requests(recorder, worker, "The worker was cancelled.")
    recorder.emit(outcome_of(recorder.state, worker, stop))
    reclaim(recorder, worker)


def dismiss(recorder: Recorder, name: str) -> None:
    """End a worker that was at work when the run last stopped, and whose job is now moot."""
    worker = recorder.state.workers.get(name)
    if worker and not worker.outcome:
        end_worker(recorder, worker, Stop("cancelled"))


def outcome_of(state: RunState, worker: WorkerState, stop: Stop | None) -> events.WorkerEnded:
    if stop is None:
        assert worker.claim
        return events.WorkerEnded(worker.id, "completed", "done", worker.claim)
    found = worker.last_words or worker.claim
    if not found and (notes := digest(state, worker)):
        found = f"What was found so far:\n{notes}"
    status: Status = "partial"
    if isinstance(stop, NotStarted):
        return events.WorkerEnded(worker.id, "failed", stop.reason, str(stop.detail), stop.detail)
    if stop.reason in ("cancelled", "approval"):
        status = "cancelled" if stop.reason == "cancelled" else "waiting"
    elif stop.reason == "unverified" or (stop.reason in ("error", "refusal") and not found):
        status = "failed"
    answer = found or f"Nothing was found. It stopped because {EXPLANATIONS[stop.reason]}."
    error = stop.detail or (worker.outage if stop.reason in LIMITS else None)
    return events.WorkerEnded(worker.id, status, stop.reason, answer, error, stop.needed)


def tie_up(recorder: Recorder, worker: WorkerState, cause: str | None = None) -> None:
    """Answer the changes that were cut short. Reads stay open, since they can safely run again."""
    message = f"This call was interrupted{f', because {cause}' if cause else ''}."
    for call in worker.unanswered:
        if call.started_as not in (None, "read"):
            result = cut_short(call, "interrupted", message).encode()
            recorder.emit(events.ToolEnded(worker.id, call.id, call.tool, result))


def withdraw_requests(recorder: Recorder, worker: WorkerState, reason: str) -> None:
    withdrawal = Decision(False, reason, withdrawn=True)
    for approval, asked in list(recorder.state.approvals.items()):
        if asked.worker == worker.id:
            recorder.emit(events.ApprovalDecided(worker.id, approval, withdrawal))


def reclaim(recorder: Recorder, worker: WorkerState) -> None:
    account = recorder.state.ledger[worker.id]
    if account.overdraft:
        recorder.emit(events.Borrowed(worker.id, account.overdraft))
    if account.free:
        recorder.emit(events.Reclaimed(worker.id, account.free))


def close_books(recorder: Recorder, cause: str | None = None) -> None:
    """Leave nothing held or handed out. Children were hired later, so they go first."""
    forfeit_holds(recorder)
    for worker in reversed(recorder.state.workers.values()):
        tie_up(recorder, worker, cause)
        reclaim(recorder, worker)
