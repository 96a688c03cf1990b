"""Counts a prompt's tokens, signs and checks its thinking, and caches its prefixes."""

import hashlib
import math
from collections import OrderedDict
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec

from outlay.testing.rules import Refused, check_images, image_size, is_before
from outlay.testing.script import Json, blocks, tool_choice

BYTES_PER_TOKEN = 3.5
TOOL_BLOCK_TOKENS = 10
_TOOL_PREAMBLE_TOKENS = 350
_MESSAGE_TOKENS = 3
_PATCH_SIDE = 28
_MOST_IMAGE_TOKENS = 4_784
_MOST_IMAGE_TOKENS_BEFORE_4_7 = 1_568

_MOST_BREAKPOINTS = 4
_LOOKBACK_BLOCKS = 20
_SHORTEST_CACHED = 1_024
_OTHER_SHORTEST_CACHED = {"-5-5": 512, "haiku-4-5": 4_096}
_LIFETIMES = {"5m": 300, "1h": 3_600}
_MOST_REMEMBERED = 20_000

_encode = msgspec.json.Encoder(order="deterministic").encode
_image_sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
"""By digest, since every turn sends the earlier images again."""

Key = TypeVar("Key")
Value = TypeVar("Value")


def tokens_in(size: int) -> int:
    """The tokens in so many bytes of UTF-8."""
    return -int(-size // BYTES_PER_TOKEN)


def remember(table: OrderedDict[Key, Value], key: Key, value: Value) -> None:
    """Store a value, and forget the oldest once the table is full."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > _MOST_REMEMBERED:
        table.popitem(last=False)


class Prefix(NamedTuple):
    """The prompt up to the end of one block."""

    tokens: int
    digest: bytes
    setting: str
    """What else must be the same for the cache to hold it."""


class Prompt:
    """A request's tools, system text and messages, in the order that the model reads them."""

    def __init__(self, body: Json) -> None:
        self.tokens = _TOOL_PREAMBLE_TOKENS if body.get("tools") else 0
        self.prefixes: list[Prefix] = []
        self.breakpoints: dict[int, str] = {}
        """The lifetime asked for, by index in `prefixes`."""
        self._history = hashlib.sha256()
        self._setting: str = body["model"]
        self._images: list[tuple[int, int]] = []
        is_older = is_before(body["model"], (4, 7))
        self._most_image_tokens = _MOST_IMAGE_TOKENS_BEFORE_4_7 if is_older else _MOST_IMAGE_TOKENS
        others = (n for part, n in _OTHER_SHORTEST_CACHED.items() if part in body["model"])
        self.shortest_cached = next(others, _SHORTEST_CACHED)

        for tool in body.get("tools") or ():
            self._read(tool)
        for block in blocks(body.get("system")):
            self._read(block)
        self._setting += f" {tool_choice(body)} {body.get('thinking')}"
        for index, message in enumerate(body["messages"]):
            before = self.fingerprint
            self._history.update(message["role"].encode())
            self.tokens += _MESSAGE_TOKENS
            for block in blocks(message["content"]):
                if block["type"] == "thinking":
                    self.tokens += _hidden_tokens(block, before, f"messages.{index}")
                self._read(block)
        self._mark(body)
        check_images(body["model"], self._images)
        if len(self.breakpoints) > _MOST_BREAKPOINTS:
            raise Refused(f"At most {_MOST_BREAKPOINTS} blocks may have cache_control")

    @property
    def fingerprint(self) -> str:
        return self._history.hexdigest()[:16]

    def sign(self, thinking_tokens: int) -> str:
        """A signature that carries the hidden length and binds it to this history."""
        return _signature(str(thinking_tokens), self.fingerprint)

    def _read(self, block: Json) -> None:
        meaning, framing = _meaning(block)
        self._history.update(block.get("type", "custom").encode() + meaning)
        self.tokens += framing + tokens_in(len(meaning))
        inner = blocks(block.get("content")) if block.get("type") == "tool_result" else [block]
        for position, part in enumerate(inner):
            if part.get("type") == "image":
                self._see(position, part["source"])
        self.prefixes.append(Prefix(self.tokens, self._history.digest(), self._setting))
        self._mark(block)

    def _see(self, position: int, source: Json) -> None:
        digest = hashlib.sha256(_encode(source)).digest()
        width, height = size = _image_sizes.get(digest) or image_size(source)
        remember(_image_sizes, digest, size)
        self._images.append(size)
        self._history.update(b"%d:%b" % (position, digest))
        patches = math.ceil(width / _PATCH_SIDE) * math.ceil(height / _PATCH_SIDE)
        self.tokens += min(patches, self._most_image_tokens)

    def _mark(self, holder: Json) -> None:
        if control := holder.get("cache_control"):
            lifetime = control.get("ttl") or "5m"
            if lifetime not in _LIFETIMES:
                raise Refused(f"cache_control: ttl must be 5m or 1h, not {lifetime!r}")
            self.breakpoints[len(self.prefixes) - 1] = lifetime


def _meaning(block: Json) -> tuple[bytes, int]:
    """What the model reads of a block, however a client spells it, and the tokens around that."""
    match block.get("type"):
        case "text":
            return block["text"].encode(), 0
        case "thinking" | "image":
            return b"", 0
        case "tool_use":
            return block["name"].encode() + _encode(block["input"]), TOOL_BLOCK_TOKENS
        case "tool_result":
            inner = b"".join(_meaning(part)[0] for part in blocks(block.get("content")))
            return inner + (b"!" if block.get("is_error") else b""), TOOL_BLOCK_TOKENS
        case _:
            return _encode({k: v for k, v in block.items() if k != "cache_control"}), 0


def _signature(tokens: str, history: str) -> str:
    seal = hashlib.sha256(f"{tokens}.{history}".encode()).hexdigest()[:16]
    return f"{tokens}.{history}.{seal}"


def _hidden_tokens(block: Json, history: str, where: str) -> int:
    tokens, _, rest = block["signature"].partition(".")
    signed_history, _, _ = rest.partition(".")
    if block["thinking"] or block["signature"] != _signature(tokens, signed_history):
        raise Refused(f"{where}: thinking blocks cannot be modified")
    if signed_history != history:
        raise Refused(f"{where}: the system prompt, tools or messages before this thinking changed")
    return int(tokens)


class Cache:
    def __init__(self) -> None:
        self._expiries: OrderedDict[Prefix, float] = OrderedDict()

    def use(self, prompt: Prompt) -> dict[str, Any]:
        """Read and write the prompt's prefixes. Returns the usage fields that this changes."""
        now, read = anyio.current_time(), 0
        for end in prompt.breakpoints:
            for prefix in prompt.prefixes[max(0, end - _LOOKBACK_BLOCKS) : end + 1]:
                if (expiry := self._expiries.get(prefix, now)) > now:
                    read = max(read, prefix.tokens)
                    remember(self._expiries, prefix, max(expiry, now + _LIFETIMES["5m"]))
        cached, written = read, dict.fromkeys(_LIFETIMES, 0)
        for end, lifetime in prompt.breakpoints.items():
            prefix = prompt.prefixes[end]
            if prefix.tokens >= prompt.shortest_cached:
                remember(self._expiries, prefix, now + _LIFETIMES[lifetime])
                written[lifetime] += max(0, prefix.tokens - cached)
                cached = max(cached, prefix.tokens)
        return {
            "input_tokens": prompt.tokens - cached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": cached - read,
            "cache_creation": {f"ephemeral_{ttl}_input_tokens": n for ttl, n in written.items()},
        }
