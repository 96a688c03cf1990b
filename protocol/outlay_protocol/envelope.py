"""The one JSON object that answers every tool call."""

from typing import Literal

import msgspec

CallStatus = Literal["success", "error", "validation_error", "duplicate_call_blocked"]

OUTCOME_UNKNOWN = "outcome_unknown"
"""The `error_type` of a change that was interrupted, and so may or may not have happened."""
STALE = "stale"
"""The `error_type` of an edit to something that changed after it was read."""


class Envelope(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    status: CallStatus
    query_summary: str
    data: msgspec.Raw
    total_matches: int | None = None
    is_complete: bool
    error_type: str | None = None
    error_message: str | None = None
    errors: dict[str, str] | None = None
    retryable: bool | None = None
    retryable_after_correction: bool | None = None
    retry_after_ms: int | None = None
    max_retries_remaining: int | None = None
    user_facing_message: str | None = None
    next_action_hint: str

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


NO_DATA = msgspec.Raw(b"null")
decode_envelope = msgspec.json.Decoder(Envelope).decode


def failure(
    query_summary: str, error_type: str, message: str, hint: str, status: CallStatus = "error"
) -> Envelope:
    """A failure that trying again won't mend."""
    return Envelope(
        status=status,
        query_summary=query_summary,
        data=NO_DATA,
        is_complete=True,
        error_type=error_type,
        error_message=message,
        retryable=False,
        next_action_hint=hint,
    )
