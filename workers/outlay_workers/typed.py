"""People's types as JSON schemas, and values of those types to and from JSON."""

from typing import Any

import msgspec


def schema_of(kind: Any) -> dict[str, Any]:
    """Raises `TypeError` if values of that type can't be read from JSON, or checked in full."""
    return msgspec.json.schema(kind)


def from_json(text: str, kind: Any) -> Any:
    """Raises `msgspec.DecodeError`."""
    return msgspec.json.decode(text, type=kind)


def to_json(value: Any) -> str:
    """So that `from_json` gives it back. Raises `TypeError`."""
    return msgspec.json.encode(value).decode()
