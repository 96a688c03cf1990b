"""The blocks that messages are made of, and how many tokens they may come to."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from outlay_protocol.attachments import Attachment, Picture

Block = dict[str, Any]

BYTES_PER_TOKEN = 3
"""For estimates. A bound counts a token for each byte."""


class _PictureBlock(dict[str, Any]):
    def __init__(self, picture: Picture) -> None:
        data = base64.b64encode(picture.data).decode()
        source = {"type": "base64", "media_type": picture.media_type, "data": data}
        super().__init__(type="image", source=source)
        self.tokens, self.size = picture.tokens, len(data)


class Size(msgspec.Struct, frozen=True):
    """A picture's cost has nothing to do with its bytes, so it is counted apart."""

    text: int
    """In bytes."""
    pictures: int
    """In tokens."""

    @property
    def most(self) -> int:
        return self.text + self.pictures

    @property
    def likely(self) -> int:
        return self.text // BYTES_PER_TOKEN + self.pictures


def size_of(blocks: Sequence[Block], encoded: int) -> Size:
    pictures = [block for block in flattened(blocks) if isinstance(block, _PictureBlock)]
    if not pictures:
        return Size(encoded, 0)
    return Size(encoded - sum(p.size for p in pictures), sum(p.tokens for p in pictures))


def size_of_attachments(attachments: Iterable[Attachment]) -> Size:
    parts = [part for attachment in attachments for part in attachment.parts]
    text = sum(len(part.encode()) for part in parts if isinstance(part, str))
    return Size(text, sum(part.tokens for part in parts if isinstance(part, Picture)))


def flattened(blocks: Iterable[Block]) -> Iterator[Block]:
    """A tool's result may have blocks of its own."""
    for block in blocks:
        inner = block.get("content")
        yield from inner if isinstance(inner, list) else (block,)


def text_blocks(texts: Iterable[str]) -> list[Block]:
    return [{"type": "text", "text": text} for text in texts]


def attached_blocks(attachments: Iterable[Attachment]) -> list[Block]:
    parts = (part for each in attachments for part in (f"Attached: {each.name}", *each.parts))
    return [
        {"type": "text", "text": part} if isinstance(part, str) else _PictureBlock(part)
        for part in parts
    ]


def text_of(content: Sequence[Block]) -> str:
    texts = (block["text"] for block in content if block["type"] == "text")
    return "\n\n".join(filter(str.strip, texts)).strip()


def has_thinking(content: Sequence[Block]) -> bool:
    return any("thinking" in block["type"] for block in content)
