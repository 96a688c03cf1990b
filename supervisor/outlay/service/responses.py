"""JSON responses, and the status that each kind of error gets."""

import logging
import math
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from outlay.errors import Busy, Conflict, UnknownRun
from outlay.service.bodies import Problem
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_log = logging.getLogger("outlay")


class Invalid(UsageError):
    """One field of a request is at fault."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


def as_json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = msgspec.json.encode(value)
    return Response(body, status, {**PRIVATE, **(headers or {})}, "application/json")


async def explain(request: Request, error: Exception) -> Response:
    message, field, headers = str(error), None, None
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
            status, field = 422, error.field and one_line(error.field, 200)
        case UsageError():
            status = 422
        case _:
            # Its message names the server's files, so it is for the operator alone.
            _log.error("A request failed: %s", error)
            status, message = 503, "The server can't use its storage: its log says why."
    return as_json(Problem(one_line(message, 500), field), status, headers)
