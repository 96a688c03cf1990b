"""The errors that only a supervisor raises."""

from outlay_protocol.errors import OutlayError, UsageError


class UnknownRun(UsageError):
    """The journal has no such run."""


class Conflict(UsageError):
    """The run or request is not in a state that allows this."""

    def __init__(self, message: str, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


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
