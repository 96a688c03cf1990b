"""Follows each of a program's conversations by its tool calls, to see if one goes in circles."""

from dataclasses import dataclass, field

import msgspec

from outlay import events
from outlay.engine.books.stops import Stop
from outlay.engine.outside.request import OutsideRequest, blocks_in
from outlay.model.blocks import Block
from outlay.recent import Recent
from outlay.state.setbacks import LoopWatch
from outlay_protocol.text import shorten

_MOST_CALLS = 4_000
_LONGEST_RESULT = 2_000


@dataclass(slots=True)
class Dialogue:
    """From a person's message as far as one reply. Several requests may carry it on from there."""

    replies: int = 0
    last_output: int = 0
    wrapped_up: bool = False
    loops: LoopWatch = field(default_factory=LoopWatch)
    has_branch: bool = False

    @property
    def stuck(self) -> Stop | None:
        return Stop("stuck", self.loops.stuck) if self.loops.stuck else None


class Dialogues:
    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._of_call: Recent[str, Dialogue] = Recent(_MOST_CALLS)
        self._unanswered: Recent[str, Block] = Recent(_MOST_CALLS)

    def continued_by(self, request: OutsideRequest) -> tuple[Dialogue, list[events.ToolSeen]]:
        """With the results that are news, which those in a retry are not."""
        dialogue, seen = None, []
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
        return dialogue or Dialogue(), seen

    def replied(self, dialogue: Dialogue, reply: events.ModelReplied) -> None:
        if not (calls := [block for block in reply.content if block["type"] == "tool_use"]):
            return
        # Branches that make the same call are not going in circles, so each is watched apart.
        loops = LoopWatch() if dialogue.has_branch else dialogue.loops
        dialogue.has_branch = True
        longer = Dialogue(dialogue.replies + 1, reply.usage.output, dialogue.wrapped_up, loops)
        for call in calls:
            self._of_call[call["id"]], self._unanswered[call["id"]] = longer, call


def result_text(result: Block) -> str:
    """Two pictures may differ, though what is said of them doesn't."""

    def text(block: Block) -> str:
        if block.get("type") == "text":
            return str(block.get("text"))
        return f"[{block.get('type')} #{hash(msgspec.json.encode(block)) % 16**8:08x}]"

    return "\n".join(map(text, blocks_in(result.get("content"))))
