"""A stored run, told from start to end."""

from collections import defaultdict

import msgspec
from rich.console import Console
from rich.padding import Padding
from rich.rule import Rule

from outlay import events
from outlay.cli import summary
from outlay.cli.narration import narrate
from outlay.cli.output import dollars, plain, status, table
from outlay.state.run import RunState
from outlay.state.worker import substance
from outlay.store.records import RunRecord
from outlay_protocol.envelope import decode_envelope
from outlay_protocol.text import one_line

_BRIEFLY = 300


def show(out: Console, record: RunRecord, history: list[events.AnyEvent], *, full: bool) -> None:
    state = RunState.replay(history)
    out.print(plain(f"Run {record.run_id}: ", "bold") + status(record.status, record.stop_reason))
    out.print(plain(record.task))
    if state.earlier:
        out.print(plain(f"It follows run {state.earlier.run_id}.", "dim"))
    for attachment in state.started.attachments:
        out.print(plain(f"Attached: {attachment.name}", "dim"))
    if state.subtasks:
        out.print(Rule("Plan", align="left"))
        plan = table(["subtask", "after"], ["weight"], ["goal"])
        for job in (state.workers[name].job for name in state.subtasks):
            plan.add_row(*map(plain, (job.id, ", ".join(job.after), f"{job.weight:g}", job.goal)))
        out.print(plan)
        if state.plan_notes:
            out.print(plain(f"Notes for all: {state.plan_notes}"))

    by_worker = defaultdict(list)
    for event in history:
        by_worker[event.worker if isinstance(event, events.WorkerEvent) else None].append(event)
    for worker, own in by_worker.items():
        out.print(Rule(plain(worker or "The run"), align="left"))
        _tell(out, own, state, full)

    out.print(Rule("Money", align="left"))
    out.print(summary.accounts(state))
    if state.ended:
        out.print(Rule("Answer", align="left"))
        out.print(plain(state.ended.result.answer))


def _tell(out: Console, history: list[events.AnyEvent], state: RunState, full: bool) -> None:
    def quote(text: str, style: str = "") -> None:
        shown = plain(text if full else one_line(text, _BRIEFLY), style)
        out.print(Padding(shown, (0, 0, 0, 11), expand=False))

    calls: dict[int, events.ModelCalled] = {}
    for event in history:
        match event:
            case events.ModelCalled():
                calls[event.seq] = event
            case events.ModelReplied():
                turn = _heading(calls.pop(event.hold), state)
                out.print(plain(turn, "bold") + plain(f"  {_bill(event)}"))
                if event.error:
                    quote(event.error, "yellow")
                for block in event.content:
                    match block["type"]:
                        case "text" if block["text"].strip():
                            quote(block["text"].strip())
                        case "thinking" if block.get("thinking") and (full or not event.kept):
                            quote(str(block["thinking"]), "dim italic")
                        case "tool_use":
                            arguments = msgspec.json.encode(block["input"]).decode()
                            quote(f"> {block['name']} {arguments}", "cyan")
            case events.ToolEnded():
                quote(f"< {substance(decode_envelope(event.result))}", "dim")
                if full and event.traceback:
                    quote(event.traceback, "yellow")
            case events.ToolSeen():
                quote(f"< {event.result}", "dim")
            case events.Briefed() | events.CarriedOn() | events.Noted():
                quote(event.text, "italic")
            case _ if line := narrate(event, state.budget):
                out.print(plain(line.text, line.style))


def _heading(call: events.ModelCalled, state: RunState) -> str:
    purpose = "" if call.purpose == "work" else f" ({call.purpose.replace('_', '-')})"
    model = f", {call.model}" * (call.model != state.settings.model)
    by = f", sub-agent {call.sub_agent[-1]}" if call.sub_agent else ""
    return f"{call.elapsed:6.1f}s  turn {call.turn}{purpose}{model}{by}"


def _bill(event: events.ModelReplied) -> str:
    usage = event.usage
    counts = {
        "in": usage.input,
        "read from cache": usage.cache_read,
        "written to cache": usage.cache_write + usage.cache_write_1h,
        "out": usage.output,
    }
    tokens = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    unsure = " at worst" if event.unconfirmed else ""
    parts = f"{dollars(event.cost.usd)}{unsure}", tokens and f"({tokens})", event.request_id
    return "  ".join(filter(None, parts))
