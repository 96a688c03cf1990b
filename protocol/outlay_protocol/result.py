"""How a run ended."""

from typing import Any, Generic, Literal

import msgspec
from typing_extensions import TypeVar

from outlay_protocol.budget import NANO, Amount

Output = TypeVar("Output", default=Any)
Status = Literal["completed", "partial", "waiting", "parked", "cancelled", "failed"]
StopReason = Literal[
    "done",
    "usd",
    "tokens",
    "steps",
    "tool_calls",
    "deadline",
    "tenant",
    "stuck",
    "unverified",
    "blocked",
    "refusal",
    "error",
    "approval",
    "cancelled",
    "shutdown",
]
LIMITS: tuple[StopReason, ...] = ("usd", "tokens", "steps", "tool_calls", "deadline", "tenant")


class Quantity(msgspec.Struct, frozen=True):
    usd: float = 0.0
    tokens: int = 0
    steps: int = 0
    tool_calls: int = 0

    @classmethod
    def of(cls, amount: Amount) -> "Quantity":
        return cls(amount.usd, amount.tokens, amount.steps, amount.tool_calls)

    @property
    def amount(self) -> Amount:
        return Amount(round(self.usd * NANO), self.tokens, self.steps, self.tool_calls)


class Spent(Quantity, frozen=True):
    unconfirmed_usd: float = 0.0
    """The part of `usd` that is a worst case, for calls whose real cost was never reported."""
    seconds: float = 0.0


class SubtaskResult(msgspec.Struct, frozen=True, kw_only=True):
    """`allocated` + `borrowed` = `spent` + `reclaimed`."""

    id: str
    goal: str
    status: Status
    stop_reason: StopReason
    answer: str
    error: str | None = None
    allocated: Quantity
    borrowed: Quantity
    spent: Spent
    reclaimed: Quantity


class Shortfall(msgspec.Struct, frozen=True):
    """Why a limit ended a run, and what it would take to carry on."""

    limit: StopReason
    worker: str | None
    """The first to run short."""
    more: float
    """How much more would probably finish the run: dollars, seconds or a count."""


class ModelUse(msgspec.Struct, frozen=True):
    worker: str
    model: str
    spent: Quantity


class Result(msgspec.Struct, Generic[Output], frozen=True, kw_only=True):
    run_id: str
    trace_id: str
    status: Status
    stop_reason: StopReason
    answer: str
    """The whole answer, or what was found and what is left to do. Never empty."""
    verified: bool | None = None
    """None when no check could run."""
    spent: Spent
    verifying: Quantity = Quantity()
    """The part of `spent` that went on verifiers."""
    subtasks: list[SubtaskResult] = []
    models: list[ModelUse] = []
    """Which model did what."""
    output: Output | None = None
    """The answer as the type that the run was asked for."""
    error: str | None = None
    changed_files: list[str] = []
    unfinished: list[str] = []
    resume_command: str | None = None
    shortfall: Shortfall | None = None
    warnings: list[str] = []
    """What the run had to do without, such as a plan or a verdict."""
