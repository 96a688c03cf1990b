"""Reads an answer as the type that the run was asked for."""

import re
from typing import Any

import msgspec

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def typed_output(answer: str, kind: Any) -> Any:
    """Raises `msgspec.DecodeError`. Models like to fence JSON, so a fence is allowed."""
    text = answer.strip()
    fenced = None if text[:1] in '{["' else _FENCED.search(text)
    return msgspec.json.decode(fenced[1] if fenced else text, type=kind)
