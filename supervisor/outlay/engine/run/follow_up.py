"""Carries a conversation from one run into the next."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import msgspec

from outlay import events
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.worker import prompts
from outlay.engine.worker.toolkit import Toolkit
from outlay.model.blocks import size_of_attachments
from outlay.spec.settings import Options
from outlay.state.changed_files import shown
from outlay.state.digest import digest
from outlay.state.run import RunState
from outlay.state.worker import OpenCall, WorkerState
from outlay_protocol.attachments import Attachment, pictures_in
from outlay_protocol.envelope import OUTCOME_UNKNOWN, failure
from outlay_protocol.text import one_line, shorten
from outlay_workers.media.limits import MOST_PICTURE_BYTES, MOST_PICTURES, MOST_TEXT_BYTES

_ABOUT_ONE_TASK = {"plan", "plan_only", "review_plan", "checks", "output"}
_LONGEST_RECAP, _LONGEST_TASK, _LONGEST_ANSWER, _LONGEST_RESULTS = 32_000, 8_000, 8_000, 12_000
_LONGEST_DEEDS, _LONGEST_OLD_NEWS, _MOST_NEWS = 3_000, 1_000, 10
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


def left_by(state: RunState) -> events.Earlier:
    lone = state.plan[0] if len(state.plan) == 1 else None
    has_dropped_some = lone and lone.summary is not None
    attachments = _latest(lone.attachments if lone and has_dropped_some else state.attachments)
    thread = _thread_of(lone, state, attachments) if lone and lone.conversation.messages else None
    recap = "\n\n".join(filter(None, [state.recap, _recap(state)]))
    if len(recap) > _LONGEST_RECAP:
        recap = f"…{recap[-_LONGEST_RECAP:]}"
    return events.Earlier(state.id, recap, attachments, lone.job.agent if lone else None, thread)


def losses(state: RunState) -> Iterator[str]:
    """What a follow-up has had to forget."""
    for worker in (w for w in state.plan if w.carried_on and w.summary is not None):
        assert state.earlier
        if worker.digested:
            yield (
                "It went on from an excerpt of the conversation, for want of money or room. Run"
                f" {state.earlier.run_id} has the whole, and can be followed again."
            )
        if names := one_line(", ".join(each.name for each in worker.shown_earlier), 300):
            yield f"The conversation was shortened, so attach these again if need be: {names}"


def carrying_on(worker: WorkerState, toolkit: Toolkit, state: RunState) -> events.CarriedOn | None:
    """If not, the recap in its brief must do."""
    thread = state.earlier and state.earlier.thread
    if not thread or len(state.subtasks) > 1 or worker.is_program:
        return None
    tools, _ = toolkit.given_to(worker)
    if thread.conversation.call_ids and not tools:  # The API refuses calls without any tools.
        return None
    same = thread.preamble == _preamble_digest(worker, toolkit, state)
    return events.CarriedOn(worker.id, prompts.follow_up(worker.job, state), same)


def _latest(attachments: Sequence[Attachment]) -> list[Attachment]:
    """As many as one run may have."""
    kept, count, size, text = list[Attachment](), 0, 0, 0
    for each in reversed(attachments):
        pictures = pictures_in([each])
        count, size = count + len(pictures), size + sum(len(p.data) for p in pictures)
        text += size_of_attachments([each]).text
        if count > MOST_PICTURES or size > MOST_PICTURE_BYTES or text > MOST_TEXT_BYTES:
            break
        kept.insert(0, each)
    return kept


def _thread_of(
    worker: WorkerState, state: RunState, attachments: list[Attachment]
) -> events.Thread:
    news = [note for note in worker.notes if note in worker.instructions]
    if not worker.exchanges:  # It never got a word in, so its task has yet to be heard.
        task = worker.carried_on and worker.carried_on.text
        news = [
            n if n == task else shorten(n, _LONGEST_OLD_NEWS) for n in worker.notes[-_MOST_NEWS:]
        ]
    result = state.ended and state.ended.result
    if repairs := _deeds(state, _repairers(state)):
        news.append(f"Another worker then took it up. {repairs}")
    if not result or result.answer != worker.claim:
        news.append(f"That ended as follows. {_ending(state)}")
    if undone := state.files.undone:
        news.append(prompts.undone(sorted(map(shown, undone))))
    return events.Thread(
        conversation=worker.conversation.without_data_of(pictures_in(attachments)),
        unseen=0 if worker.exchanges else min(len(worker.attachments), len(attachments)),
        results={
            call.id: call.result or _result_for(call, state) for call in worker.calls.values()
        },
        news=news,
        preamble=_preamble_digest(worker, Toolkit(state, {}), state),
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
    task, half = state.task, _LONGEST_TASK // 2
    lines = [f"You were asked: {f'{task[:half]}…{task[-half:]}' if task[2 * half :] else task}"]
    if attached := ", ".join(each.name for each in state.started.attachments):
        lines.append(f"Attached: {one_line(attached, 1_000)}")
    lines += [shorten(each, _LONGEST_OLD_NEWS) for each in state.instructions]
    for worker in state.plan if len(state.plan) > 1 else ():
        found = worker.outcome.answer if worker.outcome else digest(state, worker)
        lines.append(
            f"Result of {worker.id}: {shorten(found, _LONGEST_RESULTS // len(state.plan))}"
        )
    if state.has_acted:
        lines.append(_deeds(state, [*state.plan * (len(state.plan) == 1), *_repairers(state)]))
    if changed := state.files.names:
        lines.append(f"Files changed: {one_line(', '.join(changed), 2_000)}")
    return "\n".join(filter(None, [*lines, _ending(state)]))


def _repairers(state: RunState) -> list[WorkerState]:
    others = (worker for worker in state.children(None) if worker.id not in state.subtasks)
    return [worker for worker in others if worker.agent.reach == "all"]


def _deeds(state: RunState, workers: list[WorkerState]) -> str:
    done = "\n".join(filter(None, (digest(state, each, _LONGEST_DEEDS) for each in workers)))
    return done and f"What was done:\n{done}"


def _ending(state: RunState) -> str:
    if not state.ended:
        return "It was interrupted, and gave no answer."
    result = state.ended.result
    if result.status in ("waiting", "parked", "cancelled", "failed"):
        return f"It stopped because {EXPLANATIONS[result.stop_reason]}."
    return f"The answer was: {shorten(result.answer, _LONGEST_ANSWER)}"
