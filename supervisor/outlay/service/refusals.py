"""Turns the supervisor's refusals, which speak of its own arguments, into a request's."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

from outlay.errors import BudgetTooSmall, Conflict, Invalid, UnknownRun
from outlay.service.limits import figure
from outlay.state.run import RunState
from outlay_protocol.budget import PARTS, Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_workers.media.pdfs import INSTALL_HINT

_NO_PDFS = "this server can't read those"
_log = logging.getLogger("outlay")


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """For a check of that field alone."""
    try:
        yield
    except (Conflict, UnknownRun):
        raise
    except UsageError as error:
        # It quotes the request, which must come back as it was.
        raise Invalid(str(error).replace(INSTALL_HINT, _NO_PDFS), field) from error


@contextmanager
def of_a_start(maximum: Limits) -> Iterator[None]:
    try:
        yield
    except BudgetTooSmall as error:
        part, most = error.part, maximum.total(error.part)
        message = (
            f"budget.{part} must be at least {figure(part, error.least)}, to cover one call of"
            f" {error.model} with this task."
        )
        raise Invalid(message + _if_beyond(part, error.least, most), f"budget.{part}") from error


@contextmanager
def of_a_resume(state: RunState, budget: Budget, maximum: Limits) -> Iterator[None]:
    try:
        yield
    except (Conflict, UnknownRun):
        raise
    except UsageError as error:
        used = state.ledger.run.spent + state.ledger.run.held
        for part in PARTS:
            if (least := getattr(used, part)) > (getattr(budget, part) or math.inf):
                message = (
                    f"budget.{part} is a new total, so it must be above the"
                    f" {figure(part, least)} that the run has used."
                )
                beyond = _if_beyond(part, least, maximum.total(part))
                raise Invalid(message + beyond, f"budget.{part}") from error
        _log.error("Run %s can't be resumed: %s", state.id, error)
        message = "This run needs something that the server now lacks: its log tells the operator."
        raise Conflict(message) from error


def _if_beyond(part: str, least: float, most: float) -> str:
    if least <= most:
        return ""
    return f" This server's maximum is {figure(part, most)}, which only the operator can raise."
