"""Reads arguments that a model sent as JSON in a string, such as "5" for an integer."""

from typing import Any
from urllib.parse import unquote

import msgspec

_DEEPEST = 64
_KINDS: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ANYTHING = frozenset(_KINDS.values())

_Route = tuple[tuple[Any, Any], ...]
"""The way to a value: each list or object on it, with the index or key that is taken."""


def unquoted(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """A copy with each string decoded where the schema wants no string, but does want its JSON."""
    try:
        return dict(_unquoted(arguments, (), schema))
    except (RecursionError, TypeError, AttributeError):
        # Too deep, or a schema is faulty where its own draft doesn't look. Validation will speak.
        return arguments


def _unquoted(value: Any, route: _Route, schema: dict[str, Any]) -> Any:
    if len(route) > _DEEPEST:
        raise RecursionError
    if isinstance(value, str):
        try:
            decoded = msgspec.json.decode(value)
        except ValueError:
            return value
        allowed = _Place(value, route, schema).kinds(schema)
        if "string" in allowed or _KINDS[type(decoded)] not in allowed:
            return value
        value = decoded
    if isinstance(value, list):
        return [_unquoted(item, (*route, (value, n)), schema) for n, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _unquoted(item, (*route, (value, key)), schema) for key, item in value.items()}
    return value


class _Place:
    """Where one string stands in the arguments."""

    def __init__(self, text: str, route: _Route, root: dict[str, Any]) -> None:
        self._text, self._route, self._root = text, route, root
        self._known: dict[tuple[int, int, bool], frozenset[str]] = {}

    def kinds(self, schema: Any, depth: int = 0, *, is_branch: bool = False) -> frozenset[str]:
        """The kinds of value allowed here by a schema for what is `depth` along the route."""
        if not isinstance(schema, dict):
            return frozenset() if schema is False else _ANYTHING
        # Remembered, so that references can neither loop nor multiply the work.
        if (key := (id(schema), depth, is_branch)) not in self._known:
            self._known[key] = _ANYTHING
            kinds = self._own_kinds(schema, depth, is_branch)
            for part in [self._target(schema.get("$ref")), *schema.get("allOf", ())]:
                kinds &= self.kinds(part, depth, is_branch=is_branch)
            for branches in filter(None, [schema.get("anyOf"), schema.get("oneOf")]):
                each = (self.kinds(branch, depth, is_branch=True) for branch in branches)
                kinds &= frozenset[str]().union(*each)
            self._known[key] = kinds
        return self._known[key]

    def _own_kinds(self, schema: dict[str, Any], depth: int, is_branch: bool) -> frozenset[str]:
        named = schema.get("type", _ANYTHING)
        kinds = frozenset([named] if isinstance(named, str) else named)
        if "number" in kinds:
            kinds |= {"integer"}
        if (choices := _choices(schema)) is not None:
            kinds &= {_KINDS[type(c)] for c in choices if c == self._text or type(c) is not str}
        if depth == len(self._route):
            return kinds
        holder, key = self._route[depth]
        if _KINDS[type(holder)] not in kinds or (is_branch and _is_for_another(schema, holder)):
            return frozenset()
        return self.kinds(_schema_of_member(schema, key), depth + 1)

    def _target(self, reference: str | None) -> Any:
        if not reference or reference.partition("/")[0] != "#":
            return True
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(name) if isinstance(target, list) else name]
            except (LookupError, TypeError, ValueError):
                return True
        return target


def _choices(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _is_for_another(branch: dict[str, Any], holder: Any) -> bool:
    """Whether an object lacks the fields or the tag of this branch of a union."""
    if not isinstance(holder, dict):
        return False
    for name, field in branch.get("properties", {}).items():
        tags = _choices(field)
        if tags and name in holder and isinstance(tags[0], str) and holder[name] not in tags:
            return True
    return any(name not in holder for name in branch.get("required", ()))


def _schema_of_member(schema: dict[str, Any], key: int | str) -> Any:
    if isinstance(key, str):
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        return schema.get("properties", {}).get(key, others)
    first, rest = schema.get("prefixItems", ()), schema.get("items", True)
    if isinstance(rest, list):  # as drafts before 2020 write a tuple
        first, rest = rest, schema.get("additionalItems", True)
    return first[key] if key < len(first) else rest
