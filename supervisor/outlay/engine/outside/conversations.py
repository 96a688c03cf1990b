"""Bounds a program's prompt by recognising the conversation that it continues.

A token a byte is a true bound, but some three times too high. So a prompt is bounded by what the
server counted for an earlier one, plus a token a byte for each part that the earlier one lacked.
Any earlier prompt gives a true bound, and the right one gives a tight one.
"""

from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from outlay import events
from outlay.engine.outside.parts import (
    Opaque,
    Part,
    most_tokens,
    names_a_tool,
    parts_of,
    preamble_of,
    seal_of,
)
from outlay.engine.outside.refusals import unbounded
from outlay.engine.outside.request import OutsideRequest, blocks_in
from outlay.model.blocks import BYTES_PER_TOKEN, Block, text_blocks
from outlay.model.request import CACHE_SECONDS, FIRST_MARGIN, TURN_MARGIN
from outlay.money.prices import Usage
from outlay.recent import Recent

_MOST_PROMPTS, _MOST_THOUGHTS = 4_000, 100_000
_OTHER_TOKENIZER = 2
_AUTO = {"type": "auto"}

Recall = Callable[[str], AsyncIterator[tuple[events.ModelCalled, events.ModelReplied]]]
"""Gives a tenant's latest calls from the journal, each once."""


class Prompt(NamedTuple):
    most: int
    """A true upper bound, in tokens."""
    likely: int
    cached: int
    """How many of them are likely to be read from the cache."""
    opaque: str | None
    """The field, if any, that only the model's context window bounds."""
    digests: Sequence[int]
    keys: Sequence[int]
    """Under which a later prompt will look for it: its last turn's, tools' and preamble's."""


class _Counted(NamedTuple):
    digests: Sequence[int]
    tokens: int
    cached: int
    at: float


class _Thought(NamedTuple):
    model: str
    tokens: int
    in_wrap_up: bool


class _Sum(NamedTuple):
    most: int
    likely: int
    opaque: str | None


class Conversations:
    """A supervisor's memory of the prompts and the thinking that have passed through it."""

    def __init__(self, recall: Recall) -> None:
        self._recall = recall
        self._prompts: Recent[int, _Counted] = Recent(_MOST_PROMPTS)
        self._thoughts: Recent[int, _Thought] = Recent(_MOST_THOUGHTS)

    def size_up(
        self, request: OutsideRequest, tenant: str, window: int | None, now: float
    ) -> Prompt:
        """It changes nothing, so that it can run in a thread."""
        parts = preamble_of(request)
        scope = tenant, request.model
        tools = [part for part in parts if part.place[0] == "tools"]
        keys = [hash((scope, *(part.digest for part in some))) for some in (tools, parts)]
        for index, message in enumerate(request.messages):
            parts += (own := list(parts_of(message, index)))
            if not index or message["role"] == "assistant":
                keys.append(hash((scope, *(part.digest for part in own))))
        earlier = next(filter(None, map(self._prompts.get, reversed(keys))), None)
        new, dropped = _difference(parts, earlier.digests) if earlier else (parts, True)
        size, cached = self._sum(new, request, earlier), 0
        if earlier and dropped:
            doubted = _doubted(parts, new)
            sizes = self._sum(doubted, request, earlier), self._sum(parts, request, None)
            size = min(sizes, key=lambda each: (bool(each.opaque), each.most))
        elif earlier and now < earlier.at + CACHE_SECONDS:
            cached = earlier.cached
        most = size.most
        if size.opaque and not (most := window or 0):
            raise unbounded(size.opaque, "this block for a model of unknown context window")
        digests = array("q", (part.digest for part in parts))
        return Prompt(most, size.likely, cached, size.opaque, digests, (keys[-1], *keys[:2]))

    def remember(self, prompt: Prompt, usage: Usage, cleared: int, began: float) -> None:
        """`cleared` are the tokens that the server's own edits took out of it."""
        if usage.prompt:
            tokens, cached = usage.prompt + cleared, usage.prompt - usage.input
            turn, *starts = prompt.keys
            self._prompts[turn] = counted = _Counted(prompt.digests, tokens, cached, began)
            for start in starts:
                shortest = self._prompts.get(start)
                self._prompts[start] = (
                    shortest if shortest and shortest.tokens < tokens else counted
                )

    def remember_thinking(self, call: events.ModelCalled, reply: events.ModelReplied) -> None:
        tokens = reply.usage.output or call.max_tokens
        thought = _Thought(call.model, tokens, call.purpose == "proxied_wrap_up")
        for seal in filter(None, map(seal_of, reply.content)):
            self._thoughts[hash(seal)] = thought

    def knows_its_thinking(self, request: OutsideRequest) -> bool:
        return all(hash(seal) in self._thoughts for seal in _seals_in(request.messages))

    async def recall(self, tenant: str) -> None:
        """For a program that carries on a conversation from before, or from another replica."""
        async for call, reply in self._recall(tenant):
            self.remember_thinking(call, reply)

    def without_wrap_up_thinking(self, request: OutsideRequest) -> OutsideRequest:
        """That is bound to words which the program never saw, so the server would refuse it."""

        def is_stray(block: Block) -> bool:
            thought = self._thoughts.get(hash(seal)) if (seal := seal_of(block)) else None
            return bool(thought and thought.in_wrap_up)

        messages, edited = request.messages, False
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and any(
                map(is_stray, blocks := blocks_in(message["content"]))
            ):
                rest = [block for block in blocks if not is_stray(block)] or text_blocks(["…"])
                messages[index], edited = message | {"content": rest}, True
        return request.with_fields(messages=messages) if edited else request

    def _sum(self, parts: list[Part], request: OutsideRequest, earlier: _Counted | None) -> _Sum:
        written = thought = 0
        opaque = None
        for part in parts:
            try:
                if seal := seal_of(part.block):
                    thought += self._thinking(seal, request.model)
                else:
                    written += most_tokens(part, request)
            except Opaque:
                opaque = opaque or part.field
        same_preamble = not parts or parts[0].place[0] == "messages"
        # A wrap-up changes this alone, which is no reason to doubt the earlier count.
        written += TURN_MARGIN * ((request.fields.get("tool_choice") or _AUTO) != _AUTO)
        known = thought + (earlier.tokens if earlier else 0)
        most = known + written + (TURN_MARGIN if same_preamble else FIRST_MARGIN)
        return _Sum(most, known + written // BYTES_PER_TOKEN, opaque)

    def _thinking(self, seal: str, model: str) -> int:
        if not (thought := self._thoughts.get(hash(seal))):
            raise Opaque
        return thought.tokens * (1 if thought.model == model else _OTHER_TOKENIZER)


def _difference(parts: list[Part], earlier: Sequence[int]) -> tuple[list[Part], bool]:
    """The parts that are new, and whether any of the earlier ones is gone."""
    left, new = Counter(earlier), []
    for part in parts:
        if left[part.digest]:
            left[part.digest] -= 1
        else:
            new.append(part)
    return new, len(parts) - len(new) < len(earlier)


def _doubted(parts: list[Part], new: list[Part]) -> list[Part]:
    """After an edit, thinking that was left out may count, and a tool's name may stand for more."""
    fresh, has_new_tools = {part.place for part in new}, any(p.place[0] == "tools" for p in new)
    return [
        part
        for part in parts
        if part.place in fresh or seal_of(part.block) or (has_new_tools and names_a_tool(part))
    ]


def _seals_in(messages: Iterable[Block]) -> Iterable[str]:
    replies = (message["content"] for message in messages if message["role"] == "assistant")
    return filter(None, (seal_of(block) for reply in replies for block in blocks_in(reply)))
