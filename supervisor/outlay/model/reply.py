"""One attempt's reply, put together as it streams, so that a cut one still says what is known."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from outlay.model.request import Block
from outlay.money.prices import Usage
from outlay_protocol.text import well_formed

_DEEPEST_ARGUMENTS = 64
_BOUNDED_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use")
_DELTA_FIELDS = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}


@dataclass(frozen=True)
class Failure:
    message: str
    kind: Literal["passing", "unreachable", "too_long", "request", "fatal"]
    """After a fatal one, no other call would work either."""
    retry_after: float = 0.0

    @property
    def retryable(self) -> bool:
        return self.kind in ("passing", "unreachable")


@dataclass
class Reply:
    billable: bool = False
    """False only while it is certain that the attempt cost nothing."""
    complete: bool = False
    failure: Failure | None = None
    id: str | None = None
    stop_reason: str | None = None
    explanation: str | None = None
    malformed: bool = False
    """One of its tool calls can't be read."""
    content: list[Block] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    counted: bool = False
    """The server has given its final count of the output."""
    _usage: dict[str, Any] = field(default_factory=dict)
    _blocks: dict[int, Block] = field(default_factory=dict)
    _pieces: dict[tuple[int, str], list[str]] = field(default_factory=dict)

    def take(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if name := _DELTA_FIELDS.get(delta["type"]):
                    self._pieces.setdefault((event["index"], name), []).append(delta[name])
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "message_start":
                self.id = event["message"].get("id")
                self._count(event["message"].get("usage"))
            case "message_delta":
                self.stop_reason = event["delta"].get("stop_reason")
                self.explanation = (event["delta"].get("stop_details") or {}).get("explanation")
                self._count(event.get("usage"))
                self.counted = (event.get("usage") or {}).get("output_tokens") is not None
            case "message_stop":
                self._assemble()
                self.complete = True
            case "error":
                message = (event.get("error") or {}).get("message", "no reason given")
                self.failure = Failure(f"The stream ended in an error: {message}", "passing")

    def _count(self, usage: dict[str, Any] | None) -> None:
        # Counts are cumulative, and a later report omits what it doesn't know.
        self._usage |= {name: value for name, value in (usage or {}).items() if value is not None}
        self.usage = Usage.reported(self._usage)

    def _assemble(self) -> None:
        for (index, name), pieces in self._pieces.items():
            block = self._blocks[index]
            block[name] = well_formed((block.get(name) or "") + "".join(pieces))
        for block in self._blocks.values():
            if block["type"] not in _BOUNDED_BLOCKS:
                message = f"The server sent a {block['type']} block, whose cost can't be bounded."
                self.failure = Failure(message, "fatal")
            elif block["type"] == "tool_use":
                self._add_call(block)
            elif block["type"] != "text":
                self.content.append(block)
            elif block["text"].strip():
                self.content.append({"type": "text", "text": block["text"]})

    def _add_call(self, block: Block) -> None:
        try:
            written = block.get("partial_json")
            arguments = msgspec.json.decode(written) if written else block.get("input") or {}
        except (msgspec.DecodeError, RecursionError):
            arguments = None
        call = {"type": "tool_use", "id": str(block["id"]), "name": str(block["name"])}
        repeated = any(earlier.get("id") == call["id"] for earlier in self.content)
        if repeated or not isinstance(arguments, dict) or _too_deep(arguments):
            self.malformed = True
        else:
            self.content.append(call | {"input": arguments})


def _too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth >= _DEEPEST_ARGUMENTS or any(_too_deep(each, depth + 1) for each in inner)
