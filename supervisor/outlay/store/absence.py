"""Knows whether a remote database is away, and has callers wait until it is back."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from outlay.errors import JournalAway
from outlay_protocol.pulse import Pulse

Patience = Callable[[], bool]
"""Whether to go on waiting. It is asked again at each `changed`."""

_LONGEST_SILENCE, _LOOK_SECONDS = 5.0, 1.0
_log = logging.getLogger("outlay.journal")


def always() -> bool:
    return True


def never() -> bool:
    return False


class Absence:
    def __init__(self, name: str, look_into_it: Callable[[], None]) -> None:
        self.cause: str | None = None
        """None while the database answers."""
        self.began_or_ended, self.changed = Pulse(), Pulse()
        self._name, self._look_into_it, self._hurries = name, look_into_it, 0
        self._began, self._seconds = 0.0, 0.0
        self._shielded: set[anyio.CancelScope] = set()

    @property
    def seconds(self) -> float:
        """In all, so far."""
        return self._seconds + (time.monotonic() - self._began if self.cause else 0)

    def begin(self, cause: str) -> None:
        if not self.cause:
            _log.warning("The journal at %s is out of reach (%s), so runs wait.", self._name, cause)
            self._began = time.monotonic()
            self.began_or_ended.send()
        self.cause = cause
        for scope in self._shielded:
            scope.cancel()
        self.changed.send()

    def end(self) -> None:
        if self.cause:
            _log.warning("The journal at %s is back.", self._name)
            self._seconds = self.seconds
            self.began_or_ended.send()
        self.cause = None
        self.changed.send()

    def refuse(self) -> None:
        """Raise `JournalAway` if it is."""
        if self.cause:
            raise JournalAway(f"The journal at {self._name} is out of reach ({self.cause}).")

    @contextmanager
    def hurrying(self) -> Iterator[None]:
        """Meanwhile nobody waits for it to be back."""
        self._hurries += 1
        self.changed.send()
        try:
            yield
        finally:
            self._hurries -= 1

    async def wait_for(self, done: anyio.Event, patient: Patience) -> None:
        """It can be cancelled only once the database is away."""
        if not self.cause:
            with anyio.move_on_after(_LONGEST_SILENCE, shield=True) as scope:
                self._shielded.add(scope)
                try:
                    await done.wait()
                finally:
                    self._shielded.remove(scope)
            if not (done.is_set() or self.cause):
                self.begin(f"no answer in {_LONGEST_SILENCE:g} s")
        while not done.is_set():
            if self._hurries or not patient():
                self.refuse()
            self._look_into_it()
            with anyio.move_on_after(_LOOK_SECONDS):
                await self.changed.next().wait()
