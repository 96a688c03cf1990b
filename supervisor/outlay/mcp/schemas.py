"""A server's schemas, made into ones that the Messages API takes. It refuses a whole request for
one that isn't a 2020-12 object, has a union at its top, or has an odd parameter name.
"""

import copy
import itertools
import re
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator

Schema = dict[str, Any]

_UNIONS = ("oneOf", "anyOf", "allOf")
_LONGEST_NAME = 64
_MOST_REPAIRS = 200
_DEEPEST = 16
_META = Draft202012Validator(Draft202012Validator.META_SCHEMA)


def as_object(given: Any) -> Schema:
    """Raises `ValueError` if the tool can't be called with named arguments."""
    schema = {} if given in (None, True) else given
    if not isinstance(schema, dict):
        raise ValueError("its schema is no JSON object")
    flat = _flattened(schema, schema, 0)
    kinds = flat.get("type") or "object"
    if "object" not in str(kinds).lower():
        raise ValueError(f"it takes {kinds}, not named arguments")
    shown = {key: value for key, value in flat.items() if key != "$schema"}
    return _repaired(copy.deepcopy(shown | {"type": "object"}))


def safe_names(schema: Schema) -> dict[str, str]:
    """For each parameter whose name the API refuses, one that it takes."""
    names: dict[str, str] = {}
    for name in schema["properties"]:
        plain = re.sub(r"[^a-zA-Z0-9_.-]", "_", name)
        if plain != name or not 0 < len(name) <= _LONGEST_NAME:
            plain = plain.strip("_")[: _LONGEST_NAME - 6] or "argument"
            others = itertools.chain([plain], (f"{plain}_{n}" for n in itertools.count(2)))
            names[name] = next(
                n for n in others if n not in {*schema["properties"], *names.values()}
            )
    return names


def renamed(schema: Schema, names: dict[str, str]) -> Schema:
    def described(name: str, part: Schema) -> Schema:
        said = f"Stands for {name}. {part.get('description', '')}".strip()
        return part | {"description": said} if name in names else part

    changed: Schema = {
        "properties": {names.get(n, n): described(n, p) for n, p in schema["properties"].items()}
    }
    if "required" in schema:
        changed["required"] = [names.get(name, name) for name in schema["required"]]
    return schema | changed


def _flattened(schema: Any, root: Schema, depth: int) -> Schema:
    """With the parameters of every branch. Only those that all branches need are required."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return {}
    own = {key: value for key, value in schema.items() if key not in (*_UNIONS, "$ref")}
    groups = [[_target(schema["$ref"], root)]] if "$ref" in schema else []
    groups += [[part] for part in _listed(schema.get("allOf"))]
    groups += filter(None, (_listed(schema.get(union)) for union in _UNIONS[:2]))
    properties = own.get("properties")
    properties = dict(properties) if isinstance(properties, dict) else {}
    required = [name for name in _listed(own.get("required")) if isinstance(name, str)]
    for group in groups:
        branches = [_flattened(branch, root, depth + 1) for branch in group]
        found = [branch.get("properties", {}) for branch in branches]
        for name in (name for each in found for name in each if name not in properties):
            forms = [each[name] for each in found if name in each]
            properties[name] = forms[0] if forms.count(forms[0]) == len(forms) else {"anyOf": forms}
        needs = [branch.get("required", []) for branch in branches]
        required += [name for name in needs[0] if all(name in each for each in needs)]
        if len(branches) > 1 and any(needs):
            ways = "; or ".join(", ".join(each) or "nothing" for each in needs)
            own["description"] = f"{own.get('description', '')} Give {ways}.".strip()
    own["properties"] = {
        name: part if isinstance(part, dict) else {} for name, part in properties.items()
    }
    own.pop("required", None)
    return own | ({"required": list(dict.fromkeys(required))} if required else {})


def _repaired(schema: Schema) -> Schema:
    """Less each keyword that 2020-12 doesn't allow as it stands, such as `"required": true`."""
    for _ in range(_MOST_REPAIRS):
        if not (error := next(_META.iter_errors(schema), None)):
            return schema
        *way, last = error.absolute_path
        holder: Any = schema
        for step in way:
            holder = holder[step]
        del holder[last]
    raise ValueError("its schema is faulty throughout")


def _target(reference: object, root: Schema) -> Any:
    target: Any = root
    if not str(reference).startswith("#/"):
        raise ValueError(f"its schema is elsewhere, at {reference}")
    for step in unquote(str(reference)).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(target, dict) or name not in target:
            raise ValueError(f"its schema names {reference}, and lacks that")
        target = target[name]
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
