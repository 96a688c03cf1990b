"""The answer as it is being written. It is kept in memory only, and each reader keeps its own
place in it, so that a slow one holds nothing up.
"""

import string
from collections.abc import AsyncIterator
from typing import Literal, Self

from outlay import events
from outlay.model.redaction import Redactor
from outlay_protocol.pulse import Pulse
from outlay_protocol.text import well_formed

Reason = Literal["retry", "tool_call", "rejected", "replaced"]

_IN_A_KEY = string.ascii_letters + string.digits + "-_+/="
_LONGEST_HELD_BACK = 2_000


class Withdrawn(str):
    """All the text so far is taken back. As a string, this is empty."""

    reason: Reason

    def __new__(cls, reason: Reason) -> Self:
        made = super().__new__(cls)
        made.reason = reason
        return made

    def __repr__(self) -> str:
        return f"Withdrawn({self.reason!r})"


class Draft:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor, self._changed = redactor, Pulse()
        self._pieces: list[str] = []
        self._hold: int | None = None
        """Of the attempt that is writing it."""
        self._reason: Reason = "replaced"
        self._answer: str | None = None

    def begin(self, hold: int) -> None:
        self._withdraw("replaced")
        self._hold = hold

    def write(self, piece: str) -> None:
        self._pieces.append(piece)
        self._changed.send()

    def hear(self, event: events.AnyEvent) -> None:
        match event if self._pieces else None:
            case events.ModelReplied(hold=self._hold, kept=kept, content=content):
                self._hold = None
                if not kept or any(block["type"] == "tool_use" for block in content):
                    self._withdraw("tool_call" if kept else "retry")
                self._changed.send()
            case events.Noted(kind="rejected") | events.Checked(subject=None, passed=False):
                self._withdraw("rejected")

    def settle(self, answer: str) -> None:
        self._answer = answer
        self._changed.send()

    async def read(self) -> AsyncIterator[str]:
        """What follows the last `Withdrawn` adds up to the result's answer."""
        pieces, taken, pending, shown = self._pieces, 0, "", list[str]()
        while self._answer is None:
            more = self._changed.next()
            if pieces is not self._pieces:
                had_any = bool(shown)
                pieces, taken, pending, shown = self._pieces, 0, "", []
                if had_any:
                    yield Withdrawn(self._reason)
                continue
            pending, taken = pending + "".join(pieces[taken:]), len(pieces)
            pending = pending if shown else pending.lstrip()
            ready = self._ready(pending)
            if ready:
                pending = pending.removeprefix(ready)
                shown.append(self._redactor.text(well_formed(ready)))
                yield shown[-1]
            await more.wait()
        so_far = "".join(shown)
        if not self._answer.startswith(so_far):
            so_far = ""
            yield Withdrawn("replaced" if pieces is self._pieces else self._reason)
        if rest := self._answer.removeprefix(so_far):
            yield rest

    def _ready(self, pending: str) -> str:
        """A key can be masked only whole, so the last word waits for its end."""
        ready = pending if self._hold is None else pending.rstrip(_IN_A_KEY)
        return (ready if len(pending) - len(ready) < _LONGEST_HELD_BACK else pending).rstrip()

    def _withdraw(self, reason: Reason) -> None:
        if self._pieces:
            self._pieces, self._reason = [], reason
            self._changed.send()
