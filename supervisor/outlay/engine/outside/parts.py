"""The parts of a program's prompt, and the most tokens that each may come to."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from outlay.engine.outside.request import OutsideRequest, blocks_in, check_tool
from outlay.model.blocks import Block
from outlay_protocol.attachments import MOST_PICTURE_TOKENS

_PLAIN = ("text", "tool_use", "server_tool_use", "tool_removal")
_COUNTED_APART = {"messages", "system", "tools", "tool_choice"}
_NO_PART = {"max_tokens", "stream", "metadata", "diagnostics"}
_BUILT_IN_TOOL = 16_000
"""Such as `bash_20250124`, whose description the server supplies."""
_CITING = 6
"""The server numbers each sentence that may be cited, and one can be three bytes long."""
_encode = msgspec.json.Encoder(order="sorted").encode


class Opaque(Exception):
    """Its bytes don't tell its tokens."""


class Part(NamedTuple):
    digest: int
    size: int
    """In bytes."""
    block: Block
    place: tuple[str | int, ...]

    @property
    def field(self) -> str:
        return ".".join(map(str, self.place))


def preamble_of(request: OutsideRequest) -> list[Part]:
    """All but the messages."""
    fields = request.fields
    rest = {name: fields[name] for name in fields.keys() - _COUNTED_APART - _NO_PART}
    return [
        _part({"type": "text", "fields": rest, "betas": request.betas}, "body"),
        *(_part(tool, "tools", n) for n, tool in enumerate(request.tools)),
        *(_part(block, "system", n) for n, block in enumerate(blocks_in(fields.get("system")))),
    ]


def parts_of(message: Mapping[str, Any], index: int) -> Iterator[Part]:
    yield _part({**message, "type": "text", "content": None}, "messages", index)
    for n, block in enumerate(blocks_in(message["content"])):
        yield _part(block, "messages", index, "content", n)


def seal_of(block: Block) -> str | None:
    """What stands for thinking that can't be read, which is billed as input all the same."""
    is_thinking = block.get("type") in ("thinking", "redacted_thinking")
    return (
        str(seal) if is_thinking and (seal := block.get("signature") or block.get("data")) else None
    )


def names_a_tool(part: Part) -> bool:
    return b'"type":"tool_reference"' in _encode(part.block)


def most_tokens(part: Part, request: OutsideRequest) -> int:
    """A token a byte, but for what the server adds. Raises `Opaque`."""
    if part.place[0] == "tools":
        return _of_tool(part.block)
    if part.block.get("type") in (*_PLAIN, "thinking"):
        return part.size
    return _of_block(part.block, part.field, request)


def _part(block: Block, *place: str | int) -> Part:
    """The mark for the cache moves from turn to turn, and is no part of the prompt."""
    if "cache_control" in block:
        block = {name: value for name, value in block.items() if name != "cache_control"}
    encoded = _encode(block)
    # What is at an address may have grown since it was counted, so it is never recognised.
    may_change = b'"type":"url"' in encoded and b'"type":"document"' in encoded
    return Part(secrets.randbits(63) if may_change else hash(encoded), len(encoded), block, place)


def _of_tool(tool: Block) -> int:
    return len(_encode(tool)) + _BUILT_IN_TOOL * (tool.get("type") not in (None, "custom"))


def _of_block(block: Block, field: str, request: OutsideRequest) -> int:
    match block:
        case {"type": "image"}:
            return MOST_PICTURE_TOKENS
        case {"type": "tool_result" | "search_result"}:
            inner = blocks_in(block.get("content"))
            size = len(_encode(block | {"content": None}))
            size += sum(_of_block(each, field, request) for each in inner)
        case {"type": "document", "source": {"type": "content", "content": content}}:
            size = len(_encode(block | {"source": None}))
            size += sum(_of_block(each, field, request) for each in blocks_in(content))
        case {"type": "document", "source": {"type": "text"}}:
            size = len(_encode(block))
        case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
            check_tool(definition, f"{field}.tool")
            return _of_tool(definition)
        case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}} | {
            "type": "tool_reference",
            "tool_name": name,
        }:
            # A deferred tool joins the prompt only where it is referred to.
            if not (named := [tool for tool in request.tools if tool.get("name") == name]):
                raise Opaque
            return len(_encode(block)) + sum(map(_of_tool, named))
        case {"type": kind} if kind in _PLAIN:
            return len(_encode(block))
        case _:
            raise Opaque
    return size * (_CITING if block.get("citations") else 1)
