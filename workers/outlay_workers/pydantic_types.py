"""Types that pydantic validates. Imported only once such a type has been met."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NewType

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from outlay_protocol.text import one_line
from outlay_workers import mirrors
from outlay_workers.annotations import Member

_MOST_PROBLEMS = 20
_MASKED = b'"**********"'


class Reader:
    """It and its schema raise `TypeError` for a type that can't be checked in full."""

    def __init__(self, kind: Any) -> None:
        with _refusing():
            self._adapter = _adapter(mirrors.restated(kind))

    def json_schema(self) -> dict[str, Any]:
        return _schema(self._adapter)

    def validate_json(self, text: str) -> Any:
        # By name too, since a field's alias for writing need not be its alias for reading.
        return self._adapter.validate_json(text, by_name=True)


class Arguments:
    """All of a function's parameters, so that one set of `$defs` serves them."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        with _refusing():
            self._adapter = _adapter(mirrors.restated_parameters(members))
        self.schema: dict[str, Any] = {"required": []} | _schema(self._adapter)
        del self.schema["title"]

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The values, or else what is wrong with each."""
        try:
            # As JSON, in which even a strict model takes a string for a date.
            return self._adapter.validate_json(msgspec.json.encode(arguments)), {}
        except pydantic.ValidationError as error:
            wrong: dict[str, list[Any]] = {}
            for problem in error.errors():
                name, *path = problem["loc"] or ["arguments"]
                wrong.setdefault(str(name), []).append({**problem, "loc": path})
            return {}, {name: _listed(problems) for name, problems in wrong.items()}


def explained(error: Exception) -> str:
    return _listed(error.errors()) if isinstance(error, pydantic.ValidationError) else str(error)


def dumped(value: Any) -> msgspec.Raw:
    """By alias, unless the value would come back better by name. Raises `TypeError`."""
    cls: Any = type(value)
    name, readable = cls.__name__, []
    with _refusing():
        adapter = _adapter_of_class(cls)
        texts = [adapter.dump_json(value, by_alias=by, round_trip=True) for by in (True, False)]
    for text in texts:
        with contextlib.suppress(ValueError):
            if adapter.validate_json(text, by_name=True) == value:
                return msgspec.Raw(text)
            readable.append(text)
    if _MASKED in texts[0]:
        raise TypeError(f"{name} holds a secret, which JSON would mask; pass a way to look it up")
    if not readable:
        raise TypeError(f"{name} can't be read back from its own JSON; is a field excluded?")
    return msgspec.Raw(readable[0])


def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    # An adapter takes no config for a bare class, though a plain dataclass would inherit it.
    wrap: Any = NewType
    return pydantic.TypeAdapter(wrap("Value", kind), config=mirrors.CONFIG)


@functools.lru_cache(maxsize=256)
def _adapter_of_class(cls: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(cls)


class _Untitled(GenerateJsonSchema):
    """A title that repeats its field's name would be paid for on every turn."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    with _refusing():
        return adapter.json_schema(schema_generator=_Untitled)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except pydantic.PydanticSchemaGenerationError as error:
        # Its advice, to allow arbitrary types, would only lead to the next error.
        cause = str(error).partition(". Set ")[0]
        raise TypeError(f"{one_line(cause, 300)}; use a model or a dataclass") from error
    except RecursionError as error:
        raise TypeError("it is too deep; make an alias that refers to itself a class") from error
    except Exception as error:  # Among them a bad pattern, and the lack of email-validator.
        raise TypeError(one_line(str(error).partition("\n\nFor further")[0], 300)) from error


def _listed(problems: list[Any]) -> str:
    def told(problem: Any) -> str:
        if problem["type"] == "missing" and not problem["loc"]:
            return "required"
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in problem["loc"])
        return f"{problem['msg']} - at `${path}`" if path else str(problem["msg"])

    return "; ".join(map(told, problems[:_MOST_PROBLEMS]))
