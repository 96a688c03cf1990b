"""What a tool's author may take, return and raise."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outlay_protocol.envelope import STALE, CallStatus
from outlay_protocol.messages import Access, Confinement, FileChange, Shields


@dataclass
class ToolContext:
    """Given to a tool whose first parameter has this type. The model doesn't see it."""

    workspace: Path
    deadline: float = float("inf")
    """The Unix time at which the worker must stop."""
    seen: dict[str, str] = field(default_factory=dict)
    """The version of each file that this worker has read. It outlives the process."""
    preview: "Preview | None" = None
    """What this call was announced to do, and perhaps approved for."""
    access: Access = field(default_factory=Access)
    shields: Shields | None = None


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
