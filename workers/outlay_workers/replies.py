"""Turns whatever a tool returned or raised into an envelope."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sized
from pathlib import PurePath
from typing import Any

import msgspec

from outlay_protocol.envelope import NO_DATA, CallStatus, Envelope, failure
from outlay_protocol.text import shorten, well_formed
from outlay_workers.contract import InvalidArguments, ToolError, ToolResult
from outlay_workers.media.kinds import is_pillow_image, kind_of

LARGEST_DATA = 16_000
"""The most bytes of `data` that a model is shown at once."""
READ_ON = "continue_from"
"""The argument, taken by every tool, that fetches more of a cut result."""

_LONGEST_MESSAGE = 2_000
_LONGEST_VALUE = 80
_LONGEST_SUMMARY = 240
_MOST_ERRORS = 20


class _Said(msgspec.Struct, array_like=True):
    """The fields of a tool's own `ToolResult` that must be checked."""

    status: CallStatus
    total_matches: int | None
    is_complete: bool


def summarise(tool: str, arguments: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        value = value[:_LONGEST_VALUE] if isinstance(value, str) else value
        return shorten(to_json(value).decode(), _LONGEST_VALUE)

    listed = ", ".join(f"{name}={shown(value)}" for name, value in arguments.items())
    return shorten(well_formed(f"{tool}({listed})"), _LONGEST_SUMMARY)


def to_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_plain)
    except UnicodeEncodeError:
        # File names that aren't UTF-8 arrive as lone surrogates, which only `json` lets through.
        plain = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
        return well_formed(json.dumps(plain, ensure_ascii=False)).encode()


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PurePath) or not isinstance(value, Iterator):
        return str(value)
    return list(value)


def as_result(value: Any) -> ToolResult:
    """Pictures and PDFs become attachments, since a model can make nothing of their base64."""
    result = value if isinstance(value, ToolResult) else ToolResult(value)
    is_list = isinstance(result.data, list | tuple)
    items = result.data if is_list else [result.data]
    if not any(map(_is_attachable, items)):
        return result
    attachments, shown = list(result.attachments), []
    for item in items:
        if _is_attachable(item):
            attachments.append(item)
            item = f"See attachment {len(attachments)}."
        shown.append(item)
    return dataclasses.replace(result, data=shown if is_list else shown[0], attachments=attachments)


def _is_attachable(value: Any) -> bool:
    return bool(kind_of(value)) if isinstance(value, bytes | bytearray) else is_pillow_image(value)


def returned(summary: str, result: ToolResult) -> Envelope:
    data = list(result.data) if isinstance(result.data, Iterator) else result.data
    total = result.total_matches
    if total is None and isinstance(data, list | tuple | set | frozenset):
        total = len(data)
    said = msgspec.convert((result.status, total, result.is_complete), _Said)
    status, total, is_complete = said.status, said.total_matches, said.is_complete
    if status != "success":
        hint = ToolError.hint
    elif not is_complete:
        hint = "This is only part of what there is. Narrow the request to see the rest."
    elif result.attachments:
        hint = "Use this result, and what is attached to it."
    elif total == 0 or (isinstance(data, Sized) and not len(data)):
        hint = "It worked and found nothing. Don't retry it: change the request, or report that."
    else:
        hint = "Use this result."
    envelope = Envelope(
        status=status,
        query_summary=_tidy(result.query_summary or summary),
        data=msgspec.Raw(to_json(data)),
        total_matches=total,
        is_complete=is_complete,
        next_action_hint=_tidy(result.next_action_hint or hint),
    )
    if status != "error":
        return envelope
    return msgspec.structs.replace(
        envelope, error_type=ToolError.error_type, error_message="The tool failed.", retryable=False
    )


def raised(summary: str, error: BaseException) -> Envelope:
    try:
        return _raised(summary, error)
    except Exception as fault:
        message = f"The tool raised a malformed {type(error).__name__} ({type(fault).__name__})."
        return failure(summary, "exception", message, ToolError.hint)


def _raised(summary: str, error: BaseException) -> Envelope:
    if isinstance(error, InvalidArguments):
        wrong = list(error.errors.items())[:_MOST_ERRORS]
        return Envelope(
            status="validation_error",
            query_summary=summary,
            data=NO_DATA,
            is_complete=True,
            errors={_tidy(name): _tidy(problem) for name, problem in wrong},
            retryable_after_correction=True,
            next_action_hint="Correct the arguments named in `errors`, and call again.",
        )
    if not isinstance(error, ToolError):
        message = _tidy(f"{type(error).__name__}: {error}")
        return failure(summary, "exception", message, ToolError.hint)
    wait = error.retry_after if error.retryable else None
    return Envelope(
        status="error",
        query_summary=summary,
        data=msgspec.Raw(to_json(error.data)),
        is_complete=True,
        error_type=error.error_type,
        error_message=_tidy(str(error)),
        retryable=error.retryable,
        retry_after_ms=None if wait is None else round(1000 * wait),
        max_retries_remaining=error.max_retries if error.retryable else None,
        user_facing_message=error.user_facing_message and _tidy(error.user_facing_message),
        next_action_hint=_tidy(error.hint),
    )


def page(whole: Envelope, start: int) -> Envelope:
    """As much as fits, from `start`: whole items of a list, or else characters of its text."""
    data = msgspec.json.decode(whole.data)
    shown: list[msgspec.Raw] | str
    # Each item brings a comma or the closing bracket, which leaves the opening one.
    room = LARGEST_DATA - 1
    if isinstance(data, list) and max(map(len, items := _items(whole)), default=0) < room:
        shown, length, unit = [], len(items), "items"
        for item in items[start:]:
            if (room := room - len(item) - 1) < 0:
                break
            shown.append(item)
    else:
        text = data if isinstance(data, str) else bytes(whole.data).decode()
        shown, length, unit = text[start : start + LARGEST_DATA], len(text), "characters"
        while (size := len(to_json(shown))) > LARGEST_DATA:
            shown = shown[: len(shown) * LARGEST_DATA // size - 1]
    part = msgspec.structs.replace(whole, data=msgspec.Raw(to_json(shown)))
    end = start + len(shown)
    if end >= length:
        return part
    hint = (
        f"Cut after {end:,} of {length:,} {unit}. Narrow the request, or read on by repeating"
        f' the call with the added argument "{READ_ON}": {end}.'
    )
    return msgspec.structs.replace(part, is_complete=False, next_action_hint=hint)


def _items(whole: Envelope) -> list[msgspec.Raw]:
    return msgspec.json.decode(whole.data, type=list[msgspec.Raw])


def _tidy(text: str) -> str:
    return well_formed(shorten(str(text), _LONGEST_MESSAGE))
