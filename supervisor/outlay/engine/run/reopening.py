"""Which of the workers that have stopped should be set to work again."""

from collections.abc import Collection, Iterable

from outlay.engine.worker import prompts
from outlay.events import WorkerEnded
from outlay.spec.settings import Settings
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.budget import NOTHING, PARTS, Amount, Limits
from outlay_protocol.result import LIMITS, StopReason

_PRICE_SETTINGS = ("model", "worker_model", "prices", "effort", "agents", "fallback")


def with_what_is_left(state: RunState, pool: Amount) -> list[WorkerState]:
    """Once every subtask has ended: those for which the others have left enough, and those that
    built on a partial result which is now whole.
    """

    if any(not worker.outcome for worker in state.children(None)):
        return []  # The run had moved on before it was interrupted.

    def can_go_on(worker: WorkerState) -> bool:
        ended = worker.outcome
        return bool(ended and ended.stop_reason in PARTS and not still_lacking(ended, pool))

    def out_of_date(worker: WorkerState) -> bool:
        inputs = [state.workers[name] for name in worker.job.after]
        whole = all(each.id not in state.unfinished for each in (worker, *inputs))
        return whole and worker.inputs != prompts.fingerprint(inputs)

    chosen = [worker for worker in state.plan if can_go_on(worker) or out_of_date(worker)]
    return _with_followers(state, chosen, ("done", "refusal", "cancelled"), dependants=False)


def still_lacking(ended: WorkerEnded, pool: Amount) -> StopReason | None:
    """What keeps a worker from going on, which may no longer be the limit that stopped it."""
    if not (ended.needed and ended.stop_reason in PARTS):
        return ended.stop_reason
    # One more model call would change little, but one more tool call may be its last.
    short = (ended.needed.scaled(2) - Amount(tool_calls=ended.needed.tool_calls)).beyond(pool)
    return ended.stop_reason if getattr(short, ended.stop_reason) else NOTHING.lacks(short)


def limits_still_met(state: RunState, limits: Limits, settings: Settings) -> list[str]:
    """Those that a resume doesn't raise, so that whoever they stopped would only stop again."""
    if state.limits.is_slice:  # It stopped without trying to skimp.
        return []
    if any(getattr(settings, name) != getattr(state.settings, name) for name in _PRICE_SETTINGS):
        return []
    names = (*PARTS, "deadline")
    return [name for name in names if limits.total(name) <= state.limits.total(name)]


def stopped_by(worker: WorkerState, limits: Collection[str]) -> bool:
    """With an error, it was an outage that used the limit up, and that may be over."""
    ended = worker.outcome
    return bool(ended and ended.stop_reason in limits and not ended.error)


def on_resume(state: RunState, hopeless: Collection[str]) -> list[WorkerState]:
    """Subtasks that fell short, those whose work was undone, and those that built on either."""
    # What a person cancelled stays so, unless nothing else is left to resume.
    only_cancelled = state.ended and state.ended.result.stop_reason == "cancelled"
    final = ("done", "refusal") if only_cancelled else ("done", "refusal", "cancelled")
    first = state.plan if state.plans else state.children(None)
    chosen = [w for w in first if _fell_short(w, final) and not stopped_by(w, hopeless)]
    chosen += [w for w in with_work_undone(state) if w in first and not _fell_short(w, ("done",))]
    return _with_followers(state, chosen, final, dependants=True)


def has_a_future(state: RunState, worker: WorkerState) -> bool:
    """It has not ended, and no cancel, of it or of one that it waits for, is about to end it."""
    return not worker.outcome and worker.id not in _cancelled(state)


def only_cancelled_work_is_left(state: RunState) -> bool:
    """Unless that is reopened, a resume would end as cancelled, having done nothing."""
    cancelled = _cancelled(state)
    latest = [worker for worker in state.children(None)[-1:] if worker.id not in state.subtasks]
    return any(
        any(worker.id in cancelled for worker in stage)
        and all(worker.outcome or worker.id in cancelled for worker in stage)
        for stage in (state.plan, latest)
    )


def _cancelled(state: RunState) -> set[str]:
    """With those that have yet to stop, and those that now can't start."""
    at_work = [worker for worker in state.workers.values() if not worker.outcome]
    names = {worker.id for worker in state.workers.values() if worker.was_cancelled}
    names |= {worker.id for worker in at_work if worker.cancel_asked}
    while more := {w.id for w in at_work if w.id not in names and names.intersection(w.job.after)}:
        names |= more
    return names


def with_work_undone(state: RunState) -> list[WorkerState]:
    """With their parents. What no subtask is known to have done concerns them all."""
    authors = state.files.whose_work_is_undone
    names = {each.name for author in authors for each in state.ledger[author].lineage()}
    known = [worker for worker in state.workers.values() if worker.id in names]
    return known if not state.files.undone or names & {*state.subtasks} else [*state.plan, *known]


def cut_off_at_the_end(state: RunState) -> WorkerState | None:
    """The repair worker that a limit or an error stopped, if that is what ended the run."""
    for last in state.children(None)[-1:]:
        reason = last.outcome.stop_reason if last.outcome else "error"
        repairs = last.id not in state.subtasks and last.agent.reach == "all"
        if repairs and reason in (*LIMITS, "error", "blocked"):
            return last
    return None


def _fell_short(worker: WorkerState, final: Collection[str]) -> bool:
    return bool(worker.outcome and worker.outcome.stop_reason not in final)


def _with_followers(
    state: RunState, chosen: Iterable[WorkerState], final: Collection[str], *, dependants: bool
) -> list[WorkerState]:
    """The chosen, the children that they were awaiting, and perhaps the subtasks after them."""
    reopened = {worker.id: worker for worker in chosen}

    def follows(worker: WorkerState) -> bool:
        if worker.job.parent not in reopened:
            after = worker.id not in state.replaced and bool(reopened.keys() & worker.job.after)
            return dependants and after
        parent, fell_short = reopened[worker.job.parent], _fell_short(worker, final)
        if worker.id == parent.verifier_name:
            return fell_short and bool(parent.claim)
        awaited = [parent.key_of(call) for call in parent.unanswered]
        return fell_short and worker.job.call_id in awaited

    while more := [w for w in state.workers.values() if w.id not in reopened and follows(w)]:
        reopened |= {worker.id: worker for worker in more}
    return list(reopened.values())
