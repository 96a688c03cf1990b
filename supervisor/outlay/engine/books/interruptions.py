"""The results of calls that never gave one."""

import msgspec

from outlay.state.worker import OpenCall
from outlay_protocol.envelope import OUTCOME_UNKNOWN, Envelope, failure
from outlay_workers.replies import summarise


def summary_of(call: OpenCall) -> str:
    return summarise(call.tool, msgspec.json.decode(call.arguments))


def cut_short(
    call: OpenCall, error_type: str, message: str, *, retryable: bool = False
) -> Envelope:
    """A change that had begun may have happened, so it is never reported as merely failed."""
    if call.started_as in (None, "read"):
        hint = "You may try once more, or ask for less." if retryable else "Carry on without it."
        result = failure(summary_of(call), error_type, message, hint)
        if retryable:
            return msgspec.structs.replace(result, retryable=True, max_retries_remaining=1)
        return result
    hint = "It may or may not have taken effect. Check which before you do anything like it again."
    return failure(summary_of(call), OUTCOME_UNKNOWN, message, hint)
