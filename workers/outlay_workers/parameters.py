"""A function's signature as a JSON schema, and as the validator of that schema."""

import inspect
import os
import typing
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Protocol

import msgspec

from outlay_protocol.errors import UsageError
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


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())
        first = hints.get(parameters[0].name) if parameters else None
        takes_context = ToolContext in (first, typing.get_origin(first))
        self.context_type = (*typing.get_args(first), Any)[0] if takes_context else None
        self._parameters = {p.name: p for p in parameters[takes_context:]}
        for name, parameter in self._parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(f"its parameter `{parameter}` can't be passed by name")
            if name not in hints:
                raise UsageError(f"its parameter `{name}` needs a type annotation")
        self._types = {name: hints[name] for name in self._parameters}
        self.schema = self._schema()

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        known = ", ".join(self._parameters) or "none"
        errors = {
            name: f"no such argument; the arguments are: {known}"
            for name in arguments
            if name not in self._parameters
        }
        parsed = {}
        # One by one, so that the model hears of every wrong field at once.
        for name, parameter in self._parameters.items():
            if name in arguments:
                try:
                    parsed[name] = self._read(name, arguments[name])
                except msgspec.ValidationError as error:
                    errors[name] = str(error)
            elif parameter.default is parameter.empty:
                errors[name] = "required"
            else:
                parsed[name] = parameter.default
        if errors:
            raise InvalidArguments(**errors)
        return parsed

    def _read(self, name: str, value: Any) -> Any:
        try:
            return _convert(value, self._types[name])
        except msgspec.ValidationError:
            return _convert(unquoted({name: value}, self.schema)[name], self._types[name])

    def _schema(self) -> dict[str, Any]:
        schemas, definitions = msgspec.json.schema_components(
            self._types.values(), schema_hook=_path_schema
        )
        properties, required = {}, []
        for (name, parameter), schema in zip(self._parameters.items(), schemas, strict=True):
            if parameter.default is parameter.empty:
                properties[name] = schema
                required.append(name)
            else:
                properties[name] = schema | {"default": parameter.default}
        whole = {"type": "object", "properties": properties, "required": required}
        if definitions:
            whole["$defs"] = definitions
        return msgspec.json.decode(
            msgspec.json.encode(whole, enc_hook=os.fspath), type=dict[str, Any]
        )


def _convert(value: Any, kind: Any) -> Any:
    return msgspec.convert(value, kind, dec_hook=_to_path, str_keys=True)


def _path_schema(kind: type) -> dict[str, Any]:
    if not issubclass(kind, PurePath):
        raise UsageError(f"{kind.__name__} can't be read from JSON; use a dataclass or a Struct")
    return {"type": "string"}


def _to_path(kind: type, value: Any) -> Any:
    if not isinstance(value, str):
        raise TypeError("Expected `str`")
    return kind(value)
