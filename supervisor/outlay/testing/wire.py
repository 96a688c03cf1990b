"""Responses as bytes and silences, for either transport to play."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from outlay.testing.output import Block
from outlay.testing.script import Json, Reply

FOREVER = math.inf

_LONGEST_PING_GAP = 1.0
_FEWEST_PINGS = 10
_EVENT_STREAM = "text/event-stream; charset=utf-8"
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Unreachable(Exception):
    """The script asked that the connection never be made."""


@dataclass
class Response:
    status: int | None
    """None closes the connection without a response."""
    body: Iterable[bytes | float] = ()
    """Bytes to send, and seconds of silence between them."""
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})
    wait: float = 0.0
    """Seconds of silence before the headers."""
    breaks: bool = False
    """Whether the connection is lost after `body`."""


def plain(value: Json) -> Response:
    return Response(200, [json.dumps(value).encode()])


def failure(
    status: int, message: str, code: str | None = None, retry_after: float | str | None = None
) -> Response:
    response = Response(status, [json.dumps(_error(status, message, code)).encode()])
    if retry_after is not None:
        response.headers["retry-after"] = str(retry_after)
    return response


def overloaded(*, streaming: bool) -> Response:
    """An error that comes before any content, though a stream has had its 200 by then."""
    if not streaming:
        return failure(529, "Overloaded")
    error = _event(**_error(529, "Overloaded", None))
    return Response(200, [error], {"content-type": _EVENT_STREAM})


def unstreamed(message: Json, reply: Reply) -> Response:
    body = json.dumps(message).encode()
    half = body[: len(body) // 2]
    match reply.fault:
        case "error":
            # It has been billed, which only a time-out may be.
            return failure(504, "The request timed out", reply.error_code)
        case "cut" | "eof":
            return Response(200, [half], breaks=reply.fault == "cut")
        case "stall":
            return Response(200, [half, FOREVER])
        case _:
            return Response(200, [body])


def streamed(message: Json, blocks: list[Block], reply: Reply, delta_size: int | None) -> Response:
    usage = message["usage"]
    opening_usage = usage | {"output_tokens": 1, "output_tokens_details": None}
    opening: Json = message | {"content": [], "stop_reason": None, "usage": opening_usage}
    events = [e for index, block in enumerate(blocks) for e in _spell(index, block, delta_size)]
    rest: list[bytes | float] = [*events[: (len(events) + 1) // 2]]
    match reply.fault:
        case "error":
            rest.append(_event(**_error(529, "Overloaded", reply.error_code)))
        case "stall":
            rest = [*events[:1], FOREVER]
        case None:
            stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
            # Tier, region and the split of cache writes are only ever in `message_start`.
            counts = {name: value for name, value in usage.items() if "tokens" in name}
            rest = [*events, _event("message_delta", delta=stop, usage=counts)]
            rest.append(_event("message_stop"))
    body = chain([_event("message_start", message=opening)], _pings(reply.delay), rest)
    headers = {"content-type": _EVENT_STREAM}
    return Response(200, body, headers, breaks=reply.fault == "cut")


def _spell(index: int, block: Block, delta_size: int | None) -> Iterator[bytes]:
    size = delta_size or len(block.source)
    pieces = [block.source[start : start + size] for start in range(0, len(block.source), size)]
    blank: Json
    match block.whole["type"]:
        case "thinking":
            blank = {"signature": ""}
            deltas = [{"type": "signature_delta", "signature": block.source}]
        case "text":
            blank = {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        case _:
            blank = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in ["", *pieces]]
    yield _event("content_block_start", index=index, content_block=block.whole | blank)
    for delta in deltas:
        yield _event("content_block_delta", index=index, delta=delta)
    if block.finished:
        yield _event("content_block_stop", index=index)


def _pings(seconds: float) -> Iterator[bytes | float]:
    gap = min(_LONGEST_PING_GAP, seconds / _FEWEST_PINGS)
    while seconds > 0:
        yield min(gap, seconds)
        yield _event("ping")
        seconds -= gap


def _event(type: str, **fields: object) -> bytes:
    return f"event: {type}\ndata: {json.dumps({'type': type, **fields})}\n\n".encode()


def _error(status: int, message: str, code: str | None) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    details = {"details": {"error_code": code}} if code else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}
