"""What is posted: data for a program, and a few lines for a person."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgspec

from outlay import events
from outlay.engine.books.stops import EXPLANATIONS
from outlay.state.run import RunState
from outlay_protocol.result import Result
from outlay_protocol.text import one_line, printable, shorten

Kind = Literal["approval.requested", "cap.reached", "cap.warning", "map.ended", "run.ended"]

_LONGEST_FIELD, _LONGEST_QUOTE = 4_000, 200
_LONGEST_TEXT = 3_000
"""Slack's limit for a block."""
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_MENTION_OR_LINK = re.compile(r"@|:(?=//)|\bwww(?=\.)|\](?=\()", re.IGNORECASE)
_WORD_JOINER = "\u2060"


class Notice(NamedTuple):
    id: str
    kind: Kind
    body: bytes


def of_approval(state: RunState, event: events.ApprovalRequested) -> Notice:
    request = event.request
    data = {
        "approval": request.id,
        "worker": request.worker,
        "tool": request.tool,
        "effect": request.effect,
        "description": shorten(request.description, _LONGEST_FIELD),
        "expires": request.expires,
    }
    lines = [
        f"Run {state.id} of {_quoted(state.tenant)} waits for approval to call {request.tool}.",
        f"Task: {_quoted(state.task)}",
        f"Call: {_quoted(request.description)}",
        f"See all of it on the page or with outlay approvals. Its id is {request.id}.",
    ]
    return _about_run("approval.requested", state, event, data, lines)


def of_ending(state: RunState, event: events.RunEnded) -> Notice:
    result, spent = event.result, event.result.spent
    data = {
        "status": result.status,
        "stop_reason": result.stop_reason,
        "spent_usd": spent.usd,
        "unconfirmed_usd": spent.unconfirmed_usd,
        "budget_usd": state.budget.usd,
        "answer": shorten(result.answer, _LONGEST_FIELD),
        "error": result.error and shorten(result.error, _LONGEST_FIELD),
    }
    is_plain = result.status in ("completed", "cancelled")
    why = "" if is_plain else f", because {EXPLANATIONS[result.stop_reason]}"
    lines = [
        f"Run {state.id} of {_quoted(state.tenant)} ended as {result.status}{why}."
        f" {_cost(spent.usd, spent.unconfirmed_usd)}",
        f"Task: {_quoted(state.task)}",
    ]
    if result.error:
        lines.append(f"Error: {_quoted(result.error)}")
    return _about_run("run.ended", state, event, data, lines)


def of_cap(state: RunState, event: events.Alert) -> Notice:
    is_reached = event.level == "exhausted"
    lines = [
        f"Tenant {_quoted(state.tenant)} {'has reached' if is_reached else 'is near'} its cap.",
        one_line(event.message, 2 * _LONGEST_QUOTE),
    ]
    data = {"message": shorten(event.message, _LONGEST_FIELD)}
    return _about_run("cap.reached" if is_reached else "cap.warning", state, event, data, lines)


def of_map(tenant: str, results: Sequence[Result]) -> Notice:
    statuses = Counter(result.status for result in results)
    usd = round(sum(result.spent.usd for result in results), 9)
    unconfirmed = round(sum(result.spent.unconfirmed_usd for result in results), 9)
    data = {
        "tenant": tenant,
        "rows": len(results),
        "statuses": statuses,
        "spent_usd": usd,
        "unconfirmed_usd": unconfirmed,
    }
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    line = f"A map of {_quoted(tenant)} ended: {counts}. {_cost(usd, unconfirmed)}"
    return _notice(f"msg_{secrets.token_hex(12)}", "map.ended", time.time(), data, [line])


def _about_run(
    kind: Kind, state: RunState, event: events.Event, data: dict[str, Any], lines: list[str]
) -> Notice:
    run = {"run_id": state.id, "tenant": state.tenant, "task": shorten(state.task, _LONGEST_FIELD)}
    return _notice(f"msg_{state.id}_{event.seq}", kind, event.at, run | data, lines)


def _notice(id_: str, kind: Kind, at: float, data: dict[str, Any], lines: list[str]) -> Notice:
    text = shorten(_inert("\n".join(lines)), _LONGEST_TEXT)
    body = {
        "type": kind,
        "timestamp": datetime.fromtimestamp(at, UTC),
        "data": data,
        "text": text,
        # Slack has no escape for its markup, and makes links of bare names but in plain text.
        "mrkdwn": False,
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        ],
    }
    return Notice(id_, kind, msgspec.json.encode(body))


def _inert(text: str) -> str:
    """An invisible character breaks what a chat program would make a mention or a link of."""
    return _MENTION_OR_LINK.sub(rf"\g<0>{_WORD_JOINER}", printable(text)).translate(_ENTITIES)


def _quoted(words: str) -> str:
    """On one line, so that they can't pass for a line of Outlay's."""
    return f"“{one_line(words, _LONGEST_QUOTE)}”"


def _cost(usd: float, unconfirmed: float) -> str:
    return f"It cost ${usd:.4f}{f' (${unconfirmed:.4f} unconfirmed)' if unconfirmed else ''}."
