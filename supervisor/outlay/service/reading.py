"""Turns the parts of a request into validated structs, or says which field is wrong."""

import codecs
import functools
from collections.abc import Mapping
from typing import Any, TypeVar, get_origin, get_type_hints

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from outlay.errors import Invalid
from outlay.service.faults import located

LARGEST_BODY = 2_000_000
LARGEST_UPLOAD = 30_000_000
"""With attachments. The rest of such a body is still held to `LARGEST_BODY`."""
DEEPEST_BODY = 64

# So that a number too large for a float is refused by its own field.
_decode = msgspec.json.Decoder(float_hook=float).decode

S = TypeVar("S", bound=msgspec.Struct)


class _Unread(msgspec.Struct):
    attachments: msgspec.Raw = msgspec.Raw()


async def read_body(request: Request, kind: type[S]) -> S:
    takes_files = "attachments" in kind.__struct_fields__
    content = await _content(request, LARGEST_UPLOAD if takes_files else LARGEST_BODY)
    if len(content) > LARGEST_BODY:
        return _with_attachments(content.removeprefix(codecs.BOM_UTF8), kind)
    try:
        document = _decode(content.decode("utf-8-sig").strip() or "{}")
        too_deep = _depth(document) > DEEPEST_BODY
    except RecursionError:
        too_deep = True
    except msgspec.ValidationError as error:
        raise Invalid("The body has a number with too many digits.", "body") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _not_json(error) from error
    if too_deep:
        raise Invalid(f"The body is nested more than {DEEPEST_BODY} deep.", "body")
    return _converted(document, kind, strict=True)


def read_query(request: Request, kind: type[S]) -> S:
    """A list may be given by repeating its name, or with commas."""
    query = request.query_params
    lists = {
        name: [item.strip() for value in query.getlist(name) for item in value.split(",") if item]
        for name in _lists_in(kind)
    }
    return _converted(_given(query) | lists, kind, strict=False)


def read_headers(request: Request, kind: type[S]) -> S:
    names = (name for name in kind.__struct_encode_fields__ if name in request.headers)
    return _converted(_given({name: request.headers[name] for name in names}), kind, strict=False)


@functools.cache
def _lists_in(kind: type[msgspec.Struct]) -> list[str]:
    return [name for name, hint in get_type_hints(kind).items() if get_origin(hint) is list]


def _given(values: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in values.items() if value}


def _with_attachments(content: bytearray, kind: type[S]) -> S:
    """Decoded straight to its type, so that megabytes of anything else are never built."""
    too_large = HTTPException(413, f"The body is over {LARGEST_BODY:,} bytes, attachments aside.")
    try:
        attached = msgspec.json.decode(content, type=_Unread).attachments
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise too_large from error
    if len(content) - len(attached) > LARGEST_BODY:
        raise too_large
    try:
        body = msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError as error:
        raise located(error, kind) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _not_json(error) from error
    if not getattr(body, "attachments", None):
        raise too_large
    return body


def _not_json(error: Exception) -> Invalid:
    cause = "" if isinstance(error, UnicodeError) else f" ({error})"
    return Invalid(f"The body must be JSON in UTF-8{cause}.", "body")


async def _content(request: Request, largest: int) -> bytearray:
    too_large = HTTPException(413, f"The body is over {largest:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > largest:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > largest:
                raise too_large
    except ClientDisconnect as error:
        raise Invalid("The body was cut short.", "body") from error
    return content


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth


def _converted(value: Any, kind: type[S], *, strict: bool) -> S:
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise located(error, kind) from error
