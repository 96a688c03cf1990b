"""JSON as people type it: with comments and trailing commas."""

import json
import re
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")


def loads(data: bytes, **options: Any) -> Any:
    text = data.decode(json.detect_encoding(data))
    # Blanked, not removed, so that errors still name the right line.
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda found: found[1] or re.sub(r".", " ", found[0]), text)
    return json.loads(text, **options)
