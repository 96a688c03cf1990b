"""Follows each of a program's conversations by its tool calls, to see if one goes in circles."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec

from outlay import events
from outlay.engine.books.clock import Clock
from outlay.engine.books.stops import Stop
from outlay.engine.outside.request import OutsideRequest, blocks_in
from outlay.model.blocks import Block
from outlay.recent import Recent
from outlay.state.setbacks import LoopWatch
from outlay_protocol.text import shorten

_MOST_CALLS = 4_000
_LONGEST_RESULT = 2_000
_ABANDONED_AFTER = 600.0
"""A call that gives a program its typed answer never gets a result."""


@dataclass(slots=True, eq=False)
class Dialogue:
    """From a person's message as far as one reply. Several requests may carry it on from there."""

    replies: int = 0
    last_output: int = 0
    wrapped_up: bool = False
    loops: LoopWatch = field(default_factory=LoopWatch)
    has_branch: bool = False
    # In the run's time:
    replied_at: float = 0.0
    asked_at: float = 0.0
    last_call_took: float = 0.0
    earlier_tools_took: float = math.inf

    @property
    def stuck(self) -> Stop | None:
        return Stop("stuck", self.loops.stuck) if self.loops.stuck else None

    @property
    def tools_took(self) -> float:
        return self.asked_at - self.replied_at if self.replies else math.inf

    @property
    def time_to_go_on(self) -> float:
        """For one more call, its tools and a wrap-up. One slow tool doesn't make the next so."""
        tools = min(self.tools_took, self.earlier_tools_took) if self.replies else 0
        return 2.2 * self.last_call_took + tools


class Dialogues:
    def __init__(self, worker: str, clock: Clock) -> None:
        self._worker, self._clock = worker, clock
        self._of_call: Recent[str, Dialogue] = Recent(_MOST_CALLS)
        self._unanswered: Recent[str, Block] = Recent(_MOST_CALLS)
        self._under_way: Recent[Dialogue, float] = Recent(_MOST_CALLS)

    @contextmanager
    def following(
        self, request: OutsideRequest
    ) -> Iterator[tuple[Dialogue, list[events.ToolSeen]]]:
        """With the results that are news, which those in a retry are not."""
        dialogue, seen = Dialogue(), []
        for result in request.latest_blocks():
            name = str(result.get("tool_use_id"))
            if not (asker := self._of_call.get(name)):
                continue
            dialogue = asker
            if call := self._unanswered.pop(name, None):
                text, failed = result_text(result), bool(result.get("is_error"))
                asker.loops.observe(call["name"], call["input"], text, failed, asker.replies)
                shown = shorten(text, _LONGEST_RESULT)
                seen.append(events.ToolSeen(self._worker, name, call["name"], shown, failed))
        dialogue.asked_at = self._clock.now()
        if request.may_call_tools:
            self._under_way[dialogue] = dialogue.asked_at
        try:
            yield dialogue, seen
        finally:
            self._under_way.pop(dialogue, None)

    def replied(self, dialogue: Dialogue, reply: events.ModelReplied) -> None:
        if not (calls := [block for block in reply.content if block["type"] == "tool_use"]):
            return
        longer = Dialogue(
            dialogue.replies + 1,
            reply.usage.output,
            dialogue.wrapped_up,
            # Branches that make the same call are not going in circles, so each is watched apart.
            LoopWatch() if dialogue.has_branch else dialogue.loops,
            replied_at=reply.elapsed,
            last_call_took=reply.elapsed - dialogue.asked_at,
            earlier_tools_took=dialogue.tools_took,
        )
        dialogue.has_branch = True
        if not longer.wrapped_up:
            self._under_way[longer] = reply.elapsed
        for call in calls:
            self._of_call[call["id"]], self._unanswered[call["id"]] = longer, call

    def beside(self, dialogue: Dialogue) -> int:
        """How many others are under way."""
        long_ago = self._clock.now() - _ABANDONED_AFTER
        while next(iter(self._under_way.values()), math.inf) < long_ago:
            self._under_way.popitem(last=False)
        return len(self._under_way) - (dialogue in self._under_way)


def result_text(result: Block) -> str:
    """Two pictures may differ, though what is said of them doesn't."""

    def text(block: Block) -> str:
        if block.get("type") == "text":
            return str(block.get("text"))
        return f"[{block.get('type')} #{hash(msgspec.json.encode(block)) % 16**8:08x}]"

    return "\n".join(map(text, blocks_in(result.get("content"))))
