"""Keeps the budget that a request asks for within the server's maximum."""

import msgspec

from outlay.service.bodies import Limits
from outlay.service.responses import Invalid
from outlay_protocol.budget import Budget

DEFAULT_MAXIMUM = Budget(usd=10)


def within(maximum: Budget, asked: Limits | None, base: Budget) -> Budget:
    """`asked` laid over `base`. A part that is too large is refused if stated, and else cut."""
    parts = msgspec.structs.asdict(asked or Limits())
    stated = {part: value for part, value in parts.items() if value is not None}
    budget = Budget(**msgspec.structs.asdict(base) | stated)
    for part, most in _totals(maximum).items():
        if _totals(budget)[part] > most:
            if part in stated:
                message = f"budget.{part} is above this server's maximum of {most:,.15g}."
                raise Invalid(message, f"budget.{part}")
            budget = msgspec.structs.replace(budget, **{part: most})
    return budget


def _totals(budget: Budget) -> dict[str, float]:
    """Each comes after those that it follows when it is unstated."""
    amount = budget.amount
    counts = {"tokens": amount.tokens, "steps": amount.steps, "tool_calls": amount.tool_calls}
    return {"usd": budget.usd, **counts, "deadline": budget.seconds}
