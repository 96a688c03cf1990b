"""One trace a run, by the GenAI conventions: run > worker > turn > chat and execute_tool.

The supervisor makes every span from the run's events, so a killed worker loses none.
"""

import json
import os
import secrets
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from outlay import events
from outlay.model.blocks import text_of
from outlay.money.ledger import Account
from outlay.state.run import RunState
from outlay.telemetry.program_spans import ProgramSpans
from outlay_protocol.budget import NANO, NOTHING, Amount
from outlay_protocol.envelope import decode_envelope
from outlay_protocol.text import shorten

CONTENT_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_LONGEST_CONTENT = 16_000
_MOVES = {events.Allocated: "allocate", events.Borrowed: "borrow", events.Reclaimed: "reclaim"}


def start_root(tracer: Tracer, earlier: events.RunStarted | None = None) -> Span:
    """Under the application's current span or, for a resume, under the run's first root."""
    context = None
    if earlier:
        ids = int(earlier.trace_id, 16), int(earlier.span_id, 16)
        first = trace.SpanContext(*ids, is_remote=True, trace_flags=trace.TraceFlags(1))
        context = trace.set_span_in_context(trace.NonRecordingSpan(first))
    attributes = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.agent.name": "outlay"}
    return tracer.start_span("invoke_workflow outlay", context, attributes=attributes)


def ids_of(root: Span) -> tuple[str, str]:
    """A run has a trace id even while nothing records, in case a resume does."""
    context = root.get_span_context()
    if not context.is_valid:
        return secrets.token_hex(16), secrets.token_hex(8)
    return trace.format_trace_id(context.trace_id), trace.format_span_id(context.span_id)


class RunTrace:
    def __init__(self, tracer: Tracer, root: Span, state: RunState, provider: str) -> None:
        self._tracer, self._root, self._state, self._provider = tracer, root, state, provider
        self._with_content = os.environ.get(CONTENT_SWITCH, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )
        self._workers: dict[str, Span] = {}
        self._turns: dict[str, tuple[int, Span, int]] = {}
        """Each worker's latest turn: its number, its span, and the nano-dollars it has cost."""
        self._chats: dict[int, Span] = {}
        self._programs: dict[str, ProgramSpans] = {}
        self._tools: dict[tuple[str, str], Span] = {}
        root.set_attributes({"outlay.run.id": state.id, "outlay.tenant": state.tenant})
        if state.earlier:
            root.set_attribute("outlay.run.follows", state.earlier.run_id)

    def __call__(self, event: events.AnyEvent) -> None:
        match event:
            case events.ModelCalled():
                self._start_chat(event)
            case events.ModelReplied():
                self._end_chat(event)
            case events.ToolStarted():
                self._end_unfinished(self._tools.pop((event.worker, event.call_id), None))
                self._tools[event.worker, event.call_id] = self._start_tool(event)
            case events.ToolEnded():
                self._end_tool(event)
            case events.ToolSeen() if program := self._program(event.worker):
                program.add_tool(event, *_tool_span(event))
            case events.Allocated() | events.Borrowed() | events.Reclaimed():
                attributes = _amount("outlay", event.amount) | {"outlay.worker": event.worker}
                span = self._workers.get(event.worker, self._root)
                span.add_event(_MOVES[type(event)], attributes)
            case events.Briefed():
                self._worker(event.worker)
            case events.Waiting():
                why = {"outlay.reason": event.reason} if event.reason else {}
                self._worker(event.worker).add_event("wait", {"outlay.for": event.on} | why)
            case events.WorkerKilled():
                reason = event.reason if self._with_content else event.reason.split(" after ")[0]
                self._worker(event.worker).add_event("kill", {"outlay.reason": reason})
            case events.Noted(kind="stuck" | "rejected"):
                self._worker(event.worker).add_event(event.kind)
            case events.FellBack():
                why = {"gen_ai.request.model": event.model, "outlay.reason": event.reason}
                self._worker(event.worker).add_event("fallback", why)
            case events.FeePaid():
                self._worker(event.worker).add_event("fee", {"outlay.cost.usd": event.cost.usd})
            case events.Compacted():
                self._worker(event.worker).add_event("compact", {"outlay.reason": event.reason})
            case events.ApprovalRequested(request=request):
                attributes = {"outlay.approval": request.id, "gen_ai.tool.name": request.tool}
                self._worker(event.worker).add_event("approval_requested", attributes)
            case events.ApprovalDecided():
                self._decided(event)
            case events.Checked():
                passed = {} if event.passed is None else {"outlay.passed": event.passed}
                self._root.add_event("check", {"outlay.by": event.by, **passed})
            case events.Steered():
                self._root.add_event("steer", {"outlay.worker": event.worker or "all"})
            case events.Alert():
                self._root.add_event("alert", {"outlay.message": event.message})
            case events.WorkerEnded():
                self._worker(event.worker)
                self._end_worker(event.worker, event.status, event.stop_reason)
            case events.RunEnded(result=result):
                for worker in reversed(list(self._workers)):
                    self._end_worker(worker, result.status, result.stop_reason)
                self._root.set_attributes(_amount("outlay.budget", self._state.limits.amount))
                _end(self._root, self._state.ledger.run, result.status, result.stop_reason)

    def _child(self, parent: Span, name: str, attributes: dict[str, Any], **options: Any) -> Span:
        context = trace.set_span_in_context(parent)
        return self._tracer.start_span(name, context, attributes=attributes, **options)

    def _worker(self, name: str) -> Span:
        if name not in self._workers:
            worker = self._state.workers[name]
            job, operation = worker.job, worker.agent.operation
            parent = self._worker(job.parent) if job.parent else self._root
            agent = name.replace("(", "").replace(")", "")
            attributes = {
                "gen_ai.operation.name": operation,
                "gen_ai.agent.name": agent,
                "outlay.role": job.role,
            } | ({"outlay.agent": job.agent} if job.agent else {})
            self._workers[name] = self._child(parent, f"{operation} {agent}", attributes)
        return self._workers[name]

    def _program(self, worker: str) -> ProgramSpans | None:
        if worker not in self._programs and self._state.workers[worker].is_program:
            self._programs[worker] = ProgramSpans(self._worker(worker), self._child)
        return self._programs.get(worker)

    def _turn(self, worker: str) -> Span:
        number = self._state.workers[worker].turns
        if worker not in self._turns or self._turns[worker][0] != number:
            self._end_turn(worker)
            span = self._child(self._worker(worker), f"turn {number}", {"outlay.turn": number})
            self._turns[worker] = number, span, 0
        return self._turns[worker][1]

    def _end_turn(self, worker: str) -> None:
        if turn := self._turns.pop(worker, None):
            turn[1].end()

    def _start_chat(self, event: events.ModelCalled) -> None:
        program = self._program(event.worker)
        turn = program.start_turn(event) if program else self._turn(event.worker)
        if event.purpose in ("work", "wrap_up", "summary"):
            turn.set_attribute("outlay.purpose", event.purpose)
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self._provider,
            "gen_ai.request.model": event.model,
            "gen_ai.request.max_tokens": event.max_tokens,
            "outlay.purpose": event.purpose,
            "outlay.held.usd": event.held.usd,
        }
        name = f"chat {event.model}"
        self._chats[event.seq] = self._child(turn, name, attributes, kind=SpanKind.CLIENT)

    def _end_chat(self, event: events.ModelReplied) -> None:
        worker, usage, program = event.worker, event.usage, self._program(event.worker)
        parent = self._worker(worker) if program else self._turn(worker)
        # A call that a crash cut short has no span yet in this process.
        chat = self._chats.pop(event.hold, None) or self._child(parent, "chat", {})
        attributes: dict[str, Any] = {
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write + usage.cache_write_1h,
            "outlay.cost.usd": event.cost.usd,
        }
        if event.response_id:
            attributes["gen_ai.response.id"] = event.response_id
        if event.request_id:
            attributes["outlay.request.id"] = event.request_id
        if event.unconfirmed:
            attributes["outlay.cost.unconfirmed_usd"] = event.unconfirmed / NANO
        if event.stop_reason:
            attributes["gen_ai.response.finish_reasons"] = [event.stop_reason]
        if event.error:
            attributes["error.type"] = "model_call_failed"
            chat.set_status(StatusCode.ERROR, event.error)
        if self._with_content:
            attributes["gen_ai.input.messages"] = _message("user", "\n\n".join(event.sent))
            attributes["gen_ai.output.messages"] = _message("assistant", text_of(event.content))
        chat.set_attributes(attributes)
        chat.end()
        left = _amount("outlay.remaining", self._state.ledger[worker].free.beyond(NOTHING))
        left["outlay.remaining.seconds"] = self._state.limits.seconds - event.elapsed
        if program:
            return program.end_turn(event, left | {"outlay.cost.usd": event.cost.usd})
        number, turn, cost = self._turns[worker]
        self._turns[worker] = number, turn, (cost := cost + event.cost.nano_usd)
        return turn.set_attributes(left | {"outlay.cost.usd": cost / NANO})

    def _start_tool(self, event: events.ToolStarted | events.ToolEnded) -> Span:
        name, attributes = _tool_span(event)
        if self._with_content:
            arguments = self._state.workers[event.worker].calls[event.call_id].arguments
            attributes["gen_ai.tool.call.arguments"] = shorten(arguments, _LONGEST_CONTENT)
        return self._child(self._turn(event.worker), name, attributes)

    def _end_tool(self, event: events.ToolEnded) -> None:
        span = self._tools.pop((event.worker, event.call_id), None) or self._start_tool(event)
        if self._state.workers[event.worker].calls[event.call_id].failed:
            result = decode_envelope(event.result)
            span.set_attribute("error.type", kind := result.error_type or result.status)
            span.set_status(StatusCode.ERROR, kind)
        if self._with_content:
            span.set_attribute("gen_ai.tool.call.result", shorten(event.result, _LONGEST_CONTENT))
        span.end()

    def _decided(self, event: events.ApprovalDecided) -> None:
        attributes: dict[str, Any] = {
            "outlay.approval": event.approval,
            "outlay.approved": event.decision.approved,
            "outlay.outcome": event.decision.outcome,
            "outlay.edited": event.decision.arguments is not None,
            "outlay.always": event.decision.always,
        }
        self._worker(event.worker).add_event("approval_decided", attributes)

    def _end_unfinished(self, span: Span | None) -> None:
        if span:
            span.set_status(StatusCode.ERROR, "interrupted")
            span.end()

    def _end_worker(self, worker: str, status: str, stop_reason: str) -> None:
        for key in [key for key in self._tools if key[0] == worker]:
            self._end_unfinished(self._tools.pop(key))
        self._end_turn(worker)
        if program := self._programs.pop(worker, None):
            program.end()
        _end(self._workers.pop(worker), self._state.ledger[worker], status, stop_reason)


def _tool_span(
    event: events.ToolStarted | events.ToolEnded | events.ToolSeen,
) -> tuple[str, dict[str, Any]]:
    return f"execute_tool {event.tool[:64]}", {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": event.tool,
        "gen_ai.tool.call.id": event.call_id,
    }


def _end(span: Span, account: Account, status: str, stop_reason: str) -> None:
    outcome = {"outlay.status": status, "outlay.stop_reason": stop_reason}
    span.set_attributes(_amount("outlay.spent", account.spent) | outcome)
    if stop_reason in ("error", "stuck", "unverified", "blocked", "refusal"):
        span.set_status(StatusCode.ERROR, stop_reason)
    span.end()


def _amount(prefix: str, amount: Amount) -> dict[str, Any]:
    return {
        f"{prefix}.usd": amount.usd,
        f"{prefix}.tokens": amount.tokens,
        f"{prefix}.steps": amount.steps,
        f"{prefix}.tool_calls": amount.tool_calls,
    }


def _message(role: str, text: str) -> str:
    part = {"type": "text", "content": shorten(text, _LONGEST_CONTENT)}
    return json.dumps([{"role": role, "parts": [part]}])
