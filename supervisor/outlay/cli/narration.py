"""A run's events as lines of text."""

from typing import NamedTuple

from outlay import events
from outlay.cli.output import amount, dollars
from outlay.engine.books.stops import EXPLANATIONS
from outlay.state.changed_files import shown
from outlay_protocol.budget import Budget
from outlay_protocol.envelope import decode_envelope
from outlay_protocol.text import one_line


class Line(NamedTuple):
    text: str
    style: str = ""
    notable: bool = True
    """Worth showing even beside the live tree."""


def narrate(event: events.AnyEvent, budget: Budget) -> Line | None:
    if not (line := _line(event, budget)):
        return None
    text = f"{event.worker}: {line.text}" if isinstance(event, events.WorkerEvent) else line.text
    return Line(f"{event.elapsed:6.1f}s  {one_line(text, 300)}", line.style, line.notable)


def _line(event: events.AnyEvent, budget: Budget) -> Line | None:
    match event:  # Those of every turn come first.
        case events.ModelReplied() if event.unconfirmed:
            charged = f"Charged {dollars(event.cost.usd)}, at worst."
            return Line(f"{event.why_unconfirmed} {charged}", "yellow")
        case events.ModelCalled() | events.ModelReplied() | events.ToolStarted():
            return None
        case events.ToolEnded():
            result = decode_envelope(event.result)
            ended = "" if result.status == "success" else f": {result.error_type or result.status}"
            return Line(one_line(result.query_summary, 100) + ended, "dim", notable=False)
        case events.Planned(dropped=str(why)):
            return Line(f"There is no plan, so one worker takes the whole task. {why}", "yellow")
        case events.Reopened():
            return Line(f"What the others left goes to {', '.join(event.workers)}.", "cyan")
        case events.Planned(subtasks=jobs):
            parts = (
                job.id + (f" (after {', '.join(job.after)})" if job.after else "") for job in jobs
            )
            return Line(f"plan: {'; '.join(parts)}")
        case events.RunResumed(changed_tools=[_, *_] as changed):
            names = ", ".join(changed)
            return Line(f"These tools have changed: {names}. Workers go on from notes.", "yellow")
        case events.RunResumed():
            return Line("The run is resumed.", "dim", notable=False)
        case events.Allocated() if event.amount:
            return Line(f"is allocated {amount(event.amount, budget)}", "dim", notable=False)
        case events.Borrowed():
            notable = not event.worker.startswith("(")
            return Line(f"borrows {amount(event.amount, budget)}", "cyan", notable)
        case events.Reclaimed():
            verb = "lends" if event.to_pool else "gives back"
            return Line(f"{verb} {amount(event.amount, budget)}", "cyan", notable=False)
        case events.Waiting(on="model"):
            return Line(f"waits for the model. {event.reason}", "yellow")
        case events.Waiting(on="workspace"):
            return Line("waits for another run's command in this workspace", "yellow")
        case events.FellBack():
            why = "its model is not answering" if event.reason == "outage" else "money is short"
            return Line(f"goes on with {event.model}, because {why}", "yellow")
        case events.FeePaid() if event.cost:
            return Line(f"pays its tools {dollars(event.cost.usd)}", "cyan", notable=False)
        case events.Tried():
            return Line(f"before the work, `{event.command}` {event.outcome}", "dim")
        case events.Uncovered():
            return Line(f"{event.reason} Sandboxed commands may only read it.", "yellow")
        case events.Undone():
            return Line(f"undone: {', '.join(map(shown, event.paths))}")
        case events.Waiting(on=on) if on not in ("child", "room"):
            return Line(f"waits for {'a ' * (on in ('person', 'host'))}{on}", "dim", on == "host")
        case events.ToolSeen():
            return Line(event.tool + ": failed" * event.failed, "dim", notable=False)
        case events.ProgramEnded():
            return Line(f"its program ends, with status {event.status}", "dim", notable=False)
        case events.WorkerKilled():
            return Line(f"killed, because {event.reason}", "red")
        case events.Noted(kind="stuck"):
            return Line("is going in circles, and is warned", "yellow")
        case events.Compacted():
            return Line("carries on from a summary", "dim")
        case events.Steered():
            return Line(f"instruction for {event.worker or 'all'}: {event.text}")
        case events.ApprovalRequested(request=request):
            return Line(f"asks to call {request.tool} ({request.id})", "yellow", notable=False)
        case events.ApprovalDecided(decision=decision) if decision.outcome == "expired":
            return Line(f"{event.approval} has expired with no answer", "yellow")
        case events.ApprovalDecided(decision=decision):
            why = decision.reason and f": {decision.reason}"
            return Line(f"{event.approval} is {decision.outcome}{why}")
        case events.RunEnded(parked=True):
            return Line("The supervisor shut down, and set the run aside to be resumed.", "yellow")
        case events.RunEnded(result=result) if result.status == "cancelled":
            return Line("The run is cancelled.", "yellow", notable=False)
        case events.Checked(passed=bool(passed)):
            verdict = "passes" if passed else f"fails: {event.reason}"
            subject = event.subject or "the answer"
            return Line(f"{event.by}: {subject} {verdict}", "green" if passed else "yellow")
        case events.Checked(passed=None):
            subject = event.subject or "the answer"
            return Line(f"{event.by}: no verdict on {subject}. {event.reason}", "yellow")
        case events.Alert(level="warning"):
            return Line(event.message, "yellow")
        case events.WorkerEnded(status="completed"):
            return Line("is done", "green", notable=False)
        case events.WorkerEnded():
            return Line(f"stops, because {EXPLANATIONS[event.stop_reason]}", "yellow")
    return None
