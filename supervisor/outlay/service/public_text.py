"""Outlay's own messages as a tenant gets them.

They are written for someone at the terminal, and are stored so with a run. A tenant has no use for
flags, commands and variables, and should not learn the server's paths and addresses.
"""

import re
from typing import Any, TypeVar

import msgspec

from outlay import events
from outlay_protocol.result import Result, SubtaskResult

S = TypeVar("S", bound=msgspec.Struct)

_ASK = ": tell the server's operator"
_TO_THE_FULL_STOP = r"(?:(?!\.(?:\s|$)).)*"
_REWORDINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?s)^Outlay failed: .*", f"Outlay failed{_ASK}."),
        (r"(?s)(The journal at|The snapshots in|Can't take a lock) .*", f"Storage failed{_ASK}."),
        (r"(?s)No host at .*", f"No machine was free to run the tools{_ASK}."),
        (r"(?s)The store at .*", f"The server has no record of this tenant's cap{_ASK}."),
        (r"The shared caps at \S+ (.*?) \(.*\)", r"The tenants' caps \1"),
        (r"(?s)(The model's credentials don't work): .*", rf"\1{_ASK}."),
        (r"Can't reach \S+ \(.*?\):", "Can't reach the model's server:"),
        (r": check (what the key may use|the account's billing and spend limit)", _ASK),
        (r"(:| at| in) (\w+://|/)[^\s(]*[^\s(.,:)]", ""),
        (r" \(\[Errno \d+\] ([^:)]*).*\)", r" (\1)"),
        (r": \w+(Error|Exception|Timeout)\(.*\)", "."),
        (r": see `outlay \w+`", ""),
        (
            rf": (check|create|give|install|see|set|start) (?={_TO_THE_FULL_STOP}"
            rf"(--\w|`outlay |ANTHROPIC_|OUTLAY_)){_TO_THE_FULL_STOP}",
            _ASK,
        ),
    ]
]
_LONGEST = 2_000
_QUOTES_THE_TENANT = "No worker has acted on this instruction"


def public_text(text: str) -> str:
    reworded = text[:_LONGEST]
    for pattern, replacement in _REWORDINGS:
        reworded = pattern.sub(replacement, reworded)
    return text if reworded == text[:_LONGEST] else reworded


def public(record: S) -> S:
    """A result or an event, with such messages reworded."""
    changes: dict[str, Any] = {}
    match record:
        case Result():
            changes = _public_ending(record) | {
                "subtasks": [public(subtask) for subtask in record.subtasks],
                "warnings": [_public_warning(warning) for warning in record.warnings],
                "resume_command": record.resume_command and f"POST /runs/{record.run_id}/resume",
            }
        case SubtaskResult() | events.WorkerEnded():
            changes = _public_ending(record)
        case events.RunEnded():
            changes = {"result": public(record.result)}
        case events.ModelReplied(error=str(error)):
            changes = {"error": public_text(error)}
        case events.Alert():
            changes = {"message": public_text(record.message)}
        case events.Planned(dropped=str(why)):
            changes = {"dropped": public_text(why)}
        case events.Waiting() | events.WorkerKilled() | events.Uncovered() if record.reason:
            changes = {"reason": public_text(record.reason)}
        case events.Checked(passed=None):
            changes = {"reason": public_text(record.reason)}
    return msgspec.structs.replace(record, **changes) if changes else record


def _public_warning(warning: str) -> str:
    return warning if warning.startswith(_QUOTES_THE_TENANT) else public_text(warning)


def _public_ending(ending: Result | SubtaskResult | events.WorkerEnded) -> dict[str, Any]:
    """The answer of one that stopped short quotes its error."""
    if not ending.error:
        return {}
    told = _public_error(ending.error, ending.stop_reason)
    is_only_that = ending.answer.startswith("Outlay failed: ")
    answer = told if is_only_that else ending.answer.replace(ending.error, told)
    return {"error": told, "answer": answer}


def _public_error(error: str, stop_reason: str | None) -> str:
    """What a failed check or a blocked worker said is the tenant's to see."""
    if stop_reason == "blocked":
        said, _, flags = error.partition(" This may help: --expose ")
        wanted = flags.replace(" --expose ", ", ")
        return f"{said} The operator could let it reach: {wanted}" if wanted else said
    return error if stop_reason == "unverified" else public_text(error)
