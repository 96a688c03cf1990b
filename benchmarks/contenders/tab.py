"""The cap that people write where they are given none: add up the replies, and stop once over."""

import math


class Tab:
    def __init__(self, cap_usd: float | None) -> None:
        self._left = cap_usd or math.inf

    def add(self, *, fresh: int, read: int, written: int, output: int) -> None:
        self._left -= (2 * fresh + 0.1 * read + 2.5 * written + 10 * output) / 10**6

    @property
    def is_over(self) -> bool:
        return self._left <= 0
