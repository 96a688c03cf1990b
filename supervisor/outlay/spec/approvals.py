"""What a person is asked, and how they answer."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec

from outlay.spec.plan import Plan
from outlay_protocol.budget import Amount
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Effect

_EXPIRY = "The request expired with no answer."
_EARLIER_WITHDRAWALS = ("The worker was cancelled.", "The run was cancelled.", "The tools changed.")
_DecisionFields = tuple[bool, str, dict[str, Any] | None, bool, bool, bool]


class ApprovalRequest(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    run_id: str
    worker: str
    tool: str
    effect: Effect
    arguments: dict[str, Any]
    """Exactly what the model sent. Show `description` instead on a terminal."""
    description: str
    """The command, the diff of an edit, or the arguments, with control characters spelled out."""
    expires: float
    """Unix time."""
    each_time: bool = False
    """No decision allows more than this call: it leaves the sandbox, or its tool says to ask."""


class Decision(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    approved: bool
    reason: str = ""
    """Goes to the model, whether the call is approved or denied."""
    arguments: dict[str, Any] | None = None
    """Run the call with these in place of the model's."""
    always: bool = False
    """Allow this tool for the rest of the run; for the shell, this very command."""
    expired: bool = False
    """Set by Outlay: nobody answered in time."""
    withdrawn: bool = False
    """Set by Outlay: it closed the request before anybody answered, for `reason`."""

    @property
    def outcome(self) -> Literal["approved", "denied", "expired", "withdrawn"]:
        """Only the first two are somebody's decision."""
        earlier = "" if self.approved else self.reason  # All that formats 1 and 2 recorded.
        if self.expired or earlier == _EXPIRY:
            return "expired"
        if self.withdrawn or earlier in _EARLIER_WITHDRAWALS:
            return "withdrawn"
        return "approved" if self.approved else "denied"

    def __post_init__(self) -> None:
        if self.always and self.arguments is not None:
            raise UsageError("A call can be edited, or allowed for the rest of the run: not both.")
        try:  # It has to be stored, and read back.
            stored = msgspec.json.encode(msgspec.structs.astuple(self))
            msgspec.json.decode(stored, type=_DecisionFields)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"That is not a valid decision: {error}.") from error


EXPIRED = Decision(False, _EXPIRY, expired=True)

Approver = Callable[[ApprovalRequest], Awaitable[Decision | bool | None]]
"""None leaves the request for later."""
PlanReviewer = Callable[[Plan, dict[str, Amount]], Awaitable[Plan | str]]
"""Gets a plan and each subtask's share. Returns the plan to run, or a comment for the planner."""
