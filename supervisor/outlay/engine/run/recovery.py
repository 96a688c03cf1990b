"""Picks a run up from its events, after a crash, a cancel or an exhausted budget."""

import time
from pathlib import Path

import msgspec

from outlay import events
from outlay.engine.books.ending import close_books, dismiss, withdraw_requests
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.run import reopening
from outlay.engine.run.outcome import Ending, finish
from outlay.engine.worker import prompts
from outlay.engine.worker.own_tools import delegate
from outlay.guards.permissions import Permissions
from outlay.snapshots.undo import already_undone
from outlay.spec.approvals import EXPIRED
from outlay.spec.settings import Settings
from outlay.state.changed_files import shown, storable
from outlay.state.digest import notes_to_go_on_from
from outlay.state.run import RunState
from outlay_protocol.budget import PARTS, Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_protocol.result import Result


def limits_on_resume(state: RunState, budget: Budget, limits: Limits) -> Limits:
    """Refuse a stated total that the run has passed. An unstated one rises to meet it."""
    run = state.ledger.run
    passed = (run.spent + run.held).beyond(limits.amount)
    for part in PARTS:
        if getattr(passed, part) and getattr(budget, part):
            used = getattr(run.spent + run.held, part)
            raise UsageError(f"The run has used {used:g} {part} already: give a total above that.")
    return Limits(limits.amount + passed, budget.deadline or state.elapsed + limits.seconds)


def left_a_change_in_flight(state: RunState) -> bool:
    calls = (call for worker in state.workers.values() for call in worker.unanswered)
    return any(call.started_as not in (None, "read") for call in calls)


def resume(
    recorder: Recorder, budget: Budget, limits: Limits, settings: Settings, tools: list[ToolSpec]
) -> None:
    state = recorder.state
    close_books(recorder, "the supervisor stopped without warning")
    undone = _tell_of_undoing(recorder)
    status = state.ended.result.status if state.ended and not state.ended.parked else None
    if all_cancelled := status == "cancelled" and reopening.only_cancelled_work_is_left(state):
        for worker in [each for each in state.workers.values() if each.cancel_asked]:
            dismiss(recorder, worker.id)  # The run ended before it could, and it must, to reopen.
    fell_short = status in ("partial", "failed") or all_cancelled
    hopeless = reopening.limits_still_met(state, limits, settings)
    worth_another_try = fell_short or budget != state.budget or undone
    reopened = reopening.on_resume(state, hopeless) if worth_another_try else []
    if cut_off := worth_another_try and not reopened and reopening.cut_off_at_the_end(state):
        reopened = [] if reopening.stopped_by(cut_off, hopeless) else [cut_off]
    new_round = bool(state.plans) and not cut_off and (fell_short or bool(reopened))
    if new_round:
        for worker in state.children(None):
            if worker.id not in state.subtasks:
                dismiss(recorder, worker.id)
    changed = _changed_tools(state.tools, tools)
    afresh = changed or _preambles(settings, tools) != _preambles(state.settings, tools)
    names = [worker.id for worker in reopened]
    exposes_more = settings.expose != state.settings.expose
    recorder.emit(events.RunResumed(budget, settings, tools, changed, names, new_round, limits))
    if exposes_more and (news := prompts.sandbox(state)):
        for worker in (w for w in state.workers.values() if w.brief and not (w.outcome or w.claim)):
            recorder.emit(events.Noted(worker.id, news, "nudge"))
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


async def cancel_worker(recorder: Recorder, name: str) -> None:
    """In a run that no process is running. If that leaves nobody to carry on, the run ends."""
    state = recorder.state

    def anyone_goes_on() -> bool:
        return any(reopening.has_a_future(state, worker) for worker in state.children(None))

    was_at_work = state.plans and anyone_goes_on()  # With no planner, one worker would take over.
    recorder.emit(events.CancelAsked(name))
    if was_at_work and not anyone_goes_on():
        await abandon(recorder)
    else:
        await recorder.commit()


def _tell_of_undoing(recorder: Recorder) -> bool:
    """The files are looked at too, since an undo on a full disk or by git leaves no event."""
    state, files = recorder.state, recorder.state.files
    sure = {path: spans for path, spans in files.spans().items() if not spans[-1].perhaps}
    if unrecorded := {*already_undone(Path(state.settings.dir), sure)} - files.undone:
        recorder.emit(events.Undone(sorted(map(storable, unrecorded))))
    for worker in reopening.with_work_undone(state):
        news = prompts.undone(sorted(map(shown, files.undone)))
        recorder.emit(events.Noted(worker.id, news, "nudge"))
    return bool(files.undone)


def _preambles(settings: Settings, tools: list[ToolSpec]) -> object:
    """What shapes the tool list, or binds the thinking, in a conversation."""
    offered = Permissions(settings).offered([*tools, *[delegate.spec] * settings.delegate])
    told = settings.instructions, settings.agents
    return settings.model, settings.worker_model, told, [tool.name for tool in offered]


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
        # Ended ones too, since a later resume may reopen them.
        if not (worker.conversation.messages or worker.conversation.opening_tokens):
            continue
        notes = notes_to_go_on_from(state, worker, 20_000)
        for child in state.children(worker.id):
            if child.job.call_id:
                dismiss(recorder, child.id)
        withdraw_requests(recorder, worker, "The tools changed.")
        recorder.emit(events.Compacted(worker.id, notes, "tools_changed"))
