"""Turns a program's request into its last, which asks for words in place of more work."""

from collections.abc import Iterator

import msgspec

from outlay.engine.books.stops import Stop, wrap_up_text
from outlay.engine.outside.dialogues import result_text
from outlay.engine.outside.request import OutsideRequest, blocks_in
from outlay.model.blocks import Block, text_blocks
from outlay_protocol.text import one_line

EXCERPTS = (24_000, 6_000, 1_500)
"""In characters."""


def of(request: OutsideRequest, stop: Stop) -> list[OutsideRequest]:
    """The fullest first."""
    has_worked = any(message["role"] == "assistant" for message in request.messages)
    return [_in_full(request, stop), *(_from_excerpts(request, stop) if has_worked else ())]


def _in_full(request: OutsideRequest, stop: Stop) -> OutsideRequest:
    """The conversation only grows, since models refuse an edited one."""
    messages, told = request.messages, text_blocks([wrap_up_text(stop)])
    # A system message must stay last, and a prefill too.
    for index in reversed(range(len(messages))):
        if (message := messages[index])["role"] == "user":
            messages[index] = message | {"content": blocks_in(message["content"]) + told}
            break
    return request.with_fields(messages=messages, tool_choice={"type": "none"})


def _from_excerpts(request: OutsideRequest, stop: Stop) -> Iterator[OutsideRequest]:
    """Ever shorter, for when the whole conversation can't be paid for once more."""
    first, *later = (blocks_in(m["content"]) for m in request.messages if m["role"] != "system")
    task = "\n".join(str(block["text"]) for block in first if "text" in block)
    said = [block for blocks in later for block in blocks]
    for most in EXCERPTS:
        room, lines = most * 2 // 3, list[str]()
        for block in reversed(said):
            if (line := one_line(_told(block), most // 6)) and (room := room - len(line)) < 0:
                break
            lines += [line] * bool(line)
        # Programs put their own notes before what the person asked.
        excerpt = f"You were asked:\n{task[-most // 3 :]}\n\nThe end of your work so far:"
        told = text_blocks(["\n".join([excerpt, *reversed(lines)]), wrap_up_text(stop)])
        yield request.with_fields(
            messages=[{"role": "user", "content": told}],
            **dict.fromkeys(["system", "tools", "tool_choice", "cache_control"]),
        )


def _told(block: Block) -> str:
    match block.get("type"):
        case "text":
            return str(block.get("text"))
        case "tool_use":
            return f"> {block.get('name')} {msgspec.json.encode(block.get('input')).decode()}"
        case "tool_result":
            return f"< {result_text(block)}"
    return ""
