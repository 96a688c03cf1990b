"""Patterns for paths in a workspace, read in each way that a person could have meant them."""

import fnmatch
import glob
import re
import unicodedata
from collections.abc import Iterable, Iterator

MOST_ALTERNATIVES = 100
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Paths:
    """Patterns and names are relative to the workspace. What covers a folder covers all in it."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        readings = {reading for pattern in patterns for reading in _readings(_composed(pattern))}
        globs = (fnmatch.translate(reading + end) for reading in readings for end in ("", "/*"))
        self._pattern = re.compile("|".join(globs)) if readings else None

    def __bool__(self) -> bool:
        return bool(self._pattern)

    def covers(self, name: str, *, is_folder: bool = False) -> bool:
        """`docs/*` covers the folder `docs`, since it leaves nothing in there."""
        if not self._pattern:
            return False
        name = _composed(name)
        return bool(self._pattern.match(name) or (is_folder and self._pattern.match(f"{name}/")))


def alternatives(pattern: str) -> list[str]:
    """`*.{c,h}` as `*.c` and `*.h`. Raises `ValueError` if there are too many."""
    if not (braces := _BRACES.search(pattern)):
        return [pattern]
    start, endings = pattern[: braces.start()], alternatives(pattern[braces.end() :])
    patterns = [start + one + end for one in braces[1].split(",") for end in endings]
    if len(patterns) > MOST_ALTERNATIVES:
        raise ValueError(f"it has more than {MOST_ALTERNATIVES} alternatives")
    return patterns


def _readings(pattern: str) -> Iterator[str]:
    yield "*" if pattern == "." else glob.escape(pattern)
    for each in {pattern, *alternatives(pattern)}:
        for reading in (each, each.replace("**/", "")):
            # Brackets are a set of characters to a glob, and part of the name in `app/[id]/*`.
            yield from (reading, reading.replace("[", "[[]"))


def _composed(text: str) -> str:
    """macOS spells an accented letter as two characters."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)
