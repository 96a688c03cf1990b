"""Reads an answer as the type that the run was asked for."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from outlay_workers import typed

_Standing = Literal["stated", "inline", "labelled", "mentioned"]
"""Plainly a value; the same in mid-sentence; one that ends the answer, after a colon; or one that
may be mere prose."""

# Each failure of `raw_decode` counts the lines before it, so many would take quadratic time.
_MOST_MALFORMED = 1_000
_DECODER = json.JSONDecoder()

_ATOM = r"(?:[-−]?\d++(?:\.\d++)?(?:[eE][+-]?\d++)?|[Tt]rue|[Ff]alse|null)"
_SCALAR = rf'(?:{_ATOM}|None|"(?:[^"\\\n]|\\.)*+"?)'
_MARKUP = r"[ \t\r*`]*+"
# Brackets as prose has them: [1], [2, 3], [ ], [x], [Smith, 2020], {name}, {}.
_ASIDE = r"""(?: \[\^?\d++(?:[,–-][ ]?\d++)*+\] | \[[ ]?\] | \{\}
    | \[[ ^]?[^\W\d](?:[^][{}",\n]|,[ ]\d)*+(?:\]|$) | \{[ ]?[^\W\d][\w ,.]*+(?:\}|$) )"""
_PIECE = re.compile(
    rf"""(?:^{_MARKUP}|```(?i:json)?[ ]*+) (?!\[[ ]\])
            (?P<stated>{_SCALAR}|{_ASIDE}) {_MARKUP}\.?$
        | (?P<fence>```(?i:json)\b)
        | :{_MARKUP} (?!\[\d++\]) (?P<labelled>{_SCALAR}|{_ASIDE}) [\s*`.]*+\Z
        | \[[^][\n]*+\]\([^()\s]*+\) | \[[ ]\]  # a link or a checkbox, passed over
        | (?<=\w)\[(?:\w++|"\w++")\] | \[[\d.]++,[ ]?[\d.]++\)  # and a subscript, or a range
        | (?P<mentioned>{_ASIDE} | (?<![\w.]){_ATOM}(?!\w) | "[^"\n{{[]*+")
        | (?P<opener>[{{[])""",
    re.MULTILINE | re.VERBOSE,
)
_STRUCTURE = re.compile(r"""[][{}]|```|"(?:[^"\\]|\\.)*+"?|(?<!\w)'[^'\n]*+'""", re.DOTALL)
_GOES_ON = re.compile(r"[ `*]*+\w")
_CLOSED_TOO_SOON = re.compile(r'\s*+(?:[]}]|,\s*+"[^"\n]*+"\s*+:)')


def typed_output(answer: str, kind: Any) -> Any:
    """The answer's last JSON value, as models draft first. Raises `msgspec.DecodeError`."""
    try:
        return typed.from_json(json_in(answer, kind), kind)
    except msgspec.DecodeError:
        raise
    except (RecursionError, UnicodeError) as error:
        raise msgspec.DecodeError(f"JSON is unreadable: {error}") from error
    except Exception as error:
        raise msgspec.DecodeError(f"the type's own validation raised {error!r}") from error


def json_in(answer: str, kind: Any) -> str:
    last = rival = None
    for text, standing in _pieces(answer):
        if standing == "inline" and _unrelated(last, text):
            rival = text
        elif standing in ("stated", "inline"):
            last, rival = text, None
        elif _fits(text.lower() if text in ("True", "False") else text, kind):
            # One number in brackets is more likely a citation or an index than a list.
            if standing == "labelled" or (last is None and text[0] == "[" and "," in text):
                last, rival = text, None
            elif text != last:
                rival = text
        elif standing == "labelled" and not {text[:1], (last or "")[:1]} & {"[", "{"}:
            last, rival = text, None  # One scalar corrects another, even with one that won't do.
    if last is None:
        raise msgspec.DecodeError("it has no JSON value that stands apart from its prose")
    if rival:
        # A remark or a correction? Only the model knows.
        raise msgspec.DecodeError(f"the prose after the value has another, {rival[:80]}")
    return last


def _unrelated(earlier: str | None, later: str) -> bool:
    """Whether they are objects with no field in common, so that one is no draft of the other."""
    try:
        first, second = (msgspec.json.decode(t or "", type=dict) for t in (earlier, later))
    except msgspec.DecodeError:
        return False
    return bool(first) and first.keys().isdisjoint(second)


def _fits(text: str, kind: Any) -> bool:
    try:
        typed.from_json(text, kind)
    except msgspec.DecodeError:
        return False
    return True


def _pieces(answer: str) -> Iterator[tuple[str, _Standing]]:
    """All that may be meant as JSON, well formed or not, but nothing that is nested."""
    end = malformed = 0
    while piece := _PIECE.search(answer, end):
        end = piece.end()
        match piece.lastgroup:
            case "stated" | "labelled" | "mentioned" as standing:
                yield piece[standing], standing
            case "fence":
                yield "", "stated"  # It promises a value, so what came before is a draft.
            case "opener":
                try:
                    end = _DECODER.raw_decode(answer, piece.start())[1]
                except ValueError:
                    if (malformed := malformed + 1) > _MOST_MALFORMED:
                        raise msgspec.DecodeError("JSON is malformed in many places") from None
                    end = _end_of_malformed(answer, piece.start())
                if _CLOSED_TOO_SOON.match(answer, end):
                    end = _end_of_malformed(answer, end, depth=1)
                yield (
                    answer[piece.start() : end],
                    "inline" if _GOES_ON.match(answer, end) else "stated",
                )


def _end_of_malformed(answer: str, start: int, depth: int = 0) -> int:
    for mark in _STRUCTURE.finditer(answer, start):
        depth += (mark[0] in "[{") - (mark[0] in "]}")
        if depth == 0 or mark[0] == "```":
            return mark.end()
    return len(answer)
