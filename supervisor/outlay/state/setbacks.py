"""What has gone wrong for a worker, counted so that it can be stopped if that goes on."""

from dataclasses import dataclass, field

from outlay import events
from outlay.guards.stuck import StuckDetector

_HANDLED_APART = ("refusal", "max_tokens", "model_context_window_exceeded")


@dataclass(slots=True)
class Setbacks:
    """A worker that is reopened starts these afresh."""

    kills: int = 0
    rejections: int = 0
    bad_submissions: int = 0
    last_calls: int = 0
    """The turns that it has taken since it was told that it must submit."""
    wasted_replies: int = 0
    """In a row: empty, malformed or paused."""
    warned_of: set[events.Flaw] = field(default_factory=set)
    fruitless_restarts: int = 0
    """In a row, the conversations that the server refused after one exchange."""

    def replied(self, reply: events.ModelReplied) -> None:
        if reply.kept:
            self.last_calls += reply.last_call
            self.wasted_replies = 0
            self.warned_of.discard("length")
        elif not reply.error and reply.stop_reason not in _HANDLED_APART:
            self.wasted_replies += 1


class LoopWatch:
    """Gives a worker that goes in circles a warning, and a turn in which to heed it."""

    def __init__(self) -> None:
        self._detector = StuckDetector()
        self._warned_in: int | None = None
        self.warning_due: str | None = None
        self.stuck: str | None = None
        """Why it must stop, as a sentence."""

    def observe(self, tool: str, arguments: object, result: str, failed: bool, turn: int) -> None:
        verdict = self._detector.observe(tool, arguments, result, failed)
        if verdict == "ok":
            self._warned_in = None
        elif self._warned_in is None:
            self._warned_in, self.warning_due = turn, self._detector.reason
        elif verdict == "stop" and self._warned_in < turn:
            why = self._detector.reason
            self.stuck = f"{why[0].upper()}{why[1:]}."
