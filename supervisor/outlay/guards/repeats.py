"""Which of a worker's repeated calls are blocked, and which only wait. No I/O."""

from collections import deque
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from outlay_protocol.envelope import STALE, Envelope

WINDOW = 5
FIRST_WAIT, LONGEST_WAIT = 0.25, 30.0
_REMEMBERED = 64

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
        if self._changes.under_way or self._changes.finished != self._changes_seen:
            self._recent.clear()
            self._changes_seen = self._changes.finished
        start = max(now, self._limited_until.get(tool, now))
        if (retry := self._retries.get(fingerprint)) and retry.left:
            return max(start, retry.not_before) - now
        if max_polls and not retry:
            polls = self._polls.get(fingerprint, 0)
            return None if polls > max_polls else max(start - now, polls and backoff(polls))
        return None if fingerprint in self._recent else start - now

    def started(self, fingerprint: str, *, polls: bool, changes: bool) -> None:
        if changes:
            self._changes.under_way += 1
            self._recent.clear()
            self._polls = {known: n for known, n in self._polls.items() if known == fingerprint}
        self._recent.append(fingerprint)
        if polls:
            _remember(self._polls, fingerprint, self._polls.get(fingerprint, 0) + 1)

    def stopped(self, fingerprint: str, *, changes: bool, answered: bool) -> None:
        if changes:
            self._changes.under_way -= 1
            self._changes.finished += 1
            self._changes_seen += 1
        if not answered and fingerprint in self._recent:
            self._recent.remove(fingerprint)

    def refused(self, result: Envelope) -> None:
        if result.error_type == STALE:
            self.forget()

    def judged(self, tool: str, fingerprint: str, result: Envelope, now: float) -> Envelope:
        """Take note of a result, and make it tell the truth about the retries left."""
        self.refused(result)
        earlier = self._retries.pop(fingerprint, None)
        if not result.retryable:
            return result
        failures = earlier.failures + 1 if earlier else 1
        left = max((result.max_retries_remaining or 0) + 1 - failures, 0)
        wait = backoff(failures) if result.retry_after_ms is None else result.retry_after_ms / 1000
        _remember(self._retries, fingerprint, _Retry(failures, left, now + wait))
        if result.error_type == "rate_limit":
            self._limited_until[tool] = now + wait
        if left:
            waited = round(1000 * wait)
            return msgspec.structs.replace(
                result, max_retries_remaining=left, retry_after_ms=waited
            )
        return msgspec.structs.replace(
            result,
            retryable=False,
            retry_after_ms=None,
            max_retries_remaining=0,
            next_action_hint="The retries are used up. Take another approach, or report this.",
        )


def _remember(memory: dict[str, T], key: str, value: T) -> None:
    memory[key] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]
