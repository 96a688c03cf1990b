"""The messages between a supervisor and a process that runs tools for its workers.

    supervisor                  process
                       <-   Ready           once, when its tools are loaded
    Assign             ->
                       <-   Ready
    Prepare(calls)     ->                   a batch of the calls that the model has made
                       <-   Prepared        each validated and described, with no effect
    Proceed(call_ids)  ->                   those that may run, now on record as started
                       <-   Finished        for each of those
    Dismiss            ->                   await the next Assign

After its first message, a process only answers. Once cut off, it drops what it is doing and exits.
Arguments and results travel as JSON text, because msgpack can't carry every JSON number.
"""

from typing import Any, Literal

import msgspec

from outlay_protocol.attachments import Attachment

VERSION = 4

Effect = Literal["read", "write", "irreversible"]
Confinement = Literal["sandboxed", "unsandboxed", "no_sandbox"]
"""A command is `unsandboxed` at the model's wish, and has `no_sandbox` on a machine without one."""


class ToolSource(msgspec.Struct, frozen=True):
    """Where a process on the same machine can import a tool from."""

    module: str
    attribute: str
    file: str | None = None


class ToolSpec(msgspec.Struct, frozen=True, kw_only=True):
    """All that a supervisor needs to know to offer a tool and to police its calls."""

    name: str
    description: str
    input_schema: dict[str, Any]
    effect: Effect
    timeout: float
    max_polls: int = 0
    """How often the same call may be repeated to wait for something."""
    host: bool = False
    source: ToolSource | None = None
    max_usd: float = 0.0
    """The most that one call may cost."""
    takes_context: bool = False


class FileChange(msgspec.Struct, frozen=True):
    """A file's bytes on both sides of a call. None means that it doesn't exist."""

    path: str
    """Relative to the workspace, with links resolved."""
    before: bytes | None
    after: bytes | None


class Access(msgspec.Struct, frozen=True, kw_only=True):
    """What a run's settings let the built-in tools reach."""

    expose: list[str] = []
    unseen: dict[str, list[str]] = {}
    """By tool, the patterns of the paths that it must leave out."""


class Caller(msgspec.Struct, frozen=True):
    """Whose run it is."""

    run_id: str = ""
    tenant: str = ""
    data: str = "null"
    """The run's `context`, as JSON."""


class Shields(msgspec.Struct, frozen=True):
    """The paths that a sandboxed command must not read, or not change. They are absolute."""

    hidden: list[bytes] = []
    read_only: list[bytes] = []


class Endpoint(msgspec.Struct, frozen=True):
    """Where calls of the Messages API are paid for from a run's budget."""

    url: str
    token: str


class Call(msgspec.Struct, frozen=True):
    id: str
    tool: str
    arguments: str
    key: str = ""
    """Unlike `id`, no other call of any run has it."""


class Intent(msgspec.Struct, frozen=True):
    """A validated call, described so that the supervisor can judge it."""

    call_id: str
    fingerprint: str = ""
    """Equal for calls that mean the same."""
    subject: str = ""
    """What allow and deny rules are matched against."""
    change: FileChange | None = None
    reads_on: bool = False
    """It only fetches more of an earlier result, so it changes nothing."""
    refusal: str | None = None
    """The result, if the call must not run."""
    confinement: Confinement | None = None
    """For a command."""
    ask: bool | None = None
    """Whether a person must approve, if the tool decides that."""
    traceback: str | None = None


class Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Ready(Message, frozen=True):
    error: str | None = None


class Prepared(Message, frozen=True):
    intents: list[Intent]


class Finished(Message, frozen=True):
    call_id: str
    result: str
    seen: dict[str, str] = {}
    """The versions of the files that the call read or wrote."""
    attachments: list[Attachment] = []
    charged: int | None = None
    """In nano-dollars, if the tool said."""
    traceback: str | None = None


class Assign(Message, frozen=True):
    workspace: str
    deadline: float
    """Unix time."""
    seen: dict[str, str] = {}
    access: Access = Access()
    caller: Caller = Caller()


class Prepare(Message, frozen=True):
    calls: list[Call]


class Warrant(msgspec.Struct, frozen=True):
    """For the calls of a run that another supervisor could take over."""

    start_by: float
    """The `uptime` at which this one's lease lapses."""
    mark: str | None = None
    """A file that the other removes, at which they must stop."""


class Proceed(Message, frozen=True):
    call_ids: list[str]
    """They run side by side."""
    shields: Shields | None = None
    """Given once the workspace has been snapshotted for this call."""
    endpoints: dict[str, Endpoint] = {}
    """By call, for those whose tools could ask for a client."""
    warrant: Warrant | None = None


class Dismiss(Message, frozen=True):
    pass


FromWorker = Ready | Prepared | Finished
ToWorker = Assign | Prepare | Proceed | Dismiss


def answers_to(order: ToWorker) -> int:
    """A process that owes none is at rest, and may be dismissed."""
    return (
        len(order.call_ids) if isinstance(order, Proceed) else int(not isinstance(order, Dismiss))
    )
