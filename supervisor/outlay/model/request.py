"""Conversations, kept encoded, and the requests made from them.

Current models reject edited history, so a conversation only grows. Each message is encoded once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from outlay.money.prices import Usage
from outlay_protocol.messages import ToolSpec

Block = dict[str, Any]
Mode = Literal["work", "words", "no_tools"]
"""`words` only asks for no tool call. `no_tools` forbids one, which loses the cached history."""

BYTES_PER_TOKEN = 3
"""For estimates. A bound counts a token for each byte."""
# These cover what the server adds: its prompt about tool use on the first call, and the framing of
# each turn after it.
_FIRST_MARGIN = 1_024
_TURN_MARGIN = 256
_CACHED = {"cache_control": {"type": "ephemeral"}}


def text_blocks(texts: Sequence[str]) -> list[Block]:
    return [{"type": "text", "text": text} for text in texts]


def text_of(content: Sequence[Block]) -> str:
    texts = (block["text"] for block in content if block["type"] == "text")
    return "\n\n".join(filter(str.strip, texts)).strip()


def has_thinking(content: Sequence[Block]) -> bool:
    return any("thinking" in block["type"] for block in content)


def _message(role: Literal["user", "assistant"], content: Sequence[Block]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode({"role": role, "content": content}))


def _content(message: msgspec.Raw) -> list[Block]:
    content: list[Block] = msgspec.json.decode(message)["content"]
    return content


def _marked(user: Sequence[Block]) -> msgspec.Raw:
    return _message("user", [*user[:-1], user[-1] | _CACHED])


@dataclass(slots=True)
class Conversation:
    """Whole exchanges only: it starts with the user and ends with the assistant."""

    messages: list[msgspec.Raw] = field(default_factory=list)
    encoded: int = 0
    """Its size in bytes."""
    tokens: int = 0
    """Its size as last reported, or else as last held. Hidden thinking makes bytes no guide."""
    likely_tokens: int = 0
    """The same, but estimated where it wasn't reported."""
    opening_tokens: int = 0
    """The smallest first prompt that was reported, in this or the ones that it replaced."""
    longest_results: int = 0
    """In bytes, those of one turn."""
    last_usage: Usage = field(default_factory=Usage)
    call_ids: set[str] = field(default_factory=set)

    @property
    def exchanges(self) -> int:
        return len(self.messages) // 2

    @property
    def cached(self) -> int:
        """How many tokens its last call left in the cache."""
        return self.last_usage.prompt - self.last_usage.input

    def append(
        self, user: Sequence[Block], assistant: Sequence[Block], usage: Usage, tokens: int
    ) -> None:
        asked, said = _message("user", user), _message("assistant", assistant)
        if self.messages:
            self.longest_results = max(self.longest_results, len(asked))
        elif usage.prompt:
            self.opening_tokens = min(self.opening_tokens or usage.prompt, usage.prompt)
        self.messages += asked, said
        self.encoded += len(asked) + len(said)
        prompt = usage.prompt or self.likely_tokens + len(asked) // BYTES_PER_TOKEN
        self.likely_tokens = prompt + (usage.output or len(said) // BYTES_PER_TOKEN)
        self.tokens, self.last_usage = tokens, usage
        self.call_ids.update(block["id"] for block in assistant if block["type"] == "tool_use")

    def afresh(self) -> "Conversation":
        """An empty one, with the same tools and system prompt."""
        return Conversation(opening_tokens=self.opening_tokens)


class Preamble:
    """What stays the same throughout a conversation."""

    def __init__(self, model: str, system: str, tools: Sequence[ToolSpec] = ()) -> None:
        self.model, self.system = model, system
        offered = [
            {"name": t.name, "description": t.description, "input_schema": t.input_schema}
            for t in tools
        ]
        self.tools = msgspec.Raw(msgspec.json.encode(offered)) if tools else None
        self.size = len(system.encode()) + len(self.tools or b"")


class Request:
    def __init__(
        self, preamble: Preamble, history: Conversation, user: list[Block], mode: Mode = "work"
    ) -> None:
        self._preamble, self._mode = preamble, mode
        self.model, self.history = preamble.model, history
        # Without tools there will be no next turn, and a cache write costs more than plain input.
        self.caching = mode != "no_tools" and preamble.tools is not None
        last = _marked(user) if self.caching and mode == "work" else _message("user", user)
        self._messages = [*history.messages, last]
        if self.caching and mode == "words":  # Read what is cached, and write no more.
            self._messages[-3] = _marked(_content(self._messages[-3]))

        most, likely = history.tokens + _TURN_MARGIN, history.likely_tokens
        if not history.messages:
            most, likely = preamble.size + _FIRST_MARGIN, preamble.size // BYTES_PER_TOKEN
            most = min(most, (history.opening_tokens or most) + _TURN_MARGIN)
        self.most_input = most + len(last)
        """A true upper bound on the prompt's tokens."""
        self.likely_input = min(likely, most) + len(last) // BYTES_PER_TOKEN
        self.size = preamble.size + history.encoded + len(last)

    @classmethod
    def again(cls, preamble: Preamble, history: Conversation) -> "Request":
        """The request that the conversation's last reply answered."""
        *earlier, user, _ = history.messages
        request = cls(preamble, Conversation(earlier, history.encoded), _content(user))
        request.likely_input = history.last_usage.prompt
        request.most_input = request.likely_input + _TURN_MARGIN
        return request

    def blocks(self) -> Iterator[Block]:
        """All that the model is sure to read. Some drop their earlier thinking."""
        yield {"text": self._preamble.system}
        for message in self._messages:
            yield from (block for block in _content(message) if "thinking" not in block["type"])

    def body(self, max_tokens: int, effort: str | None) -> bytes:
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
            if self._mode == "no_tools":
                body["tool_choice"] = {"type": "none"}
        if effort:
            body["output_config"] = {"effort": effort}
        return msgspec.json.encode(body)
