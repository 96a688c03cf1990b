"""People's types as JSON schemas, and values of those types to and from JSON.

A type is msgspec's to check, unless any part of it is pydantic's. In place of a type there may be
an object with `validate_json(text)`, which raises `ValueError`, and perhaps `json_schema()`.
"""

import functools
import os
import sys
from pathlib import PurePath
from typing import Any

import msgspec

from outlay_workers.annotations import is_pydantic, needs_pydantic


def schema_of(kind: Any) -> dict[str, Any]:
    """Raises `TypeError` if values of that type can't be read from JSON, or checked in full."""
    reader = _reader_of(kind)
    if isinstance(reader, msgspec.json.Decoder):
        return msgspec.json.schema(kind, schema_hook=path_schema)
    if not hasattr(reader, "json_schema"):
        raise TypeError("a validator needs a json_schema() method beside validate_json()")
    return dict(reader.json_schema())


def from_json(text: str, kind: Any) -> Any:
    """Raises `msgspec.DecodeError`."""
    reader = _reader_of(kind)
    if isinstance(reader, msgspec.json.Decoder):
        return reader.decode(text)
    try:
        return reader.validate_json(text)
    except msgspec.DecodeError:
        raise
    except (ValueError, TypeError) as error:  # the two that msgspec takes from `__post_init__`
        if not is_pydantic(error):
            raise msgspec.ValidationError(str(error)) from error
        from outlay_workers.pydantic_types import explained

        raise msgspec.ValidationError(explained(error)) from error


def to_json(value: Any) -> str:
    """So that `from_json` gives it back. Raises `TypeError`."""
    # msgspec would take a pydantic dataclass for a plain one, and not ask the hook.
    whole = _encodable(value) if hasattr(type(value), "__pydantic_validator__") else value
    try:
        return msgspec.json.encode(whole, enc_hook=_encodable).decode()
    except (UnicodeError, RecursionError) as error:
        raise TypeError(f"it can't be written as JSON: {error}") from error


def path_schema(kind: type) -> dict[str, Any]:
    if not issubclass(kind, PurePath):
        raise TypeError(
            f"{kind.__name__} can't be read from JSON; use a dataclass, a Struct or a model"
        )
    return {"type": "string"}


def to_path(kind: type, value: Any) -> Any:
    if not issubclass(kind, PurePath):
        return value  # msgspec checks its class.
    if not isinstance(value, str):
        raise TypeError("Expected `str`")
    return kind(value)


def _encodable(value: Any) -> Any:
    if isinstance(value, PurePath):
        return os.fspath(value)
    if "pydantic" not in sys.modules or not is_pydantic(value):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    from outlay_workers.pydantic_types import dumped

    return dumped(value)


def _reader_of(kind: Any) -> Any:
    # A model may have a validator of that name, for one of its fields.
    if hasattr(kind, "validate_json") and not hasattr(kind, "__pydantic_fields__"):
        return kind
    try:
        hash(kind)
    except TypeError:
        return _reader.__wrapped__(kind)
    return _reader(kind)


@functools.lru_cache(maxsize=256)
def _reader(kind: Any) -> Any:
    try:
        if not needs_pydantic(kind):
            return msgspec.json.Decoder(kind, dec_hook=to_path)
    except NameError as error:
        raise TypeError(f"{error}; define that type at the top level of its module") from error
    from outlay_workers.pydantic_types import Reader

    return Reader(kind)
