"""What a tool's author may take, return and raise."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

from outlay_protocol.attachments import Attachment
from outlay_protocol.budget import LARGEST_USD, nano_dollars
from outlay_protocol.envelope import STALE, CallStatus
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Access, Caller, Confinement, FileChange, Shields
from outlay_workers.model_access import ModelAccess

Data = TypeVar("Data", default=Any)
Attachable = str | os.PathLike[str] | bytes | tuple[str, bytes] | Attachment
"""A file's path, its content, or its name and content."""


@dataclass
class ToolContext(Generic[Data]):
    """Given to a tool whose first parameter has this type. The model doesn't see it."""

    workspace: Path = field(default_factory=Path)
    deadline: float = float("inf")
    """The Unix time at which the worker must stop."""
    seen: dict[str, str] = field(default_factory=dict)
    """The version of each file that this worker has read. It outlives the process."""
    preview: "Preview | None" = None
    """What this call was announced to do, and perhaps approved for."""
    access: Access = field(default_factory=Access)
    shields: Shields | None = None
    caller: Caller = field(default_factory=Caller)
    data: Data = field(default=None)  # type: ignore[assignment]
    """The run's `context`, as the type in the brackets of `ToolContext[...]`."""
    call_id: str = ""
    """The same if this call runs again, and no other call's: it serves as an idempotency key."""
    charges: list[int] | None = field(default_factory=list)
    """In nano-dollars. None if the tool has no `max_usd`."""
    model: ModelAccess = field(default_factory=ModelAccess)

    @property
    def run_id(self) -> str:
        return self.caller.run_id

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    @property
    def client(self) -> Any:
        """An anthropic client, good for this call, whose requests the worker pays for. It is
        `AsyncAnthropic` in an async tool, and `Anthropic` in any other.
        """
        return self.model.client

    def charge(self, usd: float) -> None:
        """Add to what this call costs. If that is never said, it costs its `max_usd`."""
        if self.charges is None:
            raise UsageError("Only a tool with max_usd= can charge, since that is what is held.")
        if isinstance(usd, bool) or not 0 <= usd <= LARGEST_USD:
            raise UsageError(f"A charge is zero or more dollars, not {usd!r}.")
        self.charges.append(nano_dollars(usd))


@dataclass(frozen=True)
class Preview:
    """What a call would do, known before it runs."""

    subject: str
    """What allow and deny rules are matched against."""
    change: FileChange | None = None
    confinement: Confinement | None = None


@dataclass(frozen=True)
class ToolResult:
    """Return this in place of a plain value to set the result's other fields."""

    data: Any = None
    status: CallStatus = "success"
    query_summary: str | None = None
    total_matches: int | None = None
    is_complete: bool = True
    next_action_hint: str | None = None
    attachments: Sequence[Attachable] = ()
    """Pictures and PDFs for the model to see."""


class ToolError(Exception):
    """A failure that the model can act on. Subclasses set the defaults of their kind."""

    error_type = "failed"
    retryable = False
    hint = "Don't repeat this call. Take another approach, or report the failure."

    def __init__(
        self,
        message: str,
        *,
        retryable: bool | None = None,
        retry_after: float | None = None,
        max_retries: int = 2,
        user_facing_message: str | None = None,
        hint: str | None = None,
        data: Any = None,
    ) -> None:
        super().__init__(message)
        self.retryable = self.retryable if retryable is None else retryable
        self.hint = hint or (_RETRY_HINT if self.retryable else self.hint)
        self.retry_after = retry_after
        self.max_retries = max_retries
        self.user_facing_message = user_facing_message
        self.data = data


_RETRY_HINT = "This may pass. You may repeat the same call; the wait is applied for you."


class TimedOut(ToolError):
    error_type = "timeout"
    retryable = True


class RateLimited(ToolError):
    error_type = "rate_limit"
    retryable = True


class Unavailable(ToolError):
    error_type = "unavailable"
    retryable = True


class AuthFailed(ToolError):
    error_type = "auth"
    hint = "Retrying won't help. Report that the credentials need attention."


class NotFound(ToolError):
    error_type = "not_found"
    hint = "Don't repeat this call. Check the name, or look for it another way."


class Forbidden(ToolError):
    error_type = "forbidden"
    hint = "This is not allowed. Don't look for a way around it; do what you can without it."


class Stale(ToolError):
    error_type = STALE
    hint = "Read it again, then redo your change on what it holds now."


class InvalidArguments(Exception):
    """Names each wrong argument: `InvalidArguments(check_out="must be after check_in")`."""

    def __init__(self, /, **errors: str) -> None:
        super().__init__("; ".join(f"{name}: {problem}" for name, problem in errors.items()))
        self.errors = errors
