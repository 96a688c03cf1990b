"""JSON responses, and the status that each kind of error gets."""

import logging
import math
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from outlay.errors import Busy, Conflict, Invalid, JournalAway, UnknownRun
from outlay.service.bodies import Problem
from outlay.service.public_text import public_text
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_log = logging.getLogger("outlay")


def as_json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = msgspec.json.encode(value)
    return Response(body, status, {**PRIVATE, **(headers or {})}, "application/json")


async def explain(request: Request, error: Exception) -> Response:
    message, field, headers = public_text(str(error)), None, None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case Busy():
            status, headers = 429, {"Retry-After": str(max(1, math.ceil(error.retry_after)))}
        case UnknownRun():
            status, message = 404, "There is no such run or approval."
        case Conflict():
            status = 409
        case Invalid():
            status, message, field = 422, str(error), error.field and one_line(error.field, 200)
        case UsageError():
            # No field is to blame, so it is about the server's own settings.
            _log.error("A request failed: %s", error)
            status, message = (
                503,
                "The server isn't set up for this: its log tells the operator why.",
            )
        case JournalAway():
            status, headers = 503, {"Retry-After": "2"}
            message = "The server's database is out of reach. Runs wait, and go on when it is back."
        case _:
            # Its message names the server's files, so it is for the operator alone.
            _log.error("A request failed: %s", error)
            status, message = 503, "The server can't use its storage: its log says why."
    return as_json(Problem(one_line(message, 500), field), status, headers)
