"""A program's request: checked, and refused if it asks for work whose cost has no bound."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, TypeVar

import anyio.to_thread
import msgspec

from outlay.engine.outside.refusals import Refusal, unbounded
from outlay.model.blocks import Block, text_blocks
from outlay.model.passing import Passing

T = TypeVar("T")

LEAST_THINKING = 1_024
"""The API's smallest `budget_tokens`, which must be below `max_tokens`."""
_MOST_OBJECTS, _DEEPEST = 200_000, 128
_MANY_OBJECTS = 5_000
_JSON_NAMES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean"}
_TOO_DEEP = f"it is nested over {_DEEPEST} deep"
_NESTING = (dict, list)
_UNBOUNDED = {
    "mcp_servers": "an MCP server that the API calls",
    "container": "a container",
    "compaction": "compaction by the server",
    "fallbacks": "fallback by the server",
}
_CLIENT_TOOL = re.compile(
    r"custom|(bash|text_editor|memory|wait|computer|(computer|browser)_toolset)_\d{8}"
)
_LONGER_LIFE = re.compile(rb'"ttl":"(?!5m")')
_AGENT_HEADERS = ("x-claude-code-parent-agent-id", "x-claude-code-agent-id")


class _Message(msgspec.Struct):
    role: str
    content: str | list[Block]


class _Thinking(msgspec.Struct):
    budget_tokens: int | None = None


class _Edits(msgspec.Struct):
    edits: list[Block] | None = None


class _Countable(msgspec.Struct):
    """The fields that Outlay reads. The server judges the rest."""

    model: Annotated[str, msgspec.Meta(min_length=1, max_length=2_048)]
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]


class _Shape(_Countable):
    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    system: str | list[Block] | None = None
    tools: list[Block] | None = None
    tool_choice: Block | None = None
    thinking: _Thinking | None = None
    context_management: _Edits | None = None
    resumption: Block | None = None


@dataclass(frozen=True)
class OutsideRequest:
    fields: dict[str, Any]
    passing: Passing
    """As it came."""
    edited: bool = False

    @classmethod
    def read(cls, passing: Passing) -> "OutsideRequest":
        request = cls(_decoded(passing, _Shape), passing)
        request._check()
        # More quotation marks came than were read if a key is there twice. The server must see
        # the one that was priced.
        quotes = sum(map((passing.body or b"").count, (b'"', rb"\u0022")))
        return request if quotes == request._encoded.count(b'"') else request.with_fields()

    @property
    def model(self) -> str:
        return str(self.fields["model"])

    @property
    def max_tokens(self) -> int:
        return int(self.fields["max_tokens"])

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.fields["messages"])

    @property
    def tools(self) -> list[Block]:
        return list(self.fields.get("tools") or ())

    @property
    def may_call_tools(self) -> bool:
        """As it chooses. One tool that it is made to call is only the shape of its answer."""
        choice = (self.fields.get("tool_choice") or {}).get("type")
        return bool(self.tools) and choice not in ("none", "tool")

    @property
    def is_main(self) -> bool:
        """As against a sub-agent's, or a call on the side such as one for a title."""
        return self.may_call_tools and not self.sub_agent

    @property
    def caching(self) -> bool:
        return b'"cache_control":{' in self._encoded

    @property
    def caches_for_long(self) -> bool:
        return bool(_LONGER_LIFE.search(self._encoded))

    @property
    def fast(self) -> bool:
        return self.fields.get("speed") not in (None, "standard")

    @property
    def betas(self) -> str:
        """A cloud takes them in the body too."""
        in_body = self.fields.get("anthropic_beta") or ""
        return f"{self.passing.headers.get('anthropic-beta', '')}{in_body}"

    @property
    def sub_agent(self) -> tuple[str, ...]:
        """Its name, after that of any sub-agent which started it. Empty for the program itself."""
        parent, own = (self.passing.headers.get(name, "")[:64] for name in _AGENT_HEADERS)
        return tuple(filter(None, (parent, own))) if own else ()

    @property
    def thinking_budget(self) -> int:
        return int((self.fields.get("thinking") or {}).get("budget_tokens") or 0)

    def latest_blocks(self) -> Iterator[Block]:
        """Those that follow the model's last reply."""
        messages = self.messages
        start = len(messages)
        while start and messages[start - 1]["role"] != "assistant":
            start -= 1
        for message in messages[start:]:
            yield from blocks_in(message["content"])

    def with_fields(self, **changes: Any) -> "OutsideRequest":
        """None takes a field out."""
        fields = {n: v for n, v in (self.fields | changes).items() if v is not None}
        return replace(self, fields=fields, edited=True)

    def to_send(self, max_tokens: int) -> Passing:
        """Byte for byte as it came, unless something had to change."""
        request = self
        if max_tokens < self.max_tokens:
            request = self.with_fields(max_tokens=max_tokens)
            if self.thinking_budget >= max_tokens:
                budget = {"budget_tokens": max(max_tokens // 2, LEAST_THINKING)}
                request = request.with_fields(thinking=self.fields["thinking"] | budget)
        return self.passing._replace(body=request._encoded) if request.edited else self.passing

    @cached_property
    def _encoded(self) -> bytes:
        """With no spaces or needless escapes, so that it can be searched."""
        return msgspec.json.encode(self.fields)

    def _check(self) -> None:
        fields = self.fields
        for name, what in _UNBOUNDED.items():
            if fields.get(name) not in (None, []):
                raise unbounded(name, what)
        if fields.get("thread") is not None:
            # At this code, the SDK's tool runner goes on without a thread.
            message = "thread: Outlay must see the whole conversation, so send it without a thread."
            raise Refusal(400, message, code="thread_unsupported_request")
        if (fields.get("resumption") or {}).get("token"):
            raise unbounded("resumption.token", "a turn that the server holds")
        for n, edit in enumerate((fields.get("context_management") or {}).get("edits") or ()):
            if not str(kind := edit.get("type")).startswith("clear_"):
                raise unbounded(f"context_management.edits.{n}", f"the edit {kind!r:.60}")
        for n, tool in enumerate(self.tools):
            check_tool(tool, f"tools.{n}")


async def off_loop(passing: Passing, work: Callable[[], T]) -> T:
    """A request of very many parts takes seconds to go through, which no other should wait for."""
    if (passing.body or b"").count(b"{") < _MANY_OBJECTS:
        return work()
    return await anyio.to_thread.run_sync(work)


def check_countable(passing: Passing) -> None:
    """Counting is free, so it may ask for anything. But a cloud's client must read it."""
    _decoded(passing, _Countable)


def _decoded(passing: Passing, shape: type[_Countable]) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(passing.body or b"", type=dict[str, Any])
        _check_size(fields)
        msgspec.convert(fields, shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        fault = _TOO_DEEP if isinstance(error, RecursionError) else _in_json_terms(str(error))
        raise Refusal(400, f"The body is not a request of the Messages API: {fault}.") from None
    return fields


def _in_json_terms(fault: str) -> str:
    """msgspec names Python's types."""
    mismatch, at, path = fault.partition(" - at ")
    if mismatch.startswith("Expected "):
        mismatch = re.sub(r"\w+", lambda word: _JSON_NAMES.get(word[0], word[0]), mismatch)
    return mismatch + at + path.replace("$.", "")


def _check_size(fields: dict[str, Any]) -> None:
    """So that no later reader runs out of stack, or keeps other requests waiting."""
    level: list[Any] = [fields]
    objects = 0
    for _ in range(_DEEPEST):
        values = (each.values() if type(each) is dict else each for each in level)
        if not (level := [v for some in values for v in some if type(v) in _NESTING]):
            return
        if (objects := objects + len(level)) > _MOST_OBJECTS:
            raise Refusal(413, f"The request has over {_MOST_OBJECTS:,} objects and arrays.")
    raise RecursionError


def check_tool(tool: Mapping[str, Any], field: str) -> None:
    if not _CLIENT_TOOL.fullmatch(str(kind := tool.get("type") or "custom")):
        raise unbounded(field, f"the server tool {kind!r:.60}")
    # The server then runs code, though its tool for that was never asked for.
    if tool.get("allowed_callers") not in (None, [], ["direct"]):
        raise unbounded(f"{field}.allowed_callers", "a tool that the server's own code calls")


def blocks_in(content: object) -> list[Block]:
    if isinstance(content, list):
        return [block for block in content if isinstance(block, dict)]
    return text_blocks([content]) if isinstance(content, str) else []
