"""Whether one model can be called now. While it can't, one call at a time finds out for all."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from outlay.model.failures import Failure
from outlay.model.reply import Reply
from outlay_protocol.pulse import Pulse

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 30.0
_PROBE_PATIENCE = 60.0
"""A probe that hangs holds the others back for this long."""


def backoff(failures: int) -> float:
    longest = min(_FIRST_BACKOFF * 2.0 ** min(failures - 1, 20), _LONGEST_BACKOFF)
    return random.uniform(longest / 2, longest)


class Outage:
    def __init__(self) -> None:
        self.failure: Failure | None = None
        """The latest, until a probe gets through."""
        self._next_probe = self._asked_to_wait_until = 0.0
        self._probes = self._charged = 0
        self._began = 0.0
        self._changed = Pulse()

    @property
    def wait(self) -> float:
        """Seconds until a call may leave."""
        return max(self._next_probe - anyio.current_time(), self.asked_wait) if self.failure else 0

    @property
    def asked_wait(self) -> float:
        """What remains of a Retry-After."""
        return max(self._asked_to_wait_until - anyio.current_time(), 0)

    @property
    def length(self) -> float:
        """The seconds that it has lasted, and is known to have still to go."""
        return anyio.current_time() - self._began + self.asked_wait if self.failure else 0

    @property
    def costly(self) -> bool:
        """Attempts keep failing in a way that is charged, so a probe should be a tiny one."""
        return self._charged >= 2

    async def sit_out(self, at_least: float = 0.0) -> None:
        """Return when a call may leave."""
        await anyio.sleep(at_least)
        while wait := self.wait:
            with anyio.move_on_after(wait):
                await self._changed.next().wait()

    @contextmanager
    def attempt(self, reply: Reply) -> Iterator[None]:
        """Enter this when there is no `wait`. During an outage, the attempt is then the probe."""
        if probing := bool(self.failure):
            self._next_probe = anyio.current_time() + _PROBE_PATIENCE
            reply.on_content = self._end
        try:
            yield
        finally:
            if reply.failure and reply.failure.retryable:
                self._fail(reply.failure, probing=probing, charged=reply.billable)
            elif probing:
                self._next_probe = anyio.current_time()
                if reply.complete or reply.failure:  # Even a refusal shows that the server is up.
                    self._end()
                self._changed.send()

    def _fail(self, failure: Failure, *, probing: bool, charged: bool) -> None:
        now = anyio.current_time()
        if not self.failure:
            self._began = now
        if probing or not self.failure:
            self._probes += 1
            self._next_probe = now + backoff(self._probes)
        self.failure, self._charged = failure, self._charged + 1 if charged else 0
        self._asked_to_wait_until = max(self._asked_to_wait_until, now + failure.retry_after)
        self._changed.send()

    def _end(self) -> None:
        if not self.asked_wait:
            self.failure, self._probes, self._charged = None, 0, 0
            self._changed.send()
