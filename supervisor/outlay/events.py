"""Every fact about a run. The journal stores these as JSON, so they are a stored format:
a field may be added with a default, but renaming or removing one needs a migration.
"""

import re
import stat
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from outlay.model.request import Conversation
from outlay.money.prices import Usage
from outlay.spec import format_1
from outlay.spec.approvals import ApprovalRequest, Decision
from outlay.spec.roles import Role
from outlay.spec.settings import Settings
from outlay_protocol.attachments import Attachment
from outlay_protocol.budget import Amount, Budget, Limits
from outlay_protocol.messages import Effect, FileChange, ToolSpec
from outlay_protocol.result import Result, Status, StopReason

Purpose = Literal["work", "wrap_up", "summary", "renewal", "probe", "proxied", "proxied_wrap_up"]
"""A `renewal` keeps the cache alive, and a `probe` sees if an outage is over. A `proxied` call is
an outside program's, or a tool's.
"""
Flaw = Literal["length", "repetition"]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Event(msgspec.Struct, kw_only=True, tag=_snake_case):
    seq: int = 0
    """Its place in the run, from 1."""
    at: float = 0.0
    """Unix time."""
    elapsed: float = 0.0
    """The run's running time so far."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Thread(msgspec.Struct, frozen=True, kw_only=True):
    """One worker's conversation, for another to carry on."""

    conversation: Conversation
    """Its pictures are in `Earlier.attachments`, and only their places are here."""
    unseen: int
    """How many of the last of those attachments it has yet to be shown."""
    results: dict[str, str]
    """For the calls in its last reply, by id."""
    news: list[str]
    """What has happened since, that it doesn't show."""
    preamble: str
    """A digest of the system prompt and tools under which it was written."""
    seen: dict[str, str]
    cached_at: float


class Earlier(msgspec.Struct, frozen=True):
    """All that a follow-up needs of the run that it follows, which may since have been pruned."""

    run_id: str
    recap: str
    """The tasks, results and changes so far."""
    attachments: list[Attachment]
    agent: str | None
    thread: Thread | None


class RunStarted(Event):
    run_id: str
    task: str
    tenant: str
    budget: Budget
    settings: Settings
    tools: list[ToolSpec]
    trace_id: str
    span_id: str
    limits: Limits | None = None
    attachments: list[Attachment] = []
    earlier: Earlier | None = None

    @property
    def follows(self) -> str | None:
        return self.earlier.run_id if self.earlier else None


class RunResumed(Event):
    budget: Budget
    settings: Settings
    tools: list[ToolSpec]
    changed_tools: list[str]
    reopened: list[str]
    """Workers that had stopped, and now carry on."""
    new_round: bool
    """The answer is to be written and verified afresh."""
    limits: Limits | None = None


def limits_in(event: RunStarted | RunResumed) -> Limits:
    return event.limits or format_1.limits_of(event.budget)


class RunEnded(Event):
    result: Result
    parked: bool = False
    """Its supervisor shut down, and will resume it when it starts again."""


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What one worker is for."""

    id: str
    role: Role
    goal: str
    parent: str | None = None
    weight: float = 1.0
    after: list[str] = []
    done_when: str | None = None
    tools: list[str] | None = None
    agent: str | None = None
    call_id: str | None = None
    """The parent's `delegate` call that it answers."""
    judges: dict[str, int] = {}
    """For a verifier of subtasks, which of each one's claims it looks at."""


class Planned(Event):
    subtasks: list[Job]
    replaces: list[str] = []
    notes: str = ""
    dropped: str | None = None
    """Why one worker has the whole task, though a planner was asked."""


class Reopened(Event):
    """Workers that had stopped carry on, with what the others have left."""

    workers: list[str]


class Hired(Event):
    """A worker that is no subtask: a planner, closer, verifier, repairer or delegated child."""

    job: Job


class Steered(Event):
    text: str
    worker: str | None


class Checked(Event):
    """A code check or a verifier has judged a claim."""

    by: str
    subject: str | None
    """The subtask, or None for the final answer."""
    passed: bool | None
    reason: str


class Surveyed(Event):
    """What workers are told of the workspace, found before anything is spent."""

    sandboxed: bool
    conventions: str = ""
    """From its AGENTS.md. It is in the system prompt, and so may not change during the run."""


class Tried(Event):
    """A check command has been run before the work."""

    command: str
    outcome: str
    output: str


class Version(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A file, link or folder as it once was. Its content is in the snapshots, not here."""

    mode: int
    """As `stat` gives it: the type and the permissions."""
    id: str = ""
    """Git's name for the content. A link's content is its target."""
    size: int = 0
    kept: bool = True
    """False for content that was too large to store, or secret, and for an environment's folder."""

    @property
    def substance(self) -> tuple[int, str]:
        return stat.S_IFMT(self.mode), self.id


class Change(msgspec.Struct, frozen=True, gc=False):
    """None means that there is nothing at the path."""

    path: str
    """Relative to the workspace. A byte that isn't UTF-8 is a NUL and two hex digits."""
    before: Version | None
    after: Version | None


class Changed(Event):
    """Snapshots show what a command, a check or a user's tool did to the workspace."""

    changes: list[Change]
    workers: list[str]
    """Those that had such a call under way."""


class ChangedForGood(Event):
    """An outside program has changed or deleted these, which are too secret or large to store."""

    paths: list[str]


class Undone(Event):
    """These paths are as they were before the run."""

    paths: list[str]


class Uncovered(Event):
    """The workspace can't be snapshotted, so sandboxed commands may only read it."""

    reason: str


class Alert(Event):
    scope: Literal["run", "tenant"]
    level: Literal["warning", "exhausted"]
    message: str


class WorkerEvent(Event):
    worker: str
    """Also the name of its account in the ledger."""


class Allocated(WorkerEvent):
    amount: Amount


class Borrowed(WorkerEvent):
    amount: Amount


class Reclaimed(WorkerEvent):
    amount: Amount
    to_pool: bool = False


class Briefed(WorkerEvent):
    """The worker's first message, or news that the results it was given have changed."""

    text: str
    inputs: str = ""
    """A digest of those results."""


class CarriedOn(WorkerEvent):
    """The worker takes up the earlier run's conversation, with this in place of its brief."""

    text: str
    same_preamble: bool


class FellBack(WorkerEvent):
    """The worker goes on with another model."""

    model: str
    reason: Literal["outage", "money"]


class Noted(WorkerEvent):
    """Something that the worker will be told on its next turn."""

    text: str
    kind: Literal["nudge", "stuck", "rejected"]
    warned_of: Flaw | None = None
    """Another reply with this flaw will stop it."""


class CancelAsked(WorkerEvent):
    """A person has asked for this worker to be stopped."""


class Waiting(WorkerEvent):
    on: Literal["budget", "room", "tenant", "child", "person", "host", "model", "workspace"]
    """`room` is for other calls' holds to end, `model` for an outage to, and `workspace` for
    another run's command to."""
    reason: str | None = None


class ModelCalled(WorkerEvent):
    """One attempt is about to leave. Its `seq` names the hold."""

    turn: int
    purpose: Purpose
    model: str
    max_tokens: int
    held: Amount
    reserved: str | None = None
    """The name under which the tenant's cap had set the money aside."""
    sub_agent: tuple[str, ...] = ()
    """Which of a program's sub-agents made it, after any that started that one."""

    @property
    def is_proxied(self) -> bool:
        return self.purpose in ("proxied", "proxied_wrap_up")


class ModelReplied(WorkerEvent):
    """The attempt is over, however it went, and its hold is settled."""

    hold: int
    cost: Amount
    unconfirmed: int = 0
    """The nano-dollars of `cost` that are a worst case."""
    usage: Usage = Usage()
    stop_reason: str | None = None
    response_id: str | None = None
    request_id: str | None = None
    error: str | None = None
    retryable: bool = False
    content: list[dict[str, Any]] = []
    """As much as came, even if it was cut off."""
    kept: bool = False
    """The reply was usable, and takes effect."""
    sent: list[str] = []
    """The text that followed the tool results in the request."""
    notes_read: int = 0
    budget_told: int | None = None
    """If the request said what budget is left, how many of the thresholds had been passed."""
    last_call: bool = False
    """The request told the worker that it was out of time or money, and must submit."""

    @property
    def why_unconfirmed(self) -> str:
        return self.error or "The server's token counts are missing, or can't be true."


class FeeHeld(WorkerEvent):
    """Calls of paid tools are about to start. Its `seq` names the hold."""

    tools: list[str]
    held: Amount
    reserved: str | None = None


class FeePaid(WorkerEvent):
    hold: int
    cost: Amount
    unconfirmed: int = 0
    """The nano-dollars of `cost` that are for calls which never said what they cost."""


Held = ModelCalled | FeeHeld
Settled = ModelReplied | FeePaid


class Compacted(WorkerEvent):
    """The worker carries on in a fresh conversation."""

    summary: str
    reason: Literal["context", "cost", "budget", "too_long", "history_refused", "tools_changed"]


class ToolStarted(WorkerEvent):
    call_id: str
    tool: str
    effect: Effect
    counted: bool
    """It uses up one of the budget's tool calls."""
    change: FileChange | None = None
    """Only in runs of format 1, which kept the contents here."""
    fingerprint: str = ""
    """Equal for calls that mean the same."""
    polls: bool = False
    """Its tool may be called again and again, to wait for something."""
    planned: list[Change] = []
    """What a file tool is about to do: the folders that it makes, and then the file."""


class ToolEnded(WorkerEvent):
    """A call has its result. One that was refused never started."""

    call_id: str
    tool: str
    result: str
    seen: dict[str, str] = {}
    watched: bool = False
    """It counts as a sign of progress, or of being stuck."""
    retry_after: float | None = None
    """If it failed in a way that may pass, the seconds to wait before it runs again."""
    attachments: list[Attachment] = []
    traceback: str | None = None


class ToolSeen(WorkerEvent):
    """An outside program has run one of its own tools, and is sending the result to the model."""

    call_id: str
    tool: str
    result: str
    """Its start."""
    failed: bool
    counted: bool = False
    """It uses up one of the budget's tool calls."""


class ProgramEnded(WorkerEvent):
    """An outside program has exited, or has been killed."""

    status: int
    output: str
    succeeded: bool
    """It was neither stopped nor failed, so `output` is its claim."""
    sent: list[str]
    """The notes that it was started with."""


class ApprovalRequested(WorkerEvent):
    call_id: str
    request: ApprovalRequest
    subject: str


class ApprovalDecided(WorkerEvent):
    approval: str
    decision: Decision


class WorkerKilled(WorkerEvent):
    reason: str
    host_lost: bool = False
    """Then it doesn't count as one of the worker's restarts."""
    preparing: str | None = None
    """The call that it was validating, if none was running."""


class WorkerEnded(WorkerEvent):
    status: Status
    stop_reason: StopReason
    answer: str
    error: str | None = None
    needed: Amount | None = None
    """What its next call would have taken, if a limit stopped it."""


AnyEvent = (
    RunStarted
    | RunResumed
    | RunEnded
    | Planned
    | Reopened
    | Hired
    | Steered
    | Checked
    | Surveyed
    | Tried
    | Changed
    | ChangedForGood
    | Undone
    | Uncovered
    | Alert
    | Allocated
    | Borrowed
    | Reclaimed
    | Briefed
    | CarriedOn
    | FellBack
    | Noted
    | CancelAsked
    | Waiting
    | ModelCalled
    | ModelReplied
    | FeeHeld
    | FeePaid
    | Compacted
    | ToolStarted
    | ToolEnded
    | ToolSeen
    | ProgramEnded
    | ApprovalRequested
    | ApprovalDecided
    | WorkerKilled
    | WorkerEnded
)

encode = msgspec.json.Encoder().encode
decode: Callable[[bytes], AnyEvent] = msgspec.json.Decoder(AnyEvent).decode
