"""The errors that only a supervisor raises."""

from outlay_protocol.errors import OutlayError, UsageError


class UnknownRun(UsageError):
    """The journal has no such run."""


class Conflict(UsageError):
    """The run or request is not in a state that allows this."""

    def __init__(self, message: str, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class Invalid(UsageError):
    """One field of a request is at fault, and the message is fit for whoever sent it."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


class BudgetTooSmall(UsageError):
    """It doesn't cover one call. `least` is what `part` must be."""

    def __init__(self, model: str, part: str, least: float) -> None:
        needed = f"--usd {least:.3f}" if part == "usd" else f"--{part} {least}"
        super().__init__(f"The budget doesn't cover one call of {model}: give at least {needed}.")
        self.model, self.part, self.least = model, part, least


class InTheWay(OutlayError):
    """An undo would lose something, and so has changed nothing."""

    def __init__(self, obstacles: dict[str, str]) -> None:
        super().__init__(f"Nothing was undone, because of {', '.join(obstacles)}.")
        self.obstacles = obstacles
        """Each path, with the reason."""


class Busy(OutlayError):
    """Refused for now: the queue is full, or the tenant is at a limit."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class JournalError(OutlayError):
    """The journal can't be read or written."""


class RunLost(JournalError):
    """This process's lease lapsed, and the run is no longer its own."""

    def __init__(self, run_id: str) -> None:
        super().__init__(
            f"This process was out of touch with the journal for too long, so run {run_id} was"
            " set free for another to carry on."
        )


class JournalAway(JournalError):
    """Its database is out of reach for now."""
