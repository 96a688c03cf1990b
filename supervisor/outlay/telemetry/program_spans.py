"""The spans below an outside program's: sub-agent > turn > execute_tool.

Its turns may overlap, and a tool is known of only once its result comes by.
"""

import time
from collections.abc import Callable
from typing import Any

from opentelemetry.trace import Span, StatusCode

from outlay import events
from outlay.recent import Recent

_MOST_OPEN_CALLS = 4_000


class ProgramSpans:
    def __init__(self, program: Span, child: Callable[..., Span]) -> None:
        """`child` starts a span from its parent, name and attributes."""
        self._program, self._child = program, child
        self._sub_agents: dict[str, Span] = {}
        self._last_active: dict[str, int] = {}
        self._turns: dict[int, tuple[Span, tuple[str, ...]]] = {}
        self._askers: Recent[str, tuple[Span, int]] = Recent(_MOST_OPEN_CALLS)

    def start_turn(self, call: events.ModelCalled) -> Span:
        parent = self._program
        for name in call.sub_agent:
            if name not in self._sub_agents:
                attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
                self._sub_agents[name] = self._child(parent, f"invoke_agent {name}", attributes)
            parent = self._sub_agents[name]
        about = {"outlay.turn": call.turn, "outlay.purpose": call.purpose}
        self._turns[call.seq] = self._child(parent, f"turn {call.turn}", about), call.sub_agent
        return self._turns[call.seq][0]

    def end_turn(self, reply: events.ModelReplied, attributes: dict[str, Any]) -> None:
        if reply.hold not in self._turns:  # A crash cut it short.
            return
        turn, sub_agent = self._turns.pop(reply.hold)
        turn.set_attributes(attributes)
        turn.end(now := time.time_ns())
        self._last_active |= dict.fromkeys(sub_agent, now)
        for block in reply.content:
            if block["type"] == "tool_use":
                self._askers[block["id"]] = turn, now

    def add_tool(self, seen: events.ToolSeen, name: str, attributes: dict[str, Any]) -> None:
        turn, began = self._askers.pop(seen.call_id, (self._program, None))
        span = self._child(turn, name, attributes, start_time=began)
        if seen.failed:
            span.set_status(StatusCode.ERROR, "error")
        span.end()

    def end(self) -> None:
        """Nothing says when a sub-agent is done, so each ends with its last turn."""
        for name, span in self._sub_agents.items():
            span.end(self._last_active.get(name))
