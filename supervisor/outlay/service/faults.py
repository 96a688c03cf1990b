"""Says what is wrong with a field in a request's own terms. msgspec's are Python's."""

import re
from typing import Any

import msgspec
from msgspec import inspect

from outlay.errors import Invalid

_NAMED = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)
_LOCATED = re.compile(r"(.*) - at `\$\.([\w.\[\]-]+)`", re.DOTALL)
_STEP = re.compile(r"\[\d+\]|[\w-]+")


def located(error: msgspec.ValidationError, kind: type[msgspec.Struct]) -> Invalid:
    fault, path = found.groups() if (found := _LOCATED.fullmatch(str(error))) else (str(error), "")
    expected = _type_at(inspect.type_info(kind), path)
    if not (named := _NAMED.fullmatch(fault)):
        return Invalid(f"{path or 'The body'} must be {_described(expected)}.", path or "body")
    field = f"{path}.{named[2]}" if path else named[2]
    if named[1] == "missing required":
        return Invalid(f"{field} is required.", field)
    known = ", ".join(_fields(expected))
    return Invalid(f"There is no field {field:.200}: the fields there are {known}.", field)


def _type_at(kind: inspect.Type, path: str) -> inspect.Type:
    for step in _STEP.findall(path):
        kind = _bare(kind)
        kind = kind.item_type if isinstance(kind, inspect.ListType) else _fields(kind)[step]
    return _bare(kind)


def _bare(kind: inspect.Type) -> inspect.Type:
    """Without its description, or the null that stands for leaving it out."""
    match kind:
        case inspect.Metadata():
            return _bare(kind.type)
        case inspect.UnionType():
            first, *others = (_bare(t) for t in kind.types if not isinstance(t, inspect.NoneType))
            return kind if others else first
    return kind


def _fields(kind: Any) -> dict[str, inspect.Type]:
    return {field.encode_name: field.type for field in kind.fields}


def _described(kind: inspect.Type) -> str:
    match kind:
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return number + (
                f" above {kind.gt:,}" if kind.gt is not None else _range(kind.ge, kind.le)
            )
        case inspect.StrType(max_length=int(most)):
            length = f"{kind.min_length:,} to" if kind.min_length else "at most"
            return f"text of {length} {most:,} characters"
        case inspect.StrType():
            return "text"
        case inspect.BytesType():
            return "text in base64"
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.UnionType():
            choices = (v for t in kind.types for v in getattr(t, "values", ()))
            return f"one of {', '.join(sorted(choices))}"
        case inspect.ListType():
            return f"a list of at most {kind.max_length:,} items" if kind.max_length else "a list"
    return f"a JSON object, whose fields are {', '.join(_fields(kind))}"


def _range(least: float | None, most: float | None) -> str:
    if least is None:
        return ""
    return f", {least:,} or more" if most is None else f" from {least:,} to {most:,}"
