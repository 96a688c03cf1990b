"""Restates for pydantic what it would refuse or pass over: Structs, TypedDicts and `Meta`."""

import collections
import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired, Required

import annotated_types
import msgspec
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import core_schema
from typing_extensions import TypedDict, is_typeddict

from outlay_workers.annotations import (
    Member,
    meaning_of,
    members_of,
    parts_of,
    validators_of,
)

CONFIG = pydantic.ConfigDict(val_json_bytes="base64", allow_inf_nan=False)
"""As msgspec has it. A model keeps its own."""
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
_UNDERSTOOD = ("Gt", "Ge", "Lt", "Le", "MultipleOf", "MinLen", "MaxLen", "Predicate", "Unit")


def restated(kind: Any) -> Any:
    """A type from which pydantic makes the same values. Raises `TypeError` if there is none."""
    _refuse_what_pydantic_ignores(kind)
    return _Mirrors().of(kind)


def restated_parameters(members: Mapping[str, Member]) -> Any:
    """A TypedDict of them all."""
    for member in members.values():
        _refuse_what_pydantic_ignores(member.kind, member.default)
    mirrors, whole = _Mirrors(), _empty_dict("Arguments")
    whole.__annotations__ = {name: mirrors.key(member) for name, member in members.items()}
    for name, key in whole.__annotations__.items():
        # Rules and hooks find an argument by the name of its parameter.
        if FieldInfo.from_annotation(typing.get_args(key)[0]).validation_alias not in (None, name):
            raise TypeError(f"its parameter `{name}` has an alias; rename the parameter instead")
    return whole


def _refuse_what_pydantic_ignores(*kinds: Any) -> None:
    for part in parts_of(*kinds):
        cls = part if isinstance(part, type) else type(part)
        if any(base.__module__.startswith("pydantic.v1") for base in cls.__mro__):
            raise TypeError(f"{cls.__name__} is of pydantic 1; use pydantic 2")
        if isinstance(part, annotated_types.BaseMetadata) and not (
            cls.__module__.startswith("pydantic.")
            or hasattr(cls, "__get_pydantic_core_schema__")
            or (cls.__module__ == "annotated_types" and cls.__name__ in _UNDERSTOOD)
        ):
            raise TypeError(f"pydantic doesn't enforce {cls.__name__}; use an AfterValidator")
        owner = typing.get_origin(part) or part
        if _is_pydantic_class(owner) and any(isinstance(p, msgspec.Meta) for p in parts_of(part)):
            raise TypeError(f"pydantic ignores the msgspec.Meta within {owner.__name__}; use Field")


def _is_pydantic_class(part: Any) -> bool:
    """Whether pydantic reads it by rules of its own, which a mirror would lose."""
    return isinstance(part, type) and (
        hasattr(part, "__pydantic_fields__")
        or hasattr(part, "__get_pydantic_core_schema__")
        or bool(validators_of(part))
    )


def _is_foreign(part: Any) -> bool:
    # Before Python 3.12, pydantic takes only the backport of TypedDict.
    return isinstance(part, msgspec.Meta | msgspec.StructMeta) or typing.is_typeddict(part)


class _Mirrors:
    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}

    def of(self, kind: Any) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (typing.Union, types.UnionType):
            choices = tuple(self.of(a) for a in arguments if a is not msgspec.UnsetType)
            return typing.Union[choices]  # noqa: UP007
        if not any(map(_is_foreign, parts_of(kind))) or _is_pydantic_class(origin or kind):
            return kind
        if (meant := meaning_of(kind)) is not kind:
            return self.of(meant)
        if origin is Annotated:
            inner, *notes = arguments
            others = [note for note in notes if not isinstance(note, msgspec.Meta)]
            metas = [_Limits(note, inner) for note in notes if isinstance(note, msgspec.Meta)]
            return Annotated[self.of(inner), *others, *metas]
        if members_of(kind) or _is_foreign(origin or kind):
            return self._made.get(kind) or self._record(kind, origin or kind)
        inside = tuple(map(self.of, arguments))
        return origin[inside if len(inside) > 1 else inside[0]]

    def key(self, member: Member) -> Any:
        kind, default = self.of(member.kind), member.default
        if isinstance(default, FieldInfo):
            return Required[Annotated[kind, default]]  # Its own default still counts.
        if default is not msgspec.NODEFAULT and default is not msgspec.UNSET:
            kind = Annotated[kind, pydantic.Field(default=default)]
        return Required[kind] if member.required else NotRequired[kind]

    def _record(self, kind: Any, cls: Any) -> Any:
        members = members_of(kind)
        if issubclass(cls, tuple):
            return self._row(kind, cls, members)
        mirror, names = _empty_dict(cls.__name__), {name: name for name in members}
        mirror.__module__ = cls.__module__
        if not (cls.__doc__ or "").startswith(f"{cls.__name__}("):  # as a dataclass makes up
            mirror.__doc__ = cls.__doc__
        if hasattr(cls, "__pydantic_config__"):
            mirror.__pydantic_config__ = cls.__pydantic_config__
        keys: dict[str, Any] = {}
        if issubclass(cls, msgspec.Struct):
            config = cls.__struct_config__
            if config.array_like:
                raise TypeError(f"{cls.__name__} can't be array_like beside a type of pydantic")
            if config.tag_field:
                keys[config.tag_field] = Required[typing.Literal[config.tag]]
            extra = "forbid" if config.forbid_unknown_fields else "ignore"
            mirror.__pydantic_config__ = {**CONFIG, "extra": extra}
            names = dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
        elif dataclasses.is_dataclass(cls):
            names = {name: name for name in names if cls.__dataclass_fields__[name].init}
        elif not is_typeddict(cls):
            raise TypeError(f"pydantic can't read {cls.__name__}; use a dataclass or a Struct")
        made = mirror if is_typeddict(cls) else Annotated[mirror, _building(cls, names)]
        self._made[kind] = made  # Before its fields, which may refer to it.
        mirror.__annotations__ = keys | {key: self.key(members[n]) for key, n in names.items()}
        return made

    def _row(self, kind: Any, cls: Any, members: Mapping[str, Member]) -> Any:
        make: Callable[..., Any] = collections.namedtuple
        mirror = make(cls.__name__, members, defaults=cls._field_defaults.values())
        self._made[kind] = Annotated[mirror, pydantic.AfterValidator(lambda row: cls(*row))]
        mirror.__annotations__ = {name: self.of(member.kind) for name, member in members.items()}
        return self._made[kind]


def _empty_dict(name: str) -> Any:
    make: Any = TypedDict
    return make(name, {})


def _building(cls: Any, names: Mapping[str, str]) -> pydantic.AfterValidator:
    return pydantic.AfterValidator(
        lambda given: cls(**{name: given[key] for key, name in names.items() if key in given})
    )


class _Limits:
    """Has msgspec check a `Meta`, so that it means the same and no `Field` overrides it."""

    def __init__(self, meta: msgspec.Meta, kind: Any) -> None:
        while typing.get_origin(kind) is Annotated or meaning_of(kind) is not kind:
            is_noted = typing.get_origin(kind) is Annotated
            kind = typing.get_args(kind)[0] if is_noted else meaning_of(kind)
        limits = any(getattr(meta, limit) is not None for limit in _LIMITS)
        self._kind: Any = Annotated[(typing.get_origin(kind) or kind) if limits else Any, meta]
        self._shown = msgspec.json.schema(self._kind)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return self._shown | handler(schema)

    def _check(self, value: Any) -> Any:
        msgspec.convert(value, self._kind)
        return value
