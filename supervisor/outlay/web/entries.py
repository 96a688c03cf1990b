"""A run's events, cut down to what the page draws. Money is in nano-dollars.

Each event is translated on its own, so following a run needs no state on the server.
Text is as it was written: the page spells out control characters as it draws them.
"""

import json
from collections.abc import Iterator
from typing import Literal

import msgspec

from outlay import events
from outlay.engine.books.stops import EXPLANATIONS
from outlay.model.blocks import text_of
from outlay.spec.approvals import Decision
from outlay.state.run import INSTRUCTION
from outlay.state.worker import substance
from outlay.telemetry.providers import trace_link
from outlay.web import markdown
from outlay_protocol.budget import Amount
from outlay_protocol.envelope import decode_envelope
from outlay_protocol.result import Shortfall, Status, StopReason

LONGEST_EXCERPT = 2_000

NoteKind = Literal["killed", "warning", "passed", "person", "server", "summary"]


class Entry(msgspec.Struct, tag=str.lower, omit_defaults=True):
    time: float
    """The run's running time."""


class Began(Entry):
    task: str
    trace_url: str
    follows: str | None
    attachments: list[str]
    outside: bool
    """It is an outside program's, and so can't be steered, resumed or followed."""


class Budgeted(Entry):
    """The run starts or resumes, with these totals."""

    limit: Amount
    seconds: float
    reopened: list[str]
    model: str
    """The workers' usual one."""


class Finished(Entry):
    status: Status
    stop_reason: StopReason
    because: str
    answer: str
    markdown: list[markdown.Node | str]
    error: str
    verified: bool | None
    changed_files: list[str]
    warnings: list[str]
    unfinished: list[str]
    shortfall: Shortfall | None
    parked: bool


class Replaced(Entry):
    workers: list[str]


class Reopened(Entry):
    workers: list[str]


class Noted(Entry):
    worker: str | None
    kind: NoteKind
    text: str


class Instructed(Entry):
    worker: str | None
    text: str


class WorkerEntry(Entry):
    worker: str


class Joined(WorkerEntry):
    own: bool
    """One of Outlay's own, such as a planner: neither a subtask nor a delegated child."""
    goal: str
    parent: str | None
    after: list[str]
    agent: str | None


class Moved(WorkerEntry):
    kind: Literal["allocated", "borrowed", "reclaimed"]
    amount: Amount
    to_pool: bool = False


class Waited(WorkerEntry):
    on: str
    reason: str


class Called(WorkerEntry):
    hold: int
    turn: int
    purpose: events.Purpose
    model: str
    held: int


class ToolCall(msgspec.Struct):
    id: str
    tool: str
    arguments: str


class Replied(WorkerEntry):
    hold: int
    cost: Amount
    unconfirmed: int
    said: str
    calls: list[ToolCall]
    error: str
    retryable: bool
    heard: list[str]
    """The instructions that its request carried."""


class Held(WorkerEntry):
    """Money for the calls of paid tools."""

    hold: int
    tools: list[str]
    held: int


class Paid(WorkerEntry):
    hold: int
    cost: Amount
    unconfirmed: int


class Started(WorkerEntry):
    call: str
    counted: bool


class Answered(WorkerEntry):
    call: str
    problem: str | None
    result: str
    attachments: list[str]
    counted: bool = False
    """For an outside program's call, which is never seen to start."""


class Ended(WorkerEntry):
    status: Status
    stop_reason: StopReason
    because: str
    answer: str
    error: str
    needed: int
    """What its next call would have held, if a limit stopped it."""


AnyEntry = (
    Began
    | Budgeted
    | Finished
    | Replaced
    | Reopened
    | Noted
    | Instructed
    | Joined
    | Moved
    | Waited
    | Called
    | Replied
    | Held
    | Paid
    | Started
    | Answered
    | Ended
)


def entries_of(event: events.AnyEvent) -> Iterator[AnyEntry]:
    time = event.elapsed
    match event:
        case events.RunStarted():
            attached = [each.name for each in event.attachments]
            trace, outside = trace_link(event.trace_id), event.settings.account
            yield Began(time, event.task, trace, event.follows, attached, outside)
            yield _budgeted(event, [])
        case events.RunResumed():
            yield _budgeted(event, event.reopened)
        case events.RunEnded(result=result):
            yield Finished(
                time,
                result.status,
                result.stop_reason,
                EXPLANATIONS[result.stop_reason],
                result.answer,
                markdown.parsed(result.answer),
                _excerpt(result.error),
                result.verified,
                result.changed_files,
                result.warnings,
                result.unfinished,
                result.shortfall,
                event.parked,
            )
        case events.Steered():
            yield Instructed(time, event.worker, _excerpt(event.text))
        case events.Planned():
            yield Replaced(time, event.replaces)
            yield from (_joined(time, job) for job in event.subtasks)
            if event.dropped:
                text = f"No plan, so one worker takes the whole task. {event.dropped}"
                yield Noted(time, None, "warning", _excerpt(text))
        case events.Reopened():
            yield Reopened(time, event.workers)
        case events.Hired():
            yield _joined(time, event.job, own=not event.job.call_id)
        case events.Allocated():
            yield Moved(time, event.worker, "allocated", event.amount)
        case events.Borrowed():
            yield Moved(time, event.worker, "borrowed", event.amount)
        case events.Reclaimed():
            yield Moved(time, event.worker, "reclaimed", event.amount, event.to_pool)
        case events.Waiting():
            yield Waited(time, event.worker, event.on, _excerpt(event.reason))
        case events.ModelCalled():
            held = event.held.nano_usd
            yield Called(
                time, event.worker, event.seq, event.turn, event.purpose, event.model, held
            )
        case events.ModelReplied():
            yield _replied(event)
        case events.FeeHeld():
            yield Held(time, event.worker, event.seq, event.tools, event.held.nano_usd)
        case events.FeePaid():
            yield Paid(time, event.worker, event.hold, event.cost, event.unconfirmed)
        case events.ToolStarted():
            yield Started(time, event.worker, event.call_id, event.counted)
        case events.ToolEnded():
            yield _answered(event)
        case events.ToolSeen():
            problem = "error" if event.failed else None
            yield Answered(
                time, event.worker, event.call_id, problem, event.result, [], event.counted
            )
        case events.WorkerEnded():
            yield Ended(
                time,
                event.worker,
                event.status,
                event.stop_reason,
                EXPLANATIONS[event.stop_reason],
                _excerpt(event.answer),
                _excerpt(event.error),
                event.needed.nano_usd if event.needed else 0,
            )
        case _ if note := _noted(event):
            yield msgspec.structs.replace(note, text=_excerpt(note.text))


def _noted(event: events.AnyEvent) -> Noted | None:
    time = event.elapsed
    match event:
        case events.WorkerKilled():
            return Noted(time, event.worker, "killed", f"Killed, because {event.reason}")
        case events.Noted(kind="stuck"):
            return Noted(time, event.worker, "warning", "Going in circles, and warned")
        case events.Compacted():
            return Noted(time, event.worker, "summary", "Carries on from a summary")
        case events.FellBack():
            cause = "is not answering" if event.reason == "outage" else "costs too much"
            text = f"Falls back to {event.model}, because its model {cause}"
            return Noted(time, event.worker, "warning", text)
        case events.CancelAsked():
            return Noted(time, event.worker, "person", "A person cancelled this worker")
        case events.ApprovalRequested(request=request):
            return Noted(time, event.worker, "person", f"Asks to call {request.tool}")
        case events.ApprovalDecided():
            return Noted(time, event.worker, *_decided(event.decision))
        case events.Checked(passed=bool(passed)):
            subject = f"{event.by}: {'the work' if event.subject else 'the answer'}"
            if passed:
                return Noted(time, event.subject, "passed", f"{subject} passes")
            return Noted(time, event.subject, "warning", f"{subject} fails: {event.reason}")
        case events.Checked():
            return Noted(time, event.subject, "warning", f"No verdict. {event.reason}")
        case events.Alert():
            return Noted(time, None, "warning", event.message)
    return None


def _decided(decision: Decision) -> tuple[NoteKind, str]:
    if decision.outcome == "expired":
        return "warning", "Expired: nobody answered in time, so the call was not made"
    if decision.outcome == "withdrawn":
        return "server", f"Request withdrawn. {decision.reason}"
    verdict = "Approved" if decision.approved else "Denied"
    if decision.approved and decision.arguments is not None:
        verdict += f" with the arguments {json.dumps(decision.arguments)}"
    return "person", f"{verdict}: {decision.reason}" if decision.reason else verdict


def _budgeted(event: events.RunStarted | events.RunResumed, reopened: list[str]) -> Budgeted:
    limits, model = events.limits_in(event), event.settings.usual_worker_model
    return Budgeted(event.elapsed, limits.amount, limits.seconds, reopened, model)


def _joined(time: float, job: events.Job, *, own: bool = False) -> Joined:
    return Joined(time, job.id, own, _excerpt(job.goal), job.parent, job.after, job.agent)


def _replied(event: events.ModelReplied) -> Replied:
    calls = [
        ToolCall(
            block["id"],
            _excerpt(block["name"]),
            _excerpt(msgspec.json.format(msgspec.json.encode(block["input"]), indent=0).decode()),
        )
        for block in event.content
        if event.kept and block["type"] == "tool_use"
    ]
    told = (text for text in event.sent if text.startswith(INSTRUCTION))
    return Replied(
        event.elapsed,
        event.worker,
        event.hold,
        event.cost,
        event.unconfirmed,
        _excerpt(text_of(event.content)),
        calls,
        _excerpt(event.error),
        event.retryable,
        [_excerpt(text.removeprefix(INSTRUCTION)) for text in told],
    )


def _answered(event: events.ToolEnded) -> Answered:
    envelope = decode_envelope(event.result)
    problem = None if envelope.status == "success" else envelope.error_type or envelope.status
    result = _excerpt(substance(envelope))
    attached = [each.name for each in event.attachments]
    return Answered(event.elapsed, event.worker, event.call_id, problem, result, attached)


def _excerpt(text: str | None) -> str:
    text = text or ""
    rest = len(text) - LONGEST_EXCERPT
    return text[:LONGEST_EXCERPT] + (f"\n… and {rest:,} more characters" * (rest > 0))
