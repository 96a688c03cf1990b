"""The type of a run's answer. Code can't be saved, so its name and its schema are."""

import contextlib
import operator
import sys
from dataclasses import dataclass
from typing import Any

import msgspec

from outlay_workers import typed


@dataclass(frozen=True)
class Schema:
    """Stands in for a type that this process doesn't have. Its values are plain JSON."""

    schema: dict[str, Any]

    def validate_json(self, text: str) -> Any:
        from jsonschema import Draft202012Validator
        from jsonschema.exceptions import best_match

        value = msgspec.json.decode(text)
        formats = Draft202012Validator.FORMAT_CHECKER
        validator = Draft202012Validator(self.schema, format_checker=formats)
        if error := best_match(validator.iter_errors(value)):
            raise ValueError(f"{error.message} - at `{error.json_path}`")
        return value


def name_of_type(kind: Any) -> str | None:
    return f"{kind.__module__}:{kind.__qualname__}" if isinstance(kind, type) else None


def saved_type(schema: dict[str, Any], name: str | None, likely: Any = None) -> Any:
    """The one with that schema: the `likely` one, or that of that name. It imports nothing."""
    module, _, attribute = (name or "").partition(":")
    candidates = [likely] if likely else []
    with contextlib.suppress(KeyError, AttributeError):
        candidates.append(operator.attrgetter(attribute)(sys.modules[module]))
    for kind in candidates:
        with contextlib.suppress(TypeError):
            if msgspec.json.decode(msgspec.json.encode(typed.schema_of(kind))) == schema:
                return kind
    return Schema(schema)
