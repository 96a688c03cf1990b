"""Says why the text of an edit was not found, so that the next try can be right."""

import unicodedata
from collections import Counter, defaultdict

from outlay_protocol.text import shorten

_LONGEST_QUOTE = 1_200
_LONGEST_COMPARED = 3_000
_MOST_LINES_COMPARED = 20_000
_NAMES = {"\t": "a tab", " ": "a space", "\n": "a line end", "\r": "a carriage return"}


def describe(text: str, sought: str) -> str:
    lines, wanted = text.split("\n"), sought.strip("\n").split("\n")
    if (start := _nearest_line(lines, wanted)) is None:
        return "Nothing in it is close: read it again, and copy the text exactly."
    nearest = "\n".join(lines[start : start + len(wanted)])
    unseen = _invisible_difference(
        nearest[:_LONGEST_COMPARED], "\n".join(wanted)[:_LONGEST_COMPARED]
    )
    return f"{unseen}The nearest text is at line {start + 1}:\n{shorten(nearest, _LONGEST_QUOTE)}"


def _nearest_line(lines: list[str], wanted: list[str]) -> int | None:
    """Each wanted line that is there votes for a start. Failing that, the longest is compared."""
    from difflib import get_close_matches

    bare, places = [_bare(line) for line in lines], defaultdict(list)
    for number, line in enumerate(bare):
        places[line].append(number)
    keys = [_bare(line) for line in wanted[:50]]
    votes = Counter(
        number - offset for offset, key in enumerate(keys) if key for number in places.get(key, ())
    )
    if votes:
        return max(votes.most_common(1)[0][0], 0)
    longest = max(keys, key=len)
    short = [line for line in bare[:_MOST_LINES_COMPARED] if len(line) < _LONGEST_QUOTE]
    close = [line for line in bare if longest and longest in line] or get_close_matches(
        longest, short, 1
    )
    return max(bare.index(close[0]) - keys.index(longest), 0) if close else None


def _bare(line: str) -> str:
    line = line if line.isascii() else "".join(filter(_is_ink, unicodedata.normalize("NFKC", line)))
    return "".join(line.split())


def _invisible_difference(there: str, sought: str) -> str:
    from difflib import SequenceMatcher

    for kind, start, end, first, last in SequenceMatcher(None, there, sought, False).get_opcodes():
        has, wanted = there[start:end], sought[first:last]
        # An edit may be for part of a line, so what lies around that is no difference.
        around = kind == "delete" and first in (0, len(sought))
        alike = 0 < len(has) <= 2 and 0 < len(wanted) <= 2 and not (has + wanted).isascii()
        if kind != "equal" and not around and (alike or not any(map(_is_ink, has + wanted))):
            return f"The file has {_named(has)} where you have {_named(wanted)}. "
    return ""


def _is_ink(character: str) -> bool:
    return unicodedata.category(character)[0] not in "CZ"


def _named(characters: str) -> str:
    def name(character: str, count: int) -> str:
        official = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
        return _NAMES.get(character, official) + f" (×{count})" * (count > 1)

    return " and ".join(name(*each) for each in Counter(characters).most_common(3)) or "nothing"
