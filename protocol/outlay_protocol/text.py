"""Text from users, models and tools, made safe to store, send and show."""

import re

# Control characters and the marks that reorder text. Newline and tab are harmless.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)


def well_formed(text: str) -> str:
    """Replace lone surrogates, which no encoder accepts."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def printable(text: str) -> str:
    """Spell out whatever could move a terminal's cursor or disguise what follows it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], well_formed(text))


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def one_line(text: str, most: int) -> str:
    return shorten(" ".join(text[: 4 * most].split()), most)
