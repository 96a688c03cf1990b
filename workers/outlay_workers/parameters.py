"""A function's signature as a JSON schema, and as the validator of that schema."""

import inspect
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from outlay_protocol.errors import UsageError
from outlay_workers import typed
from outlay_workers.annotations import Member, needs_pydantic
from outlay_workers.contract import InvalidArguments, ToolContext
from outlay_workers.unquoting import unquoted


class Parameters(Protocol):
    @property
    def schema(self) -> dict[str, Any]: ...

    @property
    def context_type(self) -> Any:
        """That of its context's data, or None if it takes no context."""

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments of the call. Raises `InvalidArguments`."""


class _Arguments(Protocol):
    schema: dict[str, Any]

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The values, or else what is wrong with each."""


class Signature:
    def __init__(self, parameters: Sequence[inspect.Parameter]) -> None:
        first = parameters[0].annotation if parameters else None
        takes_context = ToolContext in (first, typing.get_origin(first))
        self.context_type = (*typing.get_args(first), Any)[0] if takes_context else None
        self._members = members = {p.name: _member(p) for p in parameters[takes_context:]}
        self._arguments: _Arguments
        if needs_pydantic(*(part for m in members.values() for part in (m.kind, m.default))):
            from outlay_workers.pydantic_types import Arguments

            self._arguments = Arguments(members)
        else:
            self._arguments = _PlainArguments(members)
        self.schema = msgspec.json.decode(
            msgspec.json.encode(self._arguments.schema, enc_hook=os.fspath), type=dict[str, Any]
        )

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        known = ", ".join(self._members) or "none"
        unknown = {
            name: f"no such argument; the arguments are: {known}"
            for name in arguments
            if name not in self._members
        }
        parsed, errors = self._arguments.read(arguments)
        if wrong := errors.keys() & arguments.keys():
            mended = {name: unquoted({name: arguments[name]}, self.schema)[name] for name in wrong}
            parsed, errors = self._arguments.read(arguments | mended)
        if unknown or errors:
            raise InvalidArguments(**unknown | errors)
        return parsed


def _member(parameter: inspect.Parameter) -> Member:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise UsageError(f"its parameter `{parameter}` can't be passed by name")
    if parameter.annotation is parameter.empty:
        raise UsageError(f"its parameter `{parameter.name}` needs a type annotation")
    if isinstance(parameter.default, msgspec.Meta):
        raise UsageError(f"the Meta of `{parameter.name}` belongs in Annotated[...]")
    if parameter.default is parameter.empty:
        return Member(parameter.annotation)
    return Member(parameter.annotation, parameter.default, required=False)


class _PlainArguments:
    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members = members
        schemas, definitions = msgspec.json.schema_components(
            [member.kind for member in members.values()], schema_hook=typed.path_schema
        )
        properties = {
            name: schema if member.required else schema | {"default": member.default}
            for (name, member), schema in zip(members.items(), schemas, strict=True)
        }
        required = [name for name, member in members.items() if member.required]
        self.schema: dict[str, Any] = {
            "type": "object",
            "properties": properties,
            "required": required,
        }
        if definitions:
            self.schema["$defs"] = definitions

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        parsed, errors = {}, {}
        # One by one, so that the model hears of every wrong field at once.
        for name, member in self._members.items():
            if name in arguments:
                try:
                    parsed[name] = msgspec.convert(
                        arguments[name], member.kind, dec_hook=typed.to_path, str_keys=True
                    )
                except msgspec.ValidationError as error:
                    errors[name] = str(error)
            elif member.required:
                errors[name] = "required"
            else:
                parsed[name] = member.default
        return parsed, errors
