"""Why a worker or a run ends before it is done."""

from outlay.events import WorkerEnded
from outlay_protocol.budget import Amount
from outlay_protocol.result import StopReason

EXPLANATIONS: dict[StopReason, str] = {
    "done": "it was done",
    "usd": "the money ran out",
    "tokens": "the tokens ran out",
    "steps": "the steps ran out",
    "tool_calls": "the tool calls ran out",
    "deadline": "the time ran out",
    "tenant": "the tenant's cap was reached",
    "stuck": "it was stuck",
    "unverified": "the work did not pass verification",
    "blocked": "the sandbox withholds something that it needs",
    "refusal": "the model refused",
    "error": "of an error",
    "approval": "it is waiting for approval",
    "cancelled": "it was cancelled",
    "shutdown": "the supervisor shut down",
}


def why_it_stopped(ended: WorkerEnded) -> str:
    return f"It stopped because {EXPLANATIONS[ended.stop_reason]}. {ended.error or ''}".strip()


class Stop(Exception):
    """Ends one worker."""

    def __init__(
        self, reason: StopReason, detail: str | None = None, *, needed: Amount | None = None
    ) -> None:
        super().__init__(reason, detail)
        self.reason: StopReason = reason
        self.detail, self.needed = detail, needed


def wrap_up_text(stop: Stop) -> str:
    return (
        f"You must stop now, because {EXPLANATIONS[stop.reason]}. Without tools, report what you"
        " have found or done so far, and what is left to do."
    )


class NotStarted(Stop):
    """A subtask that it depends on failed, for this reason."""


class Fatal(Exception):
    """Ends the run, since no worker could do any better."""
