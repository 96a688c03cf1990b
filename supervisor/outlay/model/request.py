"""Conversations, kept encoded, and the requests made from them.

Current models reject edited history, so a conversation only grows. Each message is encoded once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from outlay.money.prices import Usage
from outlay_protocol.messages import ToolSpec

Block = dict[str, Any]

# A token is at least one byte. These cover what the server adds: its prompt about tool use on the
# first call, and the framing of each turn after it.
_FIRST_MARGIN = 1_024
_TURN_MARGIN = 256
_CACHED = {"cache_control": {"type": "ephemeral"}}


def text_blocks(texts: Sequence[str]) -> list[Block]:
    return [{"type": "text", "text": text} for text in texts]


def text_of(content: Sequence[Block]) -> str:
    return "\n\n".join(block["text"] for block in content if block["type"] == "text").strip()


def _message(role: Literal["user", "assistant"], content: Sequence[Block]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode({"role": role, "content": content}))


@dataclass(slots=True)
class Conversation:
    """Whole exchanges only: it starts with the user and ends with the assistant."""

    messages: list[msgspec.Raw] = field(default_factory=list)
    tokens: int = 0
    """Its size as last reported, or else as last held. Hidden thinking makes bytes no guide."""
    last_usage: Usage = field(default_factory=Usage)

    @property
    def exchanges(self) -> int:
        return len(self.messages) // 2

    @property
    def cached(self) -> int:
        """How many tokens the next call is likely to read from the cache, going by the last."""
        usage = self.last_usage
        return usage.cache_read and usage.cache_read + usage.cache_write

    def append(
        self, user: Sequence[Block], assistant: Sequence[Block], usage: Usage, tokens: int
    ) -> None:
        self.messages += _message("user", user), _message("assistant", assistant)
        self.tokens, self.last_usage = tokens, usage


class Preamble:
    """What stays the same throughout a conversation."""

    def __init__(
        self, model: str, effort: str | None, system: str, tools: Sequence[ToolSpec] = ()
    ) -> None:
        self.model, self.effort, self.system = model, effort, system
        offered = [
            {"name": t.name, "description": t.description, "input_schema": t.input_schema}
            for t in tools
        ]
        self.tools = msgspec.Raw(msgspec.json.encode(offered)) if tools else None
        self.size = len(system.encode()) + len(self.tools or b"")


class Request:
    def __init__(
        self, preamble: Preamble, history: Conversation, user: list[Block], *, may_call: bool = True
    ) -> None:
        self._preamble, self._may_call = preamble, may_call
        self.model = preamble.model
        # Without tools there will be no next turn, and a cache write costs more than plain input.
        self.caching = may_call and preamble.tools is not None
        if self.caching:
            user = [*user[:-1], user[-1] | _CACHED]
        self._messages = [*history.messages, _message("user", user)]
        known = history.tokens + _TURN_MARGIN if history.messages else preamble.size + _FIRST_MARGIN
        self.most_input = known + len(self._messages[-1])
        """A true upper bound on the prompt's tokens."""

    def body(self, max_tokens: int) -> bytes:
        preamble = self._preamble
        system = {"type": "text", "text": preamble.system} | (_CACHED if self.caching else {})
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": max_tokens,
            "stream": True,
            "system": [system],
            "messages": self._messages,
        }
        if preamble.tools is not None:
            body["tools"] = preamble.tools
            if not self._may_call:
                body["tool_choice"] = {"type": "none"}
        if preamble.effort:
            body["output_config"] = {"effort": preamble.effort}
        return msgspec.json.encode(body)
