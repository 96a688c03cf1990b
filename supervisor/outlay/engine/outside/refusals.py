"""Why a program's request is not sent on, in the API's own shape. A refusal costs nothing."""

import msgspec

from outlay.engine.books.stops import EXPLANATIONS, Stop
from outlay_protocol.text import one_line, well_formed

_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "billing_error",
}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, may_pass: bool = False
    ) -> None:
        """Clients try again only if it `may_pass`."""
        super().__init__(well_formed(one_line(message, 600)))
        self.status, self._code, self._may_pass = status, code, may_pass

    @property
    def headers(self) -> dict[str, str]:
        retry = "true" if self._may_pass else "false"
        return {"content-type": "application/json", "x-should-retry": retry}

    @property
    def body(self) -> bytes:
        kind = _KINDS.get(self.status, "api_error")
        error: dict[str, object] = {"type": kind, "message": str(self)}
        if self._code:
            error["details"] = {"error_code": self._code}
        return msgspec.json.encode({"type": "error", "error": error})


def unbounded(field: str, what: str) -> Refusal:
    return Refusal(400, f"{field}: Outlay refuses {what}, because its cost has no bound.")


def unpriced(model: str) -> Refusal:
    return Refusal(
        400,
        f"model: Outlay knows no price for {model!r:.100}: check it, or have one stated.",
    )


def stopped(stop: Stop, more: str = "") -> Refusal:
    # An error's detail may name the server's files.
    detail = "See the run's result." if stop.reason == "error" else more or stop.detail or ""
    return Refusal(429, f"Outlay refuses this call, because {EXPLANATIONS[stop.reason]}. {detail}")
