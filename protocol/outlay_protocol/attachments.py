"""What a model is shown besides its task and its tools' results: texts and pictures."""

import math
from collections.abc import Iterable
from typing import Literal

import msgspec

_PATCH = 28
_MOST_PATCHES = 4_784
_FRAMING = 64
MOST_PICTURE_TOKENS = _MOST_PATCHES + _FRAMING


class Picture(msgspec.Struct, frozen=True):
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    data: bytes
    width: int
    height: int

    @property
    def tokens(self) -> int:
        """A true upper bound, whatever its size in bytes. Older models count 750 pixels a token."""
        patches = math.ceil(self.width / _PATCH) * math.ceil(self.height / _PATCH)
        return min(math.ceil(patches * _PATCH**2 / 750), _MOST_PATCHES) + _FRAMING


class Attachment(msgspec.Struct, frozen=True):
    """One file. A PDF has each page's text, and then its picture."""

    name: str
    parts: list[str | Picture]


def pictures_in(attachments: Iterable[Attachment]) -> list[Picture]:
    return [part for each in attachments for part in each.parts if isinstance(part, Picture)]
