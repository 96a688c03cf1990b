"""What a run may use, as people state it and as the ledger counts it."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Literal

import msgspec

from outlay_protocol.errors import UsageError

NANO = 10**9
LARGEST_USD = 1_000_000
LARGEST_COUNT = 10**15
_UNSTATED_USD = float("1")  # An object of its own, so that a stated 1.0 can be told from it.

Part = Literal["usd", "tokens", "steps", "tool_calls"]
PARTS: tuple[Part, ...] = ("usd", "tokens", "steps", "tool_calls")


def nano_dollars(usd: float) -> int:
    # Through the decimal form, since 0.29 * 10**9 is not 290,000,000 in binary.
    return int(Decimal(str(usd)) * NANO)


class Amount(msgspec.Struct, frozen=True, gc=False):
    """The four parts of a budget that can be handed on and taken back."""

    nano_usd: int = 0
    tokens: int = 0
    steps: int = 0
    tool_calls: int = 0

    @property
    def usd(self) -> float:
        return self.nano_usd / NANO

    def __add__(self, other: "Amount") -> "Amount":
        # Spelled out, like `-` and `beyond`, because every turn does dozens of these.
        return Amount(
            self.nano_usd + other.nano_usd,
            self.tokens + other.tokens,
            self.steps + other.steps,
            self.tool_calls + other.tool_calls,
        )

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(
            self.nano_usd - other.nano_usd,
            self.tokens - other.tokens,
            self.steps - other.steps,
            self.tool_calls - other.tool_calls,
        )

    def __bool__(self) -> bool:
        return self != NOTHING

    def parts(self) -> tuple[int, int, int, int]:
        return self.nano_usd, self.tokens, self.steps, self.tool_calls

    def combine(self, how: Callable[[int, int], int], other: "Amount") -> "Amount":
        return Amount(*map(how, self.parts(), other.parts()))

    def beyond(self, other: "Amount") -> "Amount":
        """How far each part passes `other`'s, or zero."""
        return Amount(
            self.nano_usd - other.nano_usd if self.nano_usd > other.nano_usd else 0,
            self.tokens - other.tokens if self.tokens > other.tokens else 0,
            self.steps - other.steps if self.steps > other.steps else 0,
            self.tool_calls - other.tool_calls if self.tool_calls > other.tool_calls else 0,
        )

    def within(self, other: "Amount") -> "Amount":
        """Each part cut to `other`'s, and to no less than zero."""
        return self.combine(min, other).combine(max, NOTHING)

    def scaled(self, fraction: float) -> "Amount":
        return Amount(*(int(part * fraction) for part in self.parts()))

    def lacks(self, need: "Amount") -> Part | None:
        """The first part in which this doesn't cover `need`."""
        if self.nano_usd < need.nano_usd > 0:
            return "usd"
        if self.tokens < need.tokens > 0:
            return "tokens"
        if self.steps < need.steps > 0:
            return "steps"
        if self.tool_calls < need.tool_calls > 0:
            return "tool_calls"
        return None


NOTHING = Amount()


class Budget(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The limits of one run. Those left unstated follow `usd` and the model's price."""

    usd: float = _UNSTATED_USD
    tokens: int | None = None
    """All input, cached or not, plus output."""
    steps: int | None = None
    """Model calls."""
    tool_calls: int | None = None
    deadline: float | None = None
    """Seconds of running time."""

    def __post_init__(self) -> None:
        require_positive("usd", self.usd, (int, float), LARGEST_USD)
        if self.deadline is not None:
            require_positive("deadline", self.deadline, (int, float), LARGEST_COUNT)
        for name in PARTS[1:]:
            if (count := getattr(self, name)) is not None:
                require_positive(name, count, (int,), LARGEST_COUNT)

    @property
    def stated(self) -> dict[str, float]:
        limits = msgspec.structs.asdict(self).items()
        return {name: v for name, v in limits if v is not None and v is not _UNSTATED_USD}


class Limits(msgspec.Struct, frozen=True):
    """A budget with every part filled in."""

    amount: Amount
    seconds: float
    is_slice: bool = False
    """Of a larger budget, from which it can have more. So it stops rather than skimps."""

    def total(self, name: str) -> float:
        """One of them, by its name in `Budget`."""
        total: float = self.seconds if name == "deadline" else getattr(self.amount, name)
        return total


def require_positive(name: str, value: object, kinds: tuple[type, ...], most: int) -> None:
    number = value if isinstance(value, int | float) and type(value) in kinds else math.nan
    if not 0 < number <= most:
        kind = "number" if float in kinds else "whole number"
        raise UsageError(f"{name} must be a positive {kind}, at most {most:,}, not {value!r}.")
