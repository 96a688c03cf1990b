"""One attempt's reply, put together as it streams, so that a cut one still says what is known."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec

from outlay.model.blocks import Block, has_thinking
from outlay.model.counts import Charge, Counts, believable, charge
from outlay.model.failures import Failure, refusal
from outlay.model.repetition import Writing
from outlay.money.prices import Tariff, Usage
from outlay.money.quote import Quote
from outlay_protocol.budget import NOTHING
from outlay_protocol.text import well_formed

_DEEPEST_ARGUMENTS = 64
_BOUNDED_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use")
_OTHER_WORDS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_DELTA_FIELDS = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}


class Reply(msgspec.Struct):
    earlier_ids: Collection[str] = ()
    """Those of the conversation's tool calls so far."""
    on_content: Callable[[], None] | None = None
    on_text: Callable[[str], None] | None = None
    may_leave: Callable[[], bool] = lambda: True
    """Asked as late as can be, since the process may have been frozen on the way."""
    # What it was asked for with.
    max_tokens: int = 0
    effort: str | None = None
    billable: bool = False
    """False only while it is certain that the attempt cost nothing."""
    complete: bool = False
    failure: Failure | None = None
    id: str | None = None
    request_id: str | None = None
    stop_reason: str | None = None
    explanation: str | None = None
    malformed: bool = False
    """One of its tool calls can't be read."""
    repeats: bool = False
    """It was saying the same thing over and over when it was cut off."""
    content: list[Block] = []
    counts: Counts = msgspec.field(default_factory=Counts)
    cleared: int = 0
    """The tokens that the server's own edits took out of the prompt."""
    closed: bool = False
    """Its last event has come."""
    _summary: dict[str, Any] | None = None
    _blocks: list[Block] = []
    _places: dict[int, int] = {}
    """In `_blocks`, by index. Some gateways give every block the same."""
    _writings: dict[tuple[int, str], Writing] = {}

    @property
    def begun(self) -> bool:
        return bool(self._blocks)

    @property
    def over(self) -> bool:
        """Nothing more of use will come."""
        return self.closed or bool(self.stop_reason or self.failure)

    @property
    def thought(self) -> bool:
        return has_thinking(self.content)

    @property
    def stopped_short(self) -> bool:
        """It was cut below its limit: the server has a lower one, or didn't count it all."""
        cut = self.stop_reason == "max_tokens"
        return cut and 0 < self.counts.usage.output < 0.9 * self.max_tokens

    @property
    def error(self) -> str | None:
        if self.failure:
            return self.failure.message
        if self.repeats:
            return "The reply only repeated itself, and was cut off."
        return None if self.complete else "The call was interrupted."

    def charge(
        self, quote: Quote, at_end: Tariff, size: int, blocks: Callable[[], Iterable[Block]]
    ) -> Charge:
        """`blocks` are what the model is sure to have read, and `size` their bytes."""
        if not self.billable:
            return Charge(Usage(), NOTHING, 0)
        usage = self.counts.usage
        window = at_end.context_window and max(at_end.context_window, quote.prompt)
        prompt = believable(usage.prompt, size, blocks, window)
        # Cut below its limit, with thinking that can't be seen, it may have written all of it.
        counted = self.complete and self.counts.final and not (self.thought and self.stopped_short)
        output = counted and believable(usage.output, math.inf, lambda: self.content, window)
        return charge(quote, self.max_tokens, usage, at_end, prompt=prompt, output=output)

    def take(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._write(event["index"], event["delta"])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "message_start":
                self.id = event["message"].get("id")
                self.counts.take(event["message"].get("usage"), final=False)
            case "message_delta":
                self._count_cleared(event)
                self._stop(event.get("delta") or {}, event.get("usage"))
            case "message_stop":
                self._close()
            case "message":  # Unstreamed, which some gateways send whatever was asked.
                self.id = event.get("id")
                self._count_cleared(event)
                for index, block in enumerate(event["content"]):
                    self._start(index, block)
                self._stop(event, event.get("usage"))
                self._close()
            case kind if kind == "error" or (not kind and event.get("error")):
                self.fail(refusal(200, event, {}))

    def fail(self, failure: Failure) -> None:
        """The server has said that it gave up, which is free if it had written nothing."""
        if not self.stop_reason:
            self.failure, self.billable = failure, self.begun

    def finish(self) -> None:
        """Put together what came. A reply that has its stop reason needs no closing event."""
        self.complete = self.closed or bool(self.stop_reason)
        if self.stop_reason:  # What ends by itself was no loop.
            cut = self.stop_reason in ("max_tokens", "model_context_window_exceeded")
            self.repeats = cut and any(each.repeats() for each in self._writings.values())
        for (place, name), writing in self._writings.items():
            self._blocks[place][name] = str(self._blocks[place].get(name) or "") + writing.text()
        for block in self._blocks:
            self._add({name: _storable(value) for name, value in block.items()})

    def _start(self, index: int, block: Block) -> None:
        if self.on_content and not self.begun:
            self.on_content()
        self._blocks.append(block | {"type": str(block["type"])})
        self._places[index] = len(self._blocks) - 1
        if self.on_text and block["type"] == "text":
            self.on_text(f"\n\n{block.get('text') or ''}")

    def _write(self, index: int, delta: dict[str, Any]) -> None:
        name = _DELTA_FIELDS.get(delta["type"])
        if name == "text" and index not in self._places:
            self._start(index, {"type": "text"})
        if name:
            if (key := (self._places[index], name)) not in self._writings:
                self._writings[key] = Writing(is_data=name == "partial_json")
            self.repeats |= self._writings[key].add(delta[name])
        if name == "text" and self.on_text:
            self.on_text(delta[name])

    def _stop(self, delta: dict[str, Any], usage: object) -> None:
        if reason := delta.get("stop_reason"):
            self.stop_reason = _OTHER_WORDS.get(reason, str(reason))
            self.explanation = (delta.get("stop_details") or {}).get("explanation")
        self._summary = {"usage": usage}
        self.counts.take(usage, final=bool(self.stop_reason))

    def _count_cleared(self, event: dict[str, Any]) -> None:
        for edit in (event.get("context_management") or {}).get("applied_edits") or ():
            self.cleared += int(edit.get("cleared_input_tokens") or 0)

    def _close(self) -> None:
        self.closed = True
        if self._summary and not (self.stop_reason or self.failure):  # All but the reason came.
            cut = self.counts.usage.output >= self.max_tokens
            self._stop({"stop_reason": "max_tokens" if cut else "end_turn"}, **self._summary)

    def _add(self, block: Block) -> None:
        """Blocks go back as they came, since models take any change for an edit of history."""
        if block["type"] not in _BOUNDED_BLOCKS:
            message = f"The server sent a {block['type']} block, whose cost can't be bounded."
            self.failure = Failure(message, "fatal")
        elif block["type"] == "tool_use":
            self._add_call(block)
        elif block["type"] != "text":
            self.content.append(block)
        elif block.get("text"):  # The API refuses an empty one.
            self.content.append(block | {"text": str(block["text"])})

    def _add_call(self, block: Block) -> None:
        written = block.pop("partial_json", None) or block.get("input") or {}
        if (arguments := _arguments(written)) is None:
            self.malformed, arguments = (
                True,
                {"unreadable": written if isinstance(written, str) else ""},
            )
        given = str(block.get("id") or "call")
        call = block | {"id": given, "name": str(block.get("name")), "input": arguments}
        if call not in self.content:  # If it is, the server has sent one call twice.
            taken = {earlier.get("id") for earlier in self.content}
            names = itertools.chain([given], (f"{given}_{n}" for n in itertools.count(2)))
            unused = (name for name in names if name not in taken and name not in self.earlier_ids)
            self.content.append(call | {"id": next(unused)})


def _storable(value: Any) -> Any:
    return well_formed(value) if isinstance(value, str) else value


def _arguments(written: Any) -> dict[str, Any] | None:
    try:
        # Weaker models put the whole object in a string.
        for _ in range(2):
            written = msgspec.json.decode(written) if isinstance(written, str) else written
    except (msgspec.DecodeError, RecursionError):
        return None
    return written if isinstance(written, dict) and not _too_deep(written) else None


def _too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth >= _DEEPEST_ARGUMENTS or any(_too_deep(each, depth + 1) for each in inner)
