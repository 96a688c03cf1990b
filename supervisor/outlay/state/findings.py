"""The latest things that a worker has said and been told, from which a digest is made."""

from collections import deque

from outlay_protocol.text import one_line, shorten

_KEPT = 40
_LONGEST_RESULT, _LONGEST_WORDS = 500, 2_000


class Findings:
    """Most are never read, so a result is put on one line only when it is."""

    def __init__(self) -> None:
        self._latest: deque[tuple[str, str]] = deque(maxlen=_KEPT)

    def add_words(self, verb: str, words: str) -> None:
        self._latest.append((f"{verb}: {shorten(words, _LONGEST_WORDS)}", ""))

    def add_result(self, call: str, result: str) -> None:
        self._latest.append((f"{call} -> ", result[:_LONGEST_WORDS]))

    def lines(self) -> list[str]:
        return [opening + one_line(result, _LONGEST_RESULT) for opening, result in self._latest]
