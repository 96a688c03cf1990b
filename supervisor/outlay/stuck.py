"""Tell a worker that is going round in circles from one that is getting somewhere."""

import hashlib
from collections import deque
from typing import Literal

import msgspec

Verdict = Literal["ok", "warn", "stop"]

MEMORY = 64
PATIENCE = 4


class StuckDetector:
    """Watches one worker's tool calls. It warns at least one step before it stops."""

    def __init__(self) -> None:
        self.reason = ""
        self._seen: deque[bytes] = deque(maxlen=MEMORY)
        self._repeats = 0

    def observe(self, tool: str, args: object, result: str, is_error: bool) -> Verdict:
        step = hashlib.blake2b(msgspec.json.encode([tool, args, result], order="sorted")).digest()
        self._repeats = self._repeats + 1 if step in self._seen else 0
        self._seen.append(step)
        if self._repeats < PATIENCE - 1:
            return "ok"
        self.reason = f"the last {self._repeats} calls repeated earlier ones and got the same results"
        return "warn" if self._repeats < PATIENCE else "stop"
