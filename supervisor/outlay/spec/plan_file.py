"""Reads a plan that a person saved or typed, as JSON or YAML."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from outlay.spec import jsonc
from outlay.spec.plan import Plan, notes_as_text
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line, well_formed

_LARGEST_FILE = 1_000_000


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text, so that the ids `no` and `010` stay what they are."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _mapping(self.construct_pairs(node, deep))


def load_plan(path: str | Path) -> Plan:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE:,} bytes")
        if Path(path).suffix.lower() == ".json":
            document = jsonc.loads(data, object_pairs_hook=_mapping, parse_int=str, parse_float=str)
        else:
            document = yaml.load(data, _Loader)
        if isinstance(document, list):
            document = {"subtasks": document}
        return msgspec.convert(document, Plan, strict=False)
    except (OSError, ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        cause = one_line(str(error), 300).replace("`$.", "`")
        raise UsageError(f"Can't read the plan {path}: {cause}") from error


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field `{name}` is given twice in one place")
        if name in ("after", "tools") and value and isinstance(value, str):
            value = [value]
        if name == "notes" and isinstance(value, list | dict):
            value = notes_as_text(list(_lines(value)))
        fields[name] = list(map(_trimmed, value)) if isinstance(value, list) else _trimmed(value)
    return {name: value for name, value in fields.items() if value not in (None, "")}


def _lines(notes: Any) -> Iterator[str]:
    """YAML takes a note with a colon in it for a mapping."""
    if isinstance(notes, dict):
        yield from (f"{name}: {', '.join(_lines(note))}" for name, note in notes.items())
    elif isinstance(notes, list):
        yield from (line for note in notes for line in _lines(note))
    elif notes:
        yield str(_trimmed(notes))


def _trimmed(value: Any) -> Any:
    return well_formed(value).strip() if isinstance(value, str) else value
