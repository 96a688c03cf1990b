"""Keeps the budget that a request asks for within the server's maximum."""

from collections.abc import Callable

import msgspec

from outlay.errors import Invalid
from outlay.service import bodies
from outlay_protocol.budget import Budget, Limits

DEFAULT_MAXIMUM = Budget(usd=10)


def within(
    maximum: Budget, asked: bodies.Limits | None, base: Budget, filled: Callable[[Budget], Limits]
) -> Budget:
    """`asked` laid over `base`. A part that is too large is refused if stated, and else cut."""
    parts = msgspec.structs.asdict(asked or bodies.Limits())
    stated = {part: value for part, value in parts.items() if value is not None}
    limits = filled(maximum)
    for part, value in stated.items():
        if value > (most := limits.total(part)):
            message = f"budget.{part} is above this server's maximum of {figure(part, most)}."
            raise Invalid(message, f"budget.{part}")
    budget = Budget(**msgspec.structs.asdict(base) | stated)
    # Money comes first, since the unstated parts follow it.
    for part in Budget.__struct_fields__:
        if filled(budget).total(part) > (most := limits.total(part)):
            budget = msgspec.structs.replace(budget, **{part: most})
    return budget


def figure(part: str, value: float) -> str:
    """An amount of one part of a budget, with its unit."""
    if part == "usd":
        return f"${value:,.4f}"
    return f"{value:,.15g} {'seconds' if part == 'deadline' else part.replace('_', ' ')}"
