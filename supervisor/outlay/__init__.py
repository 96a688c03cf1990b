"""Outlay: a supervisor for LLM agents whose bill never passes the budget."""

import importlib
from typing import TYPE_CHECKING, Any

# Loaded on first use: a worker that imports `tool` from here must stay small.
_HOMES = {
    "outlay.spec.agents": ["Agent"],
    "outlay.engine.books.draft": ["Withdrawn"],
    "outlay.spec.approvals": ["ApprovalRequest", "Decision"],
    "outlay.cluster.address": ["Nats"],
    "outlay.errors": ["Busy", "Conflict", "JournalError", "UnknownRun"],
    "outlay.money.prices": ["Price"],
    "outlay.spec.plan": ["Plan", "Subtask"],
    "outlay.spec.plan_file": ["load_plan"],
    "outlay.runtime.account": ["Account"],
    "outlay.runtime.run": ["Run"],
    "outlay.store.journal": ["Journal"],
    "outlay.guards.stuck": ["StuckDetector"],
    "outlay.runtime.supervisor": ["Supervisor"],
    "outlay_protocol.budget": ["Budget"],
    "outlay_protocol.errors": ["OutlayError", "UsageError"],
    "outlay_protocol.result": ["Result", "Shortfall"],
    "outlay_workers.builtins": ["BUILTIN_TOOLS", "FILE_TOOLS"],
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
__all__ = [
    "BUILTIN_TOOLS",
    "FILE_TOOLS",
    "Account",
    "Agent",
    "ApprovalRequest",
    "AuthFailed",
    "Budget",
    "Busy",
    "Conflict",
    "Decision",
    "Forbidden",
    "InvalidArguments",
    "Journal",
    "JournalError",
    "Nats",
    "NotFound",
    "OutlayError",
    "Plan",
    "Price",
    "RateLimited",
    "Result",
    "Run",
    "Shortfall",
    "Stale",
    "StuckDetector",
    "Subtask",
    "Supervisor",
    "TimedOut",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Unavailable",
    "UnknownRun",
    "UsageError",
    "Withdrawn",
    "load_plan",
    "tool",
]

if TYPE_CHECKING:
    from outlay.cluster.address import Nats
    from outlay.engine.books.draft import Withdrawn
    from outlay.errors import Busy, Conflict, JournalError, UnknownRun
    from outlay.guards.stuck import StuckDetector
    from outlay.money.prices import Price
    from outlay.runtime.account import Account
    from outlay.runtime.run import Run
    from outlay.runtime.supervisor import Supervisor
    from outlay.spec.agents import Agent
    from outlay.spec.approvals import ApprovalRequest, Decision
    from outlay.spec.plan import Plan, Subtask
    from outlay.spec.plan_file import load_plan
    from outlay.store.journal import Journal
    from outlay_protocol.budget import Budget
    from outlay_protocol.errors import OutlayError, UsageError
    from outlay_protocol.result import Result, Shortfall
    from outlay_workers.builtins import BUILTIN_TOOLS, FILE_TOOLS
    from outlay_workers.contract import (
        AuthFailed,
        Forbidden,
        InvalidArguments,
        NotFound,
        RateLimited,
        Stale,
        TimedOut,
        ToolContext,
        ToolError,
        ToolResult,
        Unavailable,
    )
    from outlay_workers.tools import Tool, tool
else:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(home), name)
        raise AttributeError(f"module 'outlay' has no attribute {name!r}")
