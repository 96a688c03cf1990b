"""Picks a run up from its events, after a crash, a cancel or an exhausted budget."""

import time

import msgspec

from outlay import events
from outlay.cluster.lease import Lease
from outlay.engine.asking import EXPIRED
from outlay.engine.digest import digest
from outlay.engine.ending import close_books, end_worker, withdraw_requests
from outlay.engine.outcome import Ending, finish
from outlay.engine.recorder import Recorder
from outlay.engine.stops import LIMITS, Stop
from outlay.settings import Settings
from outlay.state import RunState
from outlay.worker_state import WorkerState
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_protocol.result import Result

# Each of these shapes the tool list or binds the thinking in a conversation.
_CONVERSATION_SETTINGS = ("autonomy", "deny", "delegate", "model", "worker_model")


def check_budget(state: RunState, budget: Budget) -> None:
    run = state.ledger.run
    if part := budget.amount.lacks(run.spent + run.held):
        used = getattr(run.spent + run.held, part)
        raise UsageError(f"The run has used {used:g} {part} already: give a total above that.")


def seconds_until_fenced(state: RunState) -> float:
    """How long a change that a crash left in flight may still be going on."""
    calls = (call for worker in state.workers.values() for call in worker.unanswered)
    if all(call.started_as in (None, "read") for call in calls):
        return 0.0
    lease = float(state.settings.nats["lease"]) if state.settings.nats else 0.0
    return Lease.granted(lease).longest


def resume(recorder: Recorder, budget: Budget, settings: Settings, tools: list[ToolSpec]) -> None:
    state = recorder.state
    close_books(recorder)
    fell_short = bool(state.ended and state.ended.result.status in ("partial", "failed"))
    reopened = _to_reopen(state) if fell_short or budget != state.budget else []
    if cut_off := fell_short and not reopened and _cut_off_at_the_end(state):
        reopened = [cut_off]
    new_round = bool(state.plans) and not cut_off and (fell_short or bool(reopened))
    if new_round:
        for worker in state.children(None):
            if worker.job.role != "worker" and not worker.outcome:
                end_worker(recorder, worker, Stop("cancelled"))
    changed = _changed_tools(state.tools, tools)
    afresh = changed or any(
        getattr(settings, name) != getattr(state.settings, name) for name in _CONVERSATION_SETTINGS
    )
    names = [worker.id for worker in reopened]
    recorder.emit(events.RunResumed(budget, settings, tools, changed, names, new_round))
    if afresh:
        _restart_conversations(recorder)


def deny_expired(recorder: Recorder) -> None:
    for approval, asked in list(recorder.state.approvals.items()):
        if asked.request.expires <= time.time():
            recorder.emit(events.ApprovalDecided(asked.worker, approval, EXPIRED))


async def abandon(recorder: Recorder) -> Result:
    """Cancel a run that no process is running."""
    for worker in recorder.state.workers.values():
        withdraw_requests(recorder, worker, "The run was cancelled.")
    return await finish(recorder, Ending(stop=Stop("cancelled")))


def _cut_off_at_the_end(state: RunState) -> WorkerState | None:
    """The repair worker that a limit or an error stopped, if that is what ended the run."""
    for last in state.children(None)[-1:]:
        reason = last.outcome.stop_reason if last.outcome else "error"
        if last.job.role == "repair" and reason in (*LIMITS, "error"):
            return last
    return None


def _to_reopen(state: RunState) -> list[WorkerState]:
    """Subtasks that fell short, those that built on them, and the children they were awaiting."""

    # What a person cancelled stays so, unless nothing else is left to resume.
    only_cancelled = state.ended and state.ended.result.stop_reason == "cancelled"
    final = ("done", "refusal") if only_cancelled else ("done", "refusal", "cancelled")

    def fell_short(worker: WorkerState) -> bool:
        return bool(worker.outcome and worker.outcome.stop_reason not in final)

    first = state.plan if state.plans else state.children(None)
    reopened = {worker.id: worker for worker in first if fell_short(worker)}

    def follows(worker: WorkerState) -> bool:
        if worker.job.parent not in reopened:
            return worker.id not in state.replaced and bool(reopened.keys() & worker.job.after)
        parent = reopened[worker.job.parent]
        if worker.job.role == "verifier":
            return fell_short(worker) and worker.id == parent.verifier_name and bool(parent.claim)
        awaited = [parent.key_of(call) for call in parent.unanswered]
        return fell_short(worker) and worker.job.call_id in awaited

    while more := [w for w in state.workers.values() if w.id not in reopened and follows(w)]:
        reopened |= {worker.id: worker for worker in more}
    return list(reopened.values())


def _changed_tools(before: list[ToolSpec], after: list[ToolSpec]) -> list[str]:
    def faces(tools: list[ToolSpec]) -> dict[str, bytes]:
        return {
            t.name: msgspec.json.encode((t.description, t.input_schema, t.effect)) for t in tools
        }

    old, new = faces(before), faces(after)
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _restart_conversations(recorder: Recorder) -> None:
    """A model rejects history that was written under other tools, so each goes on from a digest."""
    state = recorder.state
    for worker in list(state.workers.values()):
        if (
            not worker.conversation.messages
        ):  # Ended ones too, since a later resume may reopen them.
            continue
        notes = digest(state, worker, 20_000)
        for child in state.children(worker.id):
            if child.job.call_id and not child.outcome:
                end_worker(recorder, child, Stop("cancelled"))
        withdraw_requests(recorder, worker, "The tools changed.")
        recorder.emit(events.Compacted(worker.id, notes, "tools_changed"))
