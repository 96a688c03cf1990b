"""Notices a reply that has begun to say the same thing over and over."""

import re

_PROSE, _DATA = 8_000, 48_000
"""How many characters must be nothing but repeats. A file may fairly have many like lines."""
_RUN_ON_WORDS = re.compile(r"(?!.*\\n)(?=.*[^\W\d]).*")
"""One line of a JSON string, and not just numbers."""
_FEWEST_REPEATS = 4
_CHECK_EVERY = 1_000


class Writing:
    """One field of a block, as its pieces arrive."""

    def __init__(self, *, is_data: bool) -> None:
        self._is_data = is_data
        self._pieces: list[str] = []
        self._tail = ""
        self._checked = self._unchecked_length = 0

    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, piece: str) -> bool:
        """Returns whether it had been repeating itself, and is still going."""
        looping = self._unchecked_length >= _CHECK_EVERY and self.repeats()
        self._unchecked_length += len(piece)
        self._pieces.append("" + piece)  # Which refuses anything but text.
        return looping

    def repeats(self) -> bool:
        self._tail = (self._tail + "".join(self._pieces[self._checked :]))[-_DATA:]
        self._checked, self._unchecked_length = len(self._pieces), 0
        sample = self._tail[-_PROSE : -_PROSE // 2]
        may_be_a_file = self._is_data and not _RUN_ON_WORDS.fullmatch(sample)
        spans = (_DATA,) if may_be_a_file else (_PROSE, _DATA)
        return any(len(self._tail) >= span and _periodic(self._tail[-span:]) for span in spans)


def _periodic(text: str) -> bool:
    """Whether most of it is found again, a little further on."""
    return text.find(text[: -len(text) // _FEWEST_REPEATS], 1) > 0
