"""How much a model can write, and which efforts it takes. A refusal is free, and corrects this."""

import re
from typing import Literal, get_args

from outlay.model.failures import Failure

Effort = Literal["low", "medium", "high", "xhigh", "max"]

_EFFORTS: tuple[str, ...] = get_args(Effort)
_MOST_OUTPUT = 128_000
_LEAST_PLAUSIBLE = 1_024
_OLDER: tuple[tuple[str, int, tuple[str, ...]], ...] = (
    (r"claude-3|(haiku|sonnet)-4-5|sonnet-4(?![-.]\d\b)", 64_000, ()),
    (r"opus-4-1\b|opus-4(?![-.]\d\b)", 32_000, ()),
    (r"opus-4-5", 64_000, ("low", "medium", "high")),
    (r"(opus|sonnet)-4-6", _MOST_OUTPUT, ("low", "medium", "high", "max")),
)


class Abilities:
    def __init__(self, model: str) -> None:
        known = ((most, efforts) for pattern, most, efforts in _OLDER if re.search(pattern, model))
        self.most_output, self._efforts = next(known, (_MOST_OUTPUT, _EFFORTS))

    def effort(self, wanted: str | None) -> str | None:
        """The nearest that the model takes and that is no higher."""
        lower = _EFFORTS[: _EFFORTS.index(wanted) + 1] if wanted else ()
        return next((effort for effort in reversed(lower) if effort in self._efforts), None)

    def learn(self, failure: Failure, max_tokens: int, effort: str | None) -> bool:
        """Returns whether the request would now be a different one."""
        if failure.kind == "effort" and effort:
            self._efforts = tuple(each for each in self._efforts if each != effort)
            return True
        if failure.kind == "max_tokens" and max_tokens > _LEAST_PLAUSIBLE:
            named = map(int, re.findall(r"\d{4,7}", failure.message.replace(",", "")))
            lower = (number for number in named if _LEAST_PLAUSIBLE <= number < max_tokens)
            limit = max(lower, default=max(max_tokens // 2, _LEAST_PLAUSIBLE))
            self.most_output = min(self.most_output, limit)
            return True
        return False
