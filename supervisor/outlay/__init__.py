"""Outlay: a supervisor for LLM agents whose bill never passes the budget."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlay.stuck import StuckDetector as StuckDetector

# Loaded on first use: a worker that imports `tool` from here must stay small.
_HOMES = {
    "outlay.approvals": ["ApprovalRequest", "Decision"],
    "outlay.errors": ["Busy", "JournalError", "UnknownRun"],
    "outlay.plan": ["Plan", "Subtask"],
    "outlay.run": ["Run"],
    "outlay.settings": ["Price"],
    "outlay.stuck": ["StuckDetector"],
    "outlay.supervisor": ["Supervisor"],
    "outlay_protocol.budget": ["Budget"],
    "outlay_protocol.errors": ["OutlayError", "UsageError"],
    "outlay_protocol.result": ["Result"],
    "outlay_workers.contract": [
        "AuthFailed",
        "Forbidden",
        "InvalidArguments",
        "NotFound",
        "RateLimited",
        "Stale",
        "TimedOut",
        "ToolContext",
        "ToolError",
        "ToolResult",
        "Unavailable",
    ],
    "outlay_workers.tools": ["Tool", "tool"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'outlay' has no attribute {name!r}")
