"""Why an attempt failed, sorted by what can be done about it."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from outlay_protocol.text import one_line

Kind = Literal[
    "passing",  # Trying again may work.
    "too_long",  # The prompt doesn't fit the context window.
    "crowded",  # The prompt and `max_tokens` don't fit it together.
    "history",  # The server no longer accepts the earlier turns.
    "max_tokens",  # The model can't write that much.
    "effort",  # The model doesn't take that effort.
    "request",  # Something else about this request.
    "fatal",  # No other call would work either.
]
TIMEOUTS = (408, 504, 524)
"""After these statuses the server may still be working, and billing."""
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a reply of the wrong shape may raise."""

_FIXES = {
    401: "check ANTHROPIC_API_KEY",
    402: "check the account's billing and spend limit",
    403: "check what the key may use",
    404: "check the model's name and ANTHROPIC_BASE_URL",
}
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}
# Only some of these come with a code, and each server has its own words.
_SPEND_LIMIT = re.compile(
    r"(?i)spend(ing)?[ _]limit|reached your ([\w ]*usage limit|specified)|credit balance"
    r"|billing_error|insufficient[ _](quota|credits|balance)|budget[ _](has been )?exceeded"
)
_CONTEXT = re.compile(
    r"(?i)(prompt|input|request|conversation|messages?)( is| was| are)?[ _]too[ _](long|large)"
    r"|context[ _-](window|length|size|limit)|(prompt|input) (length|token count|tokens)"
    r"|too many (input )?tokens|token limit|length of the messages|max_model_len"
    r"|maximum model length|prompt exceeds|too (many images|much media)"
)
_RATE = re.compile(r"(?i)rate[ _-]?limit|per min|please wait|throttl")
_OUTPUT = re.compile(
    r"(?i)max_(new_|output_|completion_)?tokens|(completion|output|maximum) tokens"
)
_REQUESTED = re.compile(r"(?i)you requested|in the (completion|output)")
_HISTORY = re.compile(r"(?i)thinking\W*(block|changed)|signature|prefix|text content blocks")
_EFFORT = re.compile(r"(?i)effort|output_config")


@dataclass(frozen=True)
class Failure:
    message: str
    kind: Kind
    retry_after: float = 0.0
    unreachable: bool = False
    """Then no other model would do better."""

    @property
    def retryable(self) -> bool:
        return self.kind == "passing"


def refusal(status: int, body: object, headers: Mapping[str, str]) -> Failure:
    """From an HTTP error, or from an error event in a stream, whose status is 200."""
    error = _error_in(body)
    said = one_line(
        str(error.get("message") or error.get("error") or body or "no reason given"), 300
    ).rstrip(".")
    words = f"{said} {error.get('type')} {error.get('code')} {error.get('details')}"
    message = f"The model's server answered {status} ({said})"
    if status == 200:
        message = f"The stream ended in an error ({said})"
        status = _STATUSES.get(str(error.get("type")), 500)

    if _SPEND_LIMIT.search(words):
        return Failure(f"{message}: raise the account's spend limit, or add credit.", "fatal")
    if status in _FIXES:
        return Failure(f"{message}: {_FIXES[status]}.", "fatal")
    if status in (408, 409, 429) or status >= 500:
        # Some gateways pass a full context on as their own fault, and no wait would mend that.
        if status in (500, 502) and _CONTEXT.search(words) and not _RATE.search(words):
            return Failure(f"{message}.", _fault_in(words))
        if headers.get("x-should-retry") != "false":
            return Failure(f"{message}.", "passing", _retry_after(headers))
        return Failure(f"{message}.", "request")
    return Failure(f"{message}.", "too_long" if status == 413 else _fault_in(words))


def _error_in(body: object) -> dict[str, Any]:
    outer = body if isinstance(body, dict) else {}
    return inner if isinstance(inner := outer.get("error"), dict) else outer


def _fault_in(words: str) -> Kind:
    if _CONTEXT.search(words):
        return "crowded" if _OUTPUT.search(words) or _REQUESTED.search(words) else "too_long"
    if _HISTORY.search(words):
        return "history"
    if _OUTPUT.search(words):
        return "max_tokens"
    return "effort" if _EFFORT.search(words) else "request"


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        seconds, value = 0.0, headers.get(name, "")
        with contextlib.suppress(ValueError):
            seconds = float(value) * unit
        with contextlib.suppress(ValueError, OverflowError):
            seconds = email.utils.parsedate_to_datetime(value).timestamp() - time.time()
        if 0 < seconds < math.inf:
            return seconds
    return 0.0
