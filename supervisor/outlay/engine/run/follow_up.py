"""Carries a conversation from one run into the next."""

import hashlib
from typing import Any, cast

import msgspec

from outlay import events
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.worker import prompts
from outlay.engine.worker.toolkit import Toolkit
from outlay.spec.settings import Options
from outlay.state.changed_files import shown
from outlay.state.digest import digest
from outlay.state.run import RunState
from outlay.state.worker import OpenCall, WorkerState
from outlay_protocol.envelope import OUTCOME_UNKNOWN, failure
from outlay_protocol.text import one_line, shorten

_ABOUT_ONE_TASK = {"plan", "plan_only", "review_plan", "checks", "output"}
_LONGEST_RECAP, _LONGEST_TASK, _LONGEST_ANSWER, _LONGEST_RESULTS = 32_000, 4_000, 8_000, 16_000
_AWAITS = failure("", "waiting", "It will run if a person approves it.", "Don't ask for it again.")
_UNKNOWN = failure("", OUTCOME_UNKNOWN, "It was interrupted.", "Check before you repeat it.")
_NOT_RUN = failure("", "not_run", "This call was not run.", "Carry on without it.")


def inherited(earlier: RunState, options: Options) -> Options:
    """With those that the earlier run was given itself. Its supervisor's may have changed since."""
    settings = earlier.settings
    kept: Any = {name: getattr(settings, name) for name in {*settings.stated} - _ABOUT_ONE_TASK}
    merged: Any = {"plan": bool(options.get("plan_only") or options.get("review_plan"))}
    merged |= kept | options
    if isinstance(denied := options.get("deny"), list | tuple):
        merged["deny"] = list(dict.fromkeys([*kept.get("deny", ()), *denied]))
    return cast(Options, merged)


def left_by(earlier: RunState) -> events.Earlier:
    lone = earlier.plan[0] if len(earlier.plan) == 1 else None
    thread = _thread_of(lone, earlier) if lone and lone.conversation.messages else None
    recap = "\n\n".join(filter(None, [earlier.recap, _recap(earlier)]))
    if len(recap) > _LONGEST_RECAP:
        recap = f"…{recap[-_LONGEST_RECAP:]}"
    return events.Earlier(earlier.id, recap, thread)


def carrying_on(worker: WorkerState, toolkit: Toolkit, state: RunState) -> events.CarriedOn | None:
    """If not, the recap in its brief must do."""
    thread = state.earlier and state.earlier.thread
    if not thread or len(state.subtasks) > 1:
        return None
    tools, _ = toolkit.given_to(worker)
    if thread.conversation.call_ids and not tools:  # The API refuses calls without any tools.
        return None
    same = thread.preamble == _preamble_digest(worker, toolkit, state)
    return events.CarriedOn(worker.id, prompts.follow_up(worker.job, state), same)


def _thread_of(worker: WorkerState, state: RunState) -> events.Thread:
    # If it never got a word in, its notes have the earlier task, which it has yet to hear.
    news = [*worker.notes] if not worker.exchanges else []
    result = state.ended and state.ended.result
    if not result or result.answer != worker.claim:
        news.append(f"That ended as follows. {_ending(state)}")
    if undone := state.files.undone:
        news.append(prompts.undone(sorted(map(shown, undone))))
    return events.Thread(
        conversation=worker.conversation,
        results={
            call.id: call.result or _result_for(call, state) for call in worker.calls.values()
        },
        news=news,
        preamble=_preamble_digest(worker, Toolkit(state, {}), state),
        agent=worker.job.agent,
        seen=worker.seen,
        cached_at=worker.cached_at,
    )


def _result_for(call: OpenCall, state: RunState) -> str:
    if call.started_as not in (None, "read"):
        return _UNKNOWN.encode()
    return (_AWAITS if call.approval in state.approvals else _NOT_RUN).encode()


def _preamble_digest(worker: WorkerState, toolkit: Toolkit, state: RunState) -> str:
    preamble = prompts.preamble(worker, toolkit.given_to(worker)[0].values(), state)
    return hashlib.sha256(msgspec.json.encode([preamble.system, preamble.tools])).hexdigest()


def _recap(state: RunState) -> str:
    lines = [f"You were asked: {shorten(state.task, _LONGEST_TASK)}"]
    if state.attachments:
        lines.append(f"Attached: {one_line(', '.join(a.name for a in state.attachments), 1_000)}")
    for worker in state.plan if len(state.plan) > 1 else ():
        found = worker.outcome.answer if worker.outcome else digest(state, worker)
        lines.append(
            f"Result of {worker.id}: {shorten(found, _LONGEST_RESULTS // len(state.plan))}"
        )
    if changed := state.files.names:
        lines.append(f"Files changed: {one_line(', '.join(changed), 2_000)}")
    return "\n".join([*lines, _ending(state)])


def _ending(state: RunState) -> str:
    if not state.ended:
        return "It was interrupted, and gave no answer."
    result = state.ended.result
    if result.status in ("waiting", "cancelled", "failed"):
        return f"It stopped because {EXPLANATIONS[result.stop_reason]}."
    return f"The answer was: {shorten(result.answer, _LONGEST_ANSWER)}"
