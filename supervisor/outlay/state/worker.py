"""What is known of one worker: its part of the fold over a run's events."""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from outlay import events
from outlay.model.request import Block, Conversation, has_thinking, text_blocks, text_of
from outlay.spec.approvals import Decision
from outlay_protocol.envelope import Envelope, decode_envelope, failure
from outlay_protocol.messages import Effect
from outlay_protocol.text import one_line, shorten

SUBMIT_TOOLS = {"planner": "submit_plan", "verifier": "submit_verdict"}

_ACTIVITIES = {"work": "thinking", "wrap_up": "wrapping up", "summary": "summarising"}
_WAITS = {"room": "room to think", "model": "the model"}
_FINDINGS_KEPT = 40
_LONGEST_FINDING = 500
_NOT_RUN = failure("", "not_run", "This call was not run.", "Carry on without it.").encode()


@dataclass(slots=True)
class OpenCall:
    """A tool call in the model's latest reply."""

    id: str
    tool: str
    arguments: str
    started_as: Effect | None = None
    approval: str | None = None
    decision: Decision | None = None
    result: str | None = None
    failed: bool = False


@dataclass(eq=False)
class WorkerState:
    job: events.Job
    instructions: list[str]
    """All that a person has told it. These survive a summary."""
    notes: list[str]
    """What it has yet to be told."""
    brief: str | None = None
    inputs: str = ""
    conversation: Conversation = field(default_factory=Conversation)
    summary: str | None = None
    calls: dict[str, OpenCall] = field(default_factory=dict)
    seen: dict[str, str] = field(default_factory=dict)
    findings: deque[str] = field(default_factory=lambda: deque(maxlen=_FINDINGS_KEPT))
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
    rejections: int = 0
    bad_submissions: int = 0
    kills: int = 0
    activity: str = "not started"
    seconds: float = 0.0
    outcome: events.WorkerEnded | None = None
    open_hold: events.ModelCalled | None = None
    _last_elapsed: float | None = None

    @property
    def id(self) -> str:
        return self.job.id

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
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": call.result or _NOT_RUN}
            | ({"is_error": True} if call.failed or call.result is None else {})
            for call in self.calls.values()
        ]
        return results + text_blocks(texts)

    def tell(self, instruction: str) -> None:
        self.instructions.append(instruction)
        self.notes.append(instruction)

    def reopen(self) -> None:
        self.outcome, self.activity, self._last_elapsed = None, "queued", None
        self.kills = self.bad_submissions = self.rejections = 0

    def apply(self, event: events.WorkerEvent) -> None:
        if self.brief is not None and not self.outcome:
            self.seconds += event.elapsed - (self._last_elapsed or event.elapsed)
            self._last_elapsed = event.elapsed
        match event:
            case events.ModelCalled():
                self.open_hold, self.turns = event, event.turn
                self.activity = _ACTIVITIES.get(event.purpose, self.activity)
            case events.ModelReplied():
                self._replied(event)
            case events.ToolStarted():
                self.calls[event.call_id].started_as = event.effect
                self.activity = event.tool
            case events.ToolEnded():
                self._answered(self.calls[event.call_id], event)
            case events.Briefed() if self.brief is None:
                self.brief, self.inputs, self.activity = event.text, event.inputs, "queued"
                self._last_elapsed = event.elapsed
            case events.Briefed():
                self.notes.append(event.text)
                self.inputs = event.inputs
            case events.Noted():
                self.notes.append(event.text)
                if event.kind == "rejected":
                    self.rejections += 1
                    self.claim = None
            case events.Waiting():
                self.activity = f"waiting for {_WAITS.get(event.on, event.on)}"
                self.outage = event.reason or self.outage
            case events.Compacted():
                changed = event.reason in ("tools_changed", "history_refused")
                self.conversation = Conversation() if changed else self.conversation.afresh()
                self.summary, self.calls, self.budget_told = event.summary, {}, None
                self.notes = [note for note in self.notes if note not in self.instructions]
            case events.WorkerKilled():
                self.kills += not event.host_lost
                self.activity = "killed"
            case events.WorkerEnded():
                self.outcome, self.activity = event, event.stop_reason

    def _replied(self, event: events.ModelReplied) -> None:
        assert self.open_hold
        hold, self.open_hold = self.open_hold, None
        purpose, said = hold.purpose, text_of(event.content)
        if purpose != "renewal":
            self.outage = event.error if event.retryable else None
        if event.usage.prompt > event.usage.input:
            self.cached_at = hold.at
        if purpose == "wrap_up" and event.kept:
            # Outside the conversation, so that a resume carries on from before it.
            self.last_words = said
        if purpose != "work":
            return
        if said:
            self.findings.append(f"Said: {shorten(said, 4 * _LONGEST_FINDING)}")
        if event.stop_reason == "max_tokens" and not event.error:  # A loop needs no more room.
            self.cut_at, self.cuts = max(self.cut_at, hold.max_tokens), self.cuts + 1
        if not event.kept:
            return
        self.last_output = event.usage.output or max(self.last_output, self.cut_at)
        self.cut_at = self.cuts = 0
        self.room_for_thinking = hold.max_tokens * has_thinking(event.content)
        if event.budget_told is not None:
            self.budget_told = event.budget_told
        user = self.user_turn(event.sent)
        self.conversation.append(user, event.content, event.usage, event.cost.tokens)
        del self.notes[: event.notes_read]
        self.exchanges += 1
        self.calls = {
            b["id"]: OpenCall(b["id"], b["name"], msgspec.json.encode(b["input"]).decode())
            for b in event.content
            if b["type"] == "tool_use"
        }
        self.claim, self.last_words, self.last_said = None, None, said
        if not self.calls and self.job.role in SUBMIT_TOOLS:
            self.bad_submissions += 1
        elif not self.calls:
            self.claim = said
            self.claims += 1

    def _answered(self, call: OpenCall, event: events.ToolEnded) -> None:
        envelope = decode_envelope(event.result)
        call.result, call.failed = event.result, envelope.status != "success"
        self.seen |= event.seen
        if call.tool != SUBMIT_TOOLS.get(self.job.role):
            if envelope.status != "duplicate_call_blocked":
                found = one_line(substance(envelope), _LONGEST_FINDING)
                self.findings.append(f"{envelope.query_summary} -> {found}")
        elif call.failed:
            self.bad_submissions += 1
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
