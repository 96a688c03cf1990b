"""Outlay's own messages as a tenant gets them.

They are written for someone at the terminal, and are stored so with a run. A tenant has no use for
flags, commands and variables, and should not learn the server's paths and addresses.
"""

import re
from typing import Any, TypeVar

import anyio.to_thread
import msgspec

from outlay import events
from outlay.web import markdown
from outlay.web.entries import AnyEntry, Finished
from outlay_protocol.result import Result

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
        (r"to read those, install Outlay with its `pdf` extra", "this server can't read those"),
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
    """A result, an event or an entry of the page's view, with such messages reworded."""
    changes: dict[str, Any] = {}
    if error := getattr(record, "error", None):
        changes["error"] = told = _public_error(error, getattr(record, "stop_reason", None))
        if answer := getattr(record, "answer", None):
            is_only_that = answer.startswith("Outlay failed: ")
            changes["answer"] = told if is_only_that else answer.replace(error, told)
    if warnings := getattr(record, "warnings", None):
        changes["warnings"] = [
            each if each.startswith(_QUOTES_THE_TENANT) else public_text(each) for each in warnings
        ]
    if hasattr(record, "on") and (reason := getattr(record, "reason", None)):  # Of a wait.
        changes["reason"] = public_text(reason)
    if isinstance(record, events.RunEnded):
        changes["result"] = public(record.result)
    if isinstance(record, Result):
        changes["subtasks"] = [public(subtask) for subtask in record.subtasks]
        changes["resume_command"] = record.resume_command and f"POST /runs/{record.run_id}/resume"
    return msgspec.structs.replace(record, **changes) if changes else record


async def public_entry(entry: AnyEntry) -> AnyEntry:
    if isinstance(entry, Finished) and (told := public(entry)).answer != entry.answer:
        told.markdown = await anyio.to_thread.run_sync(markdown.parsed, told.answer)
        return told
    return public(entry)


def _public_error(error: str, stop_reason: str | None) -> str:
    """What a failed check or a blocked worker said is the tenant's to see."""
    if stop_reason == "blocked":
        said, _, flags = error.partition(" This may help: --expose ")
        wanted = flags.replace(" --expose ", ", ")
        return f"{said} The operator could let it reach: {wanted}" if wanted else said
    return error if stop_reason == "unverified" else public_text(error)
