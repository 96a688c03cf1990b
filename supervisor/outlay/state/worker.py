"""What is known of one worker: its part of the fold over a run's events."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from outlay import events
from outlay.guards.repeats import Repeats
from outlay.model.blocks import Block, attached_blocks, has_thinking, text_blocks, text_of
from outlay.model.request import Conversation
from outlay.spec.approvals import Decision
from outlay.spec.roles import REPORT_BLOCKED, CastAgent
from outlay.state.findings import Findings
from outlay.state.phases import Phase
from outlay.state.setbacks import LoopWatch, Setbacks
from outlay_protocol.attachments import Attachment, pictures_in
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.envelope import OUTCOME_UNKNOWN, Envelope, decode_envelope, failure
from outlay_protocol.messages import Effect

_ACTIVITIES = {
    "work": "thinking",
    "wrap_up": "wrapping up",
    "summary": "summarising",
    "proxied": "working",
    "proxied_wrap_up": "wrapping up",
}
_WAITS = {"room": "room to think", "model": "the model", "workspace": "another run"}
_NOT_RUN = failure("", "not_run", "This call was not run.", "Carry on without it.").encode()


class OpenCall(msgspec.Struct):
    """A tool call in the model's latest reply."""

    id: str
    tool: str
    arguments: str
    started_as: Effect | None = None
    fingerprint: str = ""
    processes_lost: int = 0
    """While it was being validated."""
    approval: str | None = None
    decision: Decision | None = None
    result: str | None = None
    failed: bool = False
    attachments: Sequence[Attachment] = ()

    def as_result(self) -> Block:
        content = self.result or _NOT_RUN
        block: Block = {"type": "tool_result", "tool_use_id": self.id, "content": content}
        if self.attachments:  # The API takes no picture in what is marked as an error.
            return block | {"content": text_blocks([content]) + attached_blocks(self.attachments)}
        return block | {"is_error": True} if self.failed or self.result is None else block


@dataclass(eq=False, slots=True)
class WorkerState:
    job: events.Job
    agent: CastAgent
    repeats: Repeats
    instructions: list[str]
    """All that a person has told it. These survive a summary."""
    notes: list[str]
    """What it has yet to be told."""
    attachments: Sequence[Attachment] = ()
    """They open each of its conversations."""
    carried_on: events.CarriedOn | None = None
    shown_earlier: Sequence[Attachment] = ()
    """Those in the conversation that it carries on, which go when that does."""
    fallback: str | None = None
    spent_on: dict[str, Amount] = field(default_factory=dict)
    """By model."""
    phase: Phase = Phase.HIRED
    brief: str | None = None
    inputs: str = ""
    conversation: Conversation = field(default_factory=Conversation)
    summary: str | None = None
    last_summary: str | None = None
    digested: bool = False
    """It has had to go on from a digest, with no summary."""
    calls: dict[str, OpenCall] = field(default_factory=dict)
    seen: dict[str, str] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    claim: str | None = None
    """What it offers as its finished work."""
    last_said: str = ""
    last_words: str | None = None
    """What it said when it was wrapped up, if it has done nothing since."""
    cut_at: int = 0
    """The highest `max_tokens` that its latest replies ran into, if they did."""
    cuts: int = 0
    """How many in a row did."""
    last_output: int = 0
    room_for_thinking: int = 0
    """The most output that its last reply could have hidden."""
    budget_told: int | None = None
    outage: str | None = None
    """Why it had to wait for the model, if no reply has come since."""
    cached_at: float = 0.0
    """When its last call began, in Unix time."""
    turns: int = 0
    exchanges: int = 0
    claims: int = 0
    summary_tried_in: int | None = None
    """The exchange after which a summary was asked for, if none came of it."""
    setbacks: Setbacks = field(default_factory=Setbacks)
    loops: LoopWatch = field(default_factory=LoopWatch)
    blocked_by: str | None = None
    """The arguments of its report that the environment keeps it from its goal."""
    cancel_asked: bool = False
    activity: str = "not started"
    """For display."""
    seconds: float = 0.0
    outcome: events.WorkerEnded | None = None
    _last_elapsed: float | None = None

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def model(self) -> str:
        return self.fallback or self.agent.model

    @property
    def is_program(self) -> bool:
        return self.agent.command is not None

    @property
    def was_cancelled(self) -> bool:
        return bool(self.outcome and self.outcome.stop_reason == "cancelled")

    @property
    def unanswered(self) -> list[OpenCall]:
        return [call for call in self.calls.values() if call.result is None]

    @property
    def verifier_name(self) -> str:
        """Named for the claim, so that a resume finds a verdict that was paid for."""
        return f"{self.id}/(verifier {self.claims})"

    def key_of(self, call: OpenCall) -> str:
        """Unique for good, which a server's own ids need not be."""
        return f"{self.exchanges}:{call.id}"

    def user_turn(self, texts: list[str]) -> list[Block]:
        """A result for every call of the last reply, in order, and then `texts`."""
        results = [call.as_result() for call in self.calls.values()]
        is_first = not (self.exchanges and self.conversation.messages)
        return results + (self.first_turn(texts) if is_first else text_blocks(texts))

    def first_turn(self, texts: list[str]) -> list[Block]:
        return attached_blocks(self.attachments) + text_blocks(texts)

    def carry_on(self, earlier: events.Earlier, event: events.CarriedOn) -> None:
        thread = earlier.thread
        assert thread
        old = thread.conversation.with_data_of(pictures_in(earlier.attachments))
        self.conversation = old if event.same_preamble else old.without_thinking()
        self.calls = {id_: OpenCall(id_, "", "{}", result=r) for id_, r in thread.results.items()}
        self.notes[:0] = [*thread.news, event.text]
        self.seen, self.cached_at, self.carried_on = dict(thread.seen), thread.cached_at, event
        shown = len(earlier.attachments) - thread.unseen
        self.shown_earlier, self.attachments = self.attachments[:shown], self.attachments[shown:]

    def tell(self, instruction: str) -> None:
        self.instructions.append(instruction)
        self.notes.append(instruction)
        self.repeats.forget()

    def reopen(self) -> None:
        if self.outcome and self.outcome.stop_reason == "stuck":
            self.loops = LoopWatch()
        # A second cancel may have come after the first had stopped it.
        self.cancel_asked &= not self.was_cancelled
        self.outcome, self.activity, self._last_elapsed = None, "queued", None
        self.setbacks, self.blocked_by = Setbacks(), None
        self.repeats.forget()

    def apply(self, event: events.WorkerEvent, call: events.ModelCalled | None) -> None:
        """The event must be legal. `call` is the model call that it begins or ends, if any."""
        if self.brief is not None and not self.outcome:
            self.seconds += event.elapsed - (self._last_elapsed or event.elapsed)
            self._last_elapsed = event.elapsed
        match event:
            case events.ModelCalled():
                self.turns = event.turn
                self.activity = _ACTIVITIES.get(event.purpose, self.activity)
            case events.ModelReplied() if call:
                self._replied(call, event)
            case events.ToolSeen() if self.is_program:
                self.findings.add_result(event.tool, event.result)
            case events.ProgramEnded():
                self._program_ended(event)
            case events.ToolStarted():
                self._started(self.calls[event.call_id], event)
            case events.ToolEnded():
                self._answered(self.calls[event.call_id], event)
            case events.Briefed() if self.brief is None:
                self.brief, self.inputs, self.activity = event.text, event.inputs, "queued"
                self._last_elapsed = event.elapsed
            case events.Briefed():
                self.notes.append(event.text)
                self.inputs = event.inputs
            case events.Noted():
                self._noted(event)
            case events.FellBack():
                self.fallback = event.model
            case events.Waiting():
                self.activity = f"waiting for {_WAITS.get(event.on, event.on)}"
                self.outage = event.reason or self.outage
            case events.Compacted():
                self._restarted(event)
            case events.WorkerKilled():
                self.setbacks.kills += not event.host_lost
                self.activity = "killed"
                if event.preparing in self.calls:
                    self.calls[event.preparing].processes_lost += 1
            case events.CancelAsked():
                self.cancel_asked = True
            case events.WorkerEnded():
                self.outcome, self.activity = event, event.stop_reason
                self.cancel_asked &= event.status not in ("cancelled", "completed")

    def _noted(self, event: events.Noted) -> None:
        if not (event.warned_of and event.text in self.notes):
            self.notes.append(event.text)
        if event.warned_of:
            self.setbacks.warned_of.add(event.warned_of)
        elif event.kind == "stuck":
            self.loops.warning_due = None
        elif event.kind == "rejected":
            self.setbacks.rejections += 1
            self.claim = None
            self.repeats.forget()

    def _restarted(self, event: events.Compacted) -> None:
        fruitless = event.reason == "history_refused" and self.conversation.exchanges == 1
        self.setbacks.fruitless_restarts = (self.setbacks.fruitless_restarts + 1) * fruitless
        changed = event.reason in ("tools_changed", "history_refused")
        self.conversation = Conversation() if changed else self.conversation.afresh()
        self.summary, self.calls = event.summary, {}
        self.digested |= event.summary != self.last_summary
        self.budget_told = self.summary_tried_in = None
        self.repeats.forget()  # It can no longer see the results that it was given.

    def _replied(self, hold: events.ModelCalled, event: events.ModelReplied) -> None:
        purpose, said = hold.purpose, text_of(event.content)
        if event.cost:
            self.spent_on[hold.model] = self.spent_on.get(hold.model, NOTHING) + event.cost
        if hold.is_proxied:
            if self.is_program and event.kept:  # If not, the call was a tool's.
                self._program_said(hold, said)
            return
        # An attempt that was cut off before any word came says nothing about the server.
        if purpose != "renewal" and (event.retryable or event.content or not event.error):
            self.outage = event.error if event.retryable else None
        if purpose == "summary":
            self.summary_tried_in, self.last_summary = self.exchanges, said
        if event.usage.prompt > event.usage.input:
            self.cached_at = hold.at
        if purpose == "wrap_up" and event.kept:
            # Outside the conversation, so that a resume carries on from before it.
            self.last_words = said
        if purpose != "work":
            return
        if said:
            self.findings.add_words("Said", said)
        if event.stop_reason == "max_tokens" and not event.error:  # A loop needs no more room.
            self.cut_at, self.cuts = max(self.cut_at, hold.max_tokens), self.cuts + 1
        self.setbacks.replied(event)
        if event.kept:
            self._extend_conversation(hold, event, said)

    def _program_said(self, hold: events.ModelCalled, said: str) -> None:
        self.exchanges += 1
        if said:
            self.findings.add_words("Said", said)
        if not hold.sub_agent:
            self.last_said = said or self.last_said
            self.last_words = said if hold.purpose == "proxied_wrap_up" else None

    def _program_ended(self, event: events.ProgramEnded) -> None:
        del self.notes[: len(event.sent)]
        self.claim = (
            (event.output or self.last_said or "It gave no output.") if event.succeeded else None
        )
        self.claims += event.succeeded
        self.exchanges += event.succeeded
        if event.output and event.output != self.last_said:
            self.findings.add_words("Printed", event.output)

    def _extend_conversation(
        self, hold: events.ModelCalled, event: events.ModelReplied, said: str
    ) -> None:
        self.last_output = event.usage.output or max(self.last_output, self.cut_at)
        self.cut_at = self.cuts = 0
        self.room_for_thinking = hold.max_tokens * has_thinking(event.content)
        if event.budget_told is not None:
            self.budget_told = event.budget_told
        user = self.user_turn(event.sent)
        self.conversation.append(user, event.content, event.usage, event.cost.tokens, hold.model)
        del self.notes[: event.notes_read]
        self.exchanges += 1
        self.calls = {
            b["id"]: OpenCall(b["id"], b["name"], msgspec.json.encode(b["input"]).decode())
            for b in event.content
            if b["type"] == "tool_use"
        }
        self.claim, self.last_words, self.last_said = None, None, said
        if not self.calls and self.agent.ends_by:
            self.setbacks.bad_submissions += 1
        elif not self.calls:
            self.claim = said
            self.claims += 1

    def _started(self, call: OpenCall, event: events.ToolStarted) -> None:
        if not call.started_as:  # A read runs again if its process was lost.
            changes = event.effect != "read"
            self.repeats.started(event.fingerprint, polls=event.polls, changes=changes)
        call.started_as, call.fingerprint = event.effect, event.fingerprint
        self.activity = event.tool

    def _answered(self, call: OpenCall, event: events.ToolEnded) -> None:
        envelope = decode_envelope(event.result)
        call.result, call.failed = event.result, envelope.status != "success"
        call.attachments = event.attachments
        self.seen |= event.seen
        retry_at = None if event.retry_after is None else event.elapsed + event.retry_after
        self.repeats.answered(call.tool, call.fingerprint, envelope, retry_at)
        if call.started_as not in (None, "read"):
            self.repeats.change_ended()
            if not event.watched and envelope.error_type == OUTCOME_UNKNOWN:
                self.repeats.forget()  # It was interrupted, and may well need doing again.
        found = substance(envelope)
        if event.watched:
            arguments = msgspec.json.decode(call.arguments)
            shown = found
            if event.attachments:  # Two pictures may differ, though what is said of them doesn't.
                shown += hashlib.sha256(events.encode(event.attachments)).hexdigest()
            self.loops.observe(call.tool, arguments, shown, call.failed, self.exchanges)
        if call.tool == REPORT_BLOCKED and not call.failed:
            self.blocked_by = call.arguments
        if call.tool != self.agent.ends_by:
            if envelope.status != "duplicate_call_blocked":
                self.findings.add_result(envelope.query_summary, found)
        elif call.failed:
            self.setbacks.bad_submissions += 1
        else:
            self.claim = call.arguments


def substance(envelope: Envelope) -> str:
    """What a result says, without the fields that every result has."""
    data = msgspec.json.decode(envelope.data)
    text = data if isinstance(data, str) else bytes(envelope.data).decode()
    if envelope.status == "success":
        return text
    problem = (
        f"{envelope.error_type or envelope.status}: {envelope.error_message or envelope.errors}"
    )
    return problem if data is None else f"{problem}\n{text}"
