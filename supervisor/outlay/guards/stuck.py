"""Tell a worker that is going round in circles from one that is getting somewhere.

Two rules decide: the same call with the same result several times in a row, and a store of
patience that wasted calls spend and useful ones refill. docs/stuck-detector.md explains both.
"""

import json
import re
from collections import deque
from operator import attrgetter
from typing import Literal

import msgspec

Verdict = Literal["ok", "warn", "stop"]

MEMORY = 64  # calls
MOST_IN_A_ROW = 4

FIRST_PATIENCE = 15
MOST_PATIENCE = 24
LOW_PATIENCE = 8
REPEAT_COST = 3
REWORDING_COST = 6
FAILURE_COST = 1
CALLS_TO_RECOVER = 3

# Longer arguments are content rather than a request, and too big to keep.
LONGEST_REWORDING = 2000

_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False).encode
_WORD = re.compile(r"\w+|[^\x00-\x7f]")  # a symbol such as an emoji is a word too
# Other numbers stay: a falling count of failures, or the next page, is progress.
_NOISE = re.compile(
    r"""\d (?<![\d.]\d) (?:
        \d? :\d\d:\d\d (?:[.,]\d+)?                 # a time of day
      | \d*+ (?:\.\d++)? \ ? (?:ms|s|seconds) \b    # a duration
      | (?<=\ at\ 0) x[0-9a-f]+                     # an object's address
    )""",
    re.VERBOSE,
)


class _Step(msgspec.Struct, frozen=True, gc=False):
    """Hashes, which never leave this process."""

    call: int
    result: int


class StuckDetector:
    """Watches one worker's tool calls. It warns at least one step before it stops.

    `reason` is a clause about the rule that last fired, for the model and the user to read.
    """

    def __init__(self) -> None:
        self.reason = ""
        self._steps: deque[_Step] = deque(maxlen=MEMORY)
        self._last_wording: _Wording | None = None
        self._last_was_new = False
        self._in_a_row = 0
        self._patience = FIRST_PATIENCE
        self._calls_to_recover = 0  # a warning stands while this is above zero

    def observe(self, tool: str, args: object, result: str, is_error: bool) -> Verdict:
        """Take in one finished call. `args` is any JSON value."""
        arguments = _canonical(args)
        step = _Step(hash((tool, arguments)), hash(_NOISE.sub("#", result)))
        wording = None
        if len(arguments) <= LONGEST_REWORDING:
            wording = _Wording(hash((tool, result)), arguments)

        known_call = step.call in map(attrgetter("call"), self._steps)
        known_result = step.result in map(attrgetter("result"), self._steps)
        # A refused repeat gets the refusal's text, not the result that the call had before.
        repeat = step in self._steps or (known_call and known_result and is_error)

        cost, complaint = -1, ""
        if repeat and is_error:
            cost, complaint = REPEAT_COST + FAILURE_COST, "repeating earlier ones and failing"
        elif repeat and self._last_was_new:
            cost = 0  # checking on the effect of something new
        elif repeat:
            cost, complaint = REPEAT_COST, "repeating earlier ones and getting the same results"
        elif wording is not None and wording.rewords(self._last_wording):
            cost, complaint = REWORDING_COST, "rewording a request and getting the same result"
        elif is_error:
            # A new error is news: it costs patience, but is never the call that ends the work.
            cost, complaint = (
                FAILURE_COST,
                "failing with errors seen before" if known_result else "",
            )

        self._patience = max(0, min(self._patience - cost, MOST_PATIENCE))
        self._in_a_row = self._in_a_row + 1 if self._steps and step == self._steps[-1] else 1
        self._steps.append(step)
        self._last_wording = wording
        self._last_was_new = cost < 0 and not known_call
        if cost < 0:
            self._calls_to_recover = max(0, self._calls_to_recover - 1)
        return self._judge(complaint)

    def _judge(self, complaint: str) -> Verdict:
        if self._in_a_row >= MOST_IN_A_ROW - 1:
            self.reason = f"the same call got the same result {self._in_a_row} times in a row"
        elif complaint and self._patience <= LOW_PATIENCE:
            self.reason = f"recent calls kept {complaint}"
        else:
            return "ok"
        warned = self._calls_to_recover > 0
        self._calls_to_recover = CALLS_TO_RECOVER
        spent = self._in_a_row >= MOST_IN_A_ROW or self._patience == 0
        return "stop" if warned and spent else "warn"


class _Wording(msgspec.Struct, frozen=True, gc=False):
    outcome: int
    arguments: str

    def rewords(self, other: "_Wording | None") -> bool:
        """Whether words were only added or only dropped, to no effect.

        Swapping one word for another doesn't count: that is how a list is worked through.
        """
        if other is None or other.outcome != self.outcome:
            return False
        fewer, more = sorted((_WORD.findall(each.arguments) for each in (self, other)), key=len)
        remaining = iter(more)
        return all(word in remaining for word in fewer)
