"""Conversations, kept encoded, and the requests made from them.

Current models reject edited history, so a conversation only grows. Each message is encoded once.
"""

import base64
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from outlay.model.blocks import BYTES_PER_TOKEN, Block, flattened, has_thinking, size_of
from outlay.money.prices import Usage
from outlay_protocol.attachments import Picture
from outlay_protocol.messages import ToolSpec

Mode = Literal["work", "words", "no_tools"]
"""`words` only asks for no tool call. `no_tools` forbids one, which loses the cached history."""

# These cover what the server adds: its prompt about tool use on the first call, and the framing of
# each turn after it.
FIRST_MARGIN = 1_024
TURN_MARGIN = 256
CACHE_SECONDS = 300.0
"""From the start of the call that last used it."""
_ROLES: tuple[Literal["user", "assistant"], ...] = ("user", "assistant")
_DATA = re.compile(rb'("type":"base64","media_type":"image/\w+","data":")([^"]+)')
_CACHED = {"cache_control": {"type": "ephemeral"}}


def _message(role: Literal["user", "assistant"], content: Sequence[Block]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode({"role": role, "content": content}))


def _content(message: msgspec.Raw) -> list[Block]:
    content: list[Block] = msgspec.json.decode(message)["content"]
    return content


def _data_by_place(pictures: Sequence[Picture]) -> dict[bytes, bytes]:
    return {b"#%d" % n: base64.b64encode(picture.data) for n, picture in enumerate(pictures)}


def _marked(user: Sequence[Block]) -> msgspec.Raw:
    return _message("user", [*user[:-1], user[-1] | _CACHED])


@dataclass(slots=True)
class Conversation:
    """Whole exchanges only: it starts with the user and ends with the assistant.

    A follow-up stores one in its first event, so these fields are a stored format.
    """

    messages: list[msgspec.Raw] = field(default_factory=list)
    encoded: int = 0
    """The size of its text, in bytes."""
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
    pictures: int = 0
    """The most tokens that its pictures may come to."""
    counted_by: str | None = None
    """The model that reported its tokens. Another may count them differently."""

    @property
    def exchanges(self) -> int:
        return len(self.messages) // 2

    @property
    def cached(self) -> int:
        """How many tokens its last call left in the cache."""
        return self.last_usage.prompt - self.last_usage.input

    def append(
        self,
        user: Sequence[Block],
        assistant: Sequence[Block],
        usage: Usage,
        tokens: int,
        model: str,
    ) -> None:
        asked, said = _message("user", user), _message("assistant", assistant)
        size = size_of(user, len(asked))
        if model != self.counted_by:
            self.counted_by, self.opening_tokens = model, 0
        if self.messages:
            self.longest_results = max(self.longest_results, size.most)
        elif usage.prompt:
            self.opening_tokens = min(self.opening_tokens or usage.prompt, usage.prompt)
        self.messages += asked, said
        self.encoded += size.text + len(said)
        self.pictures += size.pictures
        prompt = usage.prompt or self.likely_tokens + size.likely
        self.likely_tokens = prompt + (usage.output or len(said) // BYTES_PER_TOKEN)
        self.tokens, self.last_usage = tokens, usage
        self.call_ids.update(block["id"] for block in assistant if block["type"] == "tool_use")

    def afresh(self) -> "Conversation":
        """An empty one, with the same tools and system prompt."""
        return Conversation(opening_tokens=self.opening_tokens, counted_by=self.counted_by)

    def without_data_of(self, pictures: Sequence[Picture]) -> "Conversation":
        """To store beside those pictures."""
        return self._swapped({data: place for place, data in _data_by_place(pictures).items()})

    def with_data_of(self, pictures: Sequence[Picture]) -> "Conversation":
        return self._swapped(_data_by_place(pictures))

    def _swapped(self, swaps: dict[bytes, bytes]) -> "Conversation":
        def swap(message: msgspec.Raw) -> msgspec.Raw:
            return msgspec.Raw(
                _DATA.sub(lambda at: at[1] + swaps.get(at[2], at[2]), bytes(message))
            )

        messages = [*map(swap, self.messages)] if swaps else [*self.messages]
        return replace(self, messages=messages, call_ids={*self.call_ids})

    def without_thinking(self) -> "Conversation":
        """One that can go on under other tools or instructions, to which thinking is bound."""
        messages = [
            _message(role, [block for block in _content(message) if not has_thinking([block])])
            for role, message in zip(itertools.cycle(_ROLES), self.messages)
        ]
        return replace(self, messages=messages, counted_by=None)


class Preamble:
    """What stays the same throughout a conversation."""

    def __init__(
        self, model: str, system: str, tools: Sequence[ToolSpec] = (), *, shared: bool = False
    ) -> None:
        """One that is `shared` with other conversations is worth caching for a single turn."""
        self.model, self.system, self.shared = model, system, shared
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
        # A cache write costs more than plain input, so it is only for what will be read again.
        goes_on = mode != "no_tools" and (preamble.tools is not None or bool(history.messages))
        self.caching = goes_on or preamble.shared
        last = _marked(user) if goes_on and mode == "work" else _message("user", user)
        self._messages = [*history.messages, last]
        if goes_on and mode == "words":  # Read what is cached, and write no more.
            self._messages[-3] = _marked(_content(self._messages[-3]))

        new, counted = size_of(user, len(last)), history.counted_by == self.model
        most, likely = history.tokens + TURN_MARGIN, history.likely_tokens
        if not history.messages:
            most, likely = preamble.size + FIRST_MARGIN, preamble.size // BYTES_PER_TOKEN
            most = min(most, (counted * history.opening_tokens or most) + TURN_MARGIN)
        elif not counted:  # Its last count still stands for the thinking that has no bytes.
            most += preamble.size + FIRST_MARGIN + history.encoded + history.pictures
        self.most_input = most + new.most
        """A true upper bound on the prompt's tokens."""
        self.likely_input = min(likely, most) + new.likely
        self.size = preamble.size + history.encoded + new.text

    @classmethod
    def again(cls, preamble: Preamble, history: Conversation) -> "Request":
        """The request that the conversation's last reply answered."""
        *earlier, user, _ = history.messages
        request = cls(preamble, Conversation(earlier), _content(user))
        request.size = preamble.size + history.encoded
        request.likely_input = history.last_usage.prompt
        request.most_input = request.likely_input + TURN_MARGIN
        return request

    def blocks(self) -> Iterator[Block]:
        """All that the model is sure to read. Some drop their earlier thinking."""
        yield {"text": self._preamble.system}
        for message in self._messages:
            yield from (each for each in flattened(_content(message)) if not has_thinking([each]))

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
