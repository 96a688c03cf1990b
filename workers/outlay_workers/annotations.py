"""Looks through a type for all that it is made of, without importing pydantic."""

import dataclasses
import sys
import typing
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

# Private, but it is what msgspec itself reads a class by, so nothing can hide from it here.
from msgspec._utils import get_class_annotations  # type: ignore[attr-defined]
from typing_extensions import is_typeddict

_LIBRARIES = ("pydantic", "pydantic_core", "annotated_types")
_HOOKS = (
    "__get_pydantic_core_schema__",
    "__get_validators__",
    "__pydantic_config__",
    "__pydantic_validator__",
    "__is_annotated_types_grouped_metadata__",
)


class Member(NamedTuple):
    """A field of a class, or a parameter of a function."""

    kind: Any
    default: Any = msgspec.NODEFAULT
    required: bool = True


def needs_pydantic(*kinds: Any) -> bool:
    """Whether they hold anything that only pydantic enforces, and msgspec would pass over."""
    loaded = any(library in sys.modules for library in _LIBRARIES)
    return loaded and any(map(is_pydantic, parts_of(*kinds)))


def is_pydantic(part: Any) -> bool:
    cls = part if isinstance(part, type) else type(part)
    return any(base.__module__.partition(".")[0] in _LIBRARIES for base in cls.__mro__) or any(
        hasattr(cls, hook) for hook in _HOOKS
    )


def parts_of(*kinds: Any) -> Iterator[Any]:
    """Each type, annotation, default and validator in them, at any depth."""
    waiting, seen = list(kinds), {}
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen[id(part)] = part  # Kept, so that its id isn't used again.
            yield part
            waiting += _within(part)


def _within(part: Any) -> list[Any]:
    if origin := typing.get_origin(part):
        return [] if origin is Literal else [origin, *typing.get_args(part)]
    if (meant := meaning_of(part)) is not part:
        return [meant]
    if not isinstance(part, type):
        grouped = hasattr(part, "__is_annotated_types_grouped_metadata__")
        return list(part) if grouped else []
    if hasattr(part, "__pydantic_fields__"):
        if hasattr(part, "model_rebuild"):
            part.model_rebuild(raise_errors=False)  # Until then, a later class is only a name.
        fields = part.__pydantic_fields__.values()
        return [each for field in fields for each in (field.annotation, *field.metadata)]
    if members := members_of(part):
        inside = [each for m in members.values() for each in (m.kind, m.default)]
        return [*inside, *validators_of(part)]
    return []


def meaning_of(kind: Any) -> Any:
    """What an alias, a `NewType` or a `TypeVar` stands for. Any other type stands for itself."""
    if isinstance(kind, TypeVar):
        return kind.__bound__ or typing.Union[kind.__constraints__ or (Any,)]  # noqa: UP007
    if isinstance(kind, typing.NewType):
        return kind.__supertype__
    if isinstance(kind, dataclasses.InitVar):
        return kind.type
    alias = typing.get_origin(kind) or kind
    if type(alias).__name__ != "TypeAliasType":  # `typing` and its backport each have one
        return kind
    value = resolved({"value": alias.__value__}, alias)["value"]
    given = dict(zip(alias.__type_params__, typing.get_args(kind), strict=False))
    if given and (variables := getattr(value, "__parameters__", ())):
        return value[tuple(given.get(variable, variable) for variable in variables)]
    return given.get(value, value) if isinstance(value, TypeVar) else value


def resolved(annotations: Mapping[str, Any], owner: Any) -> dict[str, Any]:
    """With the names in strings looked up where the function or alias was defined."""
    module = sys.modules.get(getattr(owner, "__module__", None) or "")
    outer = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    inner = {variable.__name__: variable for variable in getattr(owner, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__=dict(annotations))
    return typing.get_type_hints(holder, outer, inner, include_extras=True)


def members_of(kind: Any) -> dict[str, Member]:
    """The fields of a Struct, dataclass, attrs class, TypedDict or NamedTuple."""
    cls = typing.get_origin(kind) or kind
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, msgspec.Struct):
        return {f.name: Member(f.type, f.default, f.required) for f in msgspec.structs.fields(kind)}
    if is_typeddict(cls):
        required = vars(cls)["__required_keys__"]
        return {name: _key(hint, name in required) for name, hint in _hints(kind).items()}
    if dataclasses.is_dataclass(cls):
        hints = _hints(kind)
        return {
            name: _field(hints[name], field)
            for name, field in cls.__dataclass_fields__.items()
            if ClassVar not in (hints[name], typing.get_origin(hints[name]))
        }
    if issubclass(cls, tuple) and (names := getattr(cls, "_fields", ())):
        hints, defaults = _hints(kind), getattr(cls, "_field_defaults", {})
        return {
            n: Member(hints.get(n, Any), defaults.get(n, msgspec.NODEFAULT), n not in defaults)
            for n in names
        }
    if attributes := getattr(cls, "__attrs_attrs__", ()):
        hints = _hints(kind)
        return {a.name: Member(hints.get(a.name, a.type), a.default) for a in attributes}
    return {}


def validators_of(cls: type) -> list[Any]:
    """Its methods that bear one of pydantic's decorators."""
    attributes = (value for base in cls.__mro__ for value in vars(base).values())
    return [each for each in attributes if type(each).__name__ == "PydanticDescriptorProxy"]


def _hints(kind: Any) -> dict[str, Any]:
    hints: dict[str, Any] = get_class_annotations(kind)
    return hints


def _key(hint: Any, required: bool) -> Member:
    """`__required_keys__` is wrong about a qualifier that was written in a string."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        inner = _key(arguments[0], required)
        return inner._replace(kind=Annotated[inner.kind, *arguments[1:]])
    if origin in (typing.Required, typing.NotRequired):
        return _key(arguments[0], origin is typing.Required)
    return Member(hint, required=required)


def _field(hint: Any, field: dataclasses.Field[Any]) -> Member:
    if field.default is not dataclasses.MISSING:
        return Member(hint, field.default, required=False)
    return Member(hint, required=field.default_factory is dataclasses.MISSING)
