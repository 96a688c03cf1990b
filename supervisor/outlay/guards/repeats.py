"""Which of a worker's repeated calls are blocked, and which only wait."""

from collections import deque
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from outlay_protocol.envelope import STALE, Envelope

WINDOW = 5
FIRST_WAIT, LONGEST_WAIT = 0.25, 30.0
_REMEMBERED = 64
_NO_MORE_RETRIES = {
    "retryable": False,
    "retry_after_ms": None,
    "max_retries_remaining": 0,
    "next_action_hint": "The retries are used up. Take another approach, or report this.",
}

T = TypeVar("T")


@dataclass
class Changes:
    """Shared by a run's workers, since one's change may make another's repeat worthwhile."""

    finished: int = 0
    under_way: int = 0


@dataclass
class _Retry:
    failures: int
    left: int
    not_before: float


def backoff(repeats: int) -> float:
    return min(FIRST_WAIT * 2.0 ** min(repeats - 1, 16), LONGEST_WAIT)


class Repeats:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._changes_seen = changes.finished
        self._recent: deque[str] = deque(maxlen=WINDOW)
        self._polls: dict[str, int] = {}
        self._retries: dict[str, _Retry] = {}
        self._limited_until: dict[str, float] = {}

    def forget(self) -> None:
        self._recent.clear()
        self._polls.clear()

    def wait_for(self, tool: str, fingerprint: str, max_polls: int, now: float) -> float | None:
        """How long the call must wait before it runs, or None if it is blocked."""
        start = max(now, self._limited_until.get(tool, now))
        if (retry := self._retries.get(fingerprint)) and retry.left:
            return max(start, retry.not_before) - now
        if max_polls and not retry:
            polls = self._polls.get(fingerprint, 0)
            return None if polls > max_polls else max(start - now, polls and backoff(polls))
        return None if fingerprint in self._recent and not self._out_of_date else start - now

    def advised(self, fingerprint: str, result: Envelope) -> tuple[Envelope, float | None]:
        """The result, made to tell the truth about the retries left, and the wait before one."""
        if not result.retryable:
            return result, None
        failures = self._failures(fingerprint) + 1
        left = max((result.max_retries_remaining or 0) + 1 - failures, 0)
        wait = backoff(failures) if result.retry_after_ms is None else result.retry_after_ms / 1000
        if left:
            advice = {"max_retries_remaining": left, "retry_after_ms": round(1000 * wait)}
            return msgspec.structs.replace(result, **advice), wait
        return msgspec.structs.replace(result, **_NO_MORE_RETRIES), wait

    def started(self, fingerprint: str, *, polls: bool, changes: bool) -> None:
        if changes or self._out_of_date:
            self._recent.clear()
        self._changes_seen = self._changes.finished
        if changes:
            self._changes.under_way += 1
            self._polls = {known: n for known, n in self._polls.items() if known == fingerprint}
        self._recent.append(fingerprint)
        if polls:
            _remember(self._polls, fingerprint, self._polls.get(fingerprint, 0) + 1)

    def change_ended(self) -> None:
        self._changes.under_way -= 1
        self._changes.finished += 1
        self._changes_seen += 1

    def answered(
        self, tool: str, fingerprint: str, result: Envelope, retry_at: float | None
    ) -> None:
        failures = self._failures(fingerprint) + 1
        self._retries.pop(fingerprint, None)
        if result.error_type == STALE:
            self.forget()
        if retry_at is not None:
            retry = _Retry(failures, result.max_retries_remaining or 0, retry_at)
            _remember(self._retries, fingerprint, retry)
            if result.error_type == "rate_limit":
                self._limited_until[tool] = retry_at

    @property
    def _out_of_date(self) -> bool:
        """Another worker has changed something since this one's last call."""
        return bool(self._changes.under_way) or self._changes.finished != self._changes_seen

    def _failures(self, fingerprint: str) -> int:
        return self._retries[fingerprint].failures if fingerprint in self._retries else 0


def _remember(memory: dict[str, T], key: str, value: T) -> None:
    memory[key] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]
