"""What is said as a run starts, and as it ends."""

from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from outlay.cli.output import counted, dollars, duration, plain, status, table
from outlay.guards.permissions import Permissions
from outlay.money.ledger import Account
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay.telemetry.providers import exports, trace_link
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.result import Result
from outlay_protocol.text import one_line
from outlay_workers.sandbox import bubblewrap


def opening(out: Console, state: RunState, *, attended: bool) -> None:
    budget = state.budget
    # The counts that nobody stated last longer than the money.
    counts = {"token": budget.tokens, "step": budget.steps, "tool call": budget.tool_calls}
    stated = [counted(count, noun) for noun, count in counts.items() if count]
    seconds = budget.deadline or state.limits.seconds - state.elapsed  # Unstated, it starts anew.
    limits = ", ".join([f"${budget.usd:g}", *stated, duration(seconds)])
    out.print(plain(f"Run {state.id}, on {state.settings.model}. Budget: {limits}."))
    sandboxed = bool(bubblewrap.find_bubblewrap(Path(state.settings.dir)))
    asked = Permissions(state.settings).would_ask(state.tools, sandboxed=sandboxed)
    if asked and not attended:
        out.print(
            plain(
                f"Nobody is here to approve calls, so the run will park at any call of"
                f" {', '.join(asked)} that --allow or --check doesn't cover.",
                "dim",
            )
        )


def accounts(state: RunState) -> Table:
    """What a subtask paid to be verified shows as given back, and as the verifiers' spend."""

    def money(*moved: Amount) -> list[str]:
        return [
            *(dollars(each.usd) if each.nano_usd else "" for each in moved),
            str(moved[2].steps),
        ]

    def row(account: Account, verifying: Amount = NOTHING) -> list[str]:
        spent, reclaimed = account.spent - verifying, account.reclaimed + verifying
        return money(account.allocated, account.borrowed, spent, reclaimed)

    def spent_by(workers: Iterable[WorkerState]) -> Amount:
        return sum((state.ledger[worker.id].spent for worker in workers), NOTHING)

    made = table(["worker", "ended"], ["allocated", "borrowed", "spent", "reclaimed", "steps"])
    for worker in (each for each in state.children(None) if each not in state.verifiers):
        ended = worker.outcome
        how = status(ended.status, ended.stop_reason) if ended else Text("unfinished", "yellow")
        verifying = spent_by(each for each in state.verifiers if each.job.parent == worker.id)
        made.add_row(plain(worker.id), how, *row(state.ledger[worker.id], verifying))
    if state.verifiers:
        made.add_row(
            "(verifying)", "", *money(NOTHING, NOTHING, spent_by(state.verifiers), NOTHING)
        )
    made.add_section()
    made.add_row("run", "", *row(state.ledger.run), style="bold")
    return made


def shares(state: RunState) -> Table:
    made = table(["subtask", "after"], ["weight", "share"])
    for worker in state.plan:
        job, share = worker.job, state.ledger[worker.id].allocated
        cells = job.id, ", ".join(job.after), f"{job.weight:g}", dollars(share.usd)
        made.add_row(*map(plain, cells))
    return made


def closing(out: Console, state: RunState, result: Result, *, resumable: bool = True) -> None:
    spent = result.spent
    unsure = f" ({dollars(spent.unconfirmed_usd)} unconfirmed)" if spent.unconfirmed_usd else ""
    checked = {True: ", verified", False: "", None: ", not verified"}[result.verified]
    judged = result.status == "completed" and not state.settings.plan_only
    out.print()
    out.print(shares(state) if state.settings.plan_only else accounts(state))
    out.print()
    out.print(
        status(result.status, result.stop_reason)
        + Text(
            f"{checked * judged}: {dollars(spent.usd)}{unsure} of"
            f" ${state.budget.usd:g}, {counted(spent.tokens, 'token')},"
            f" {counted(spent.tool_calls, 'tool call')}, {duration(spent.seconds)}.",
            "default",
        )
    )
    # An answer ends with the error that stopped it, unless that came later.
    unsaid = [result.error] if result.error and result.error not in result.answer else []
    for warning in [*result.warnings, *unsaid]:
        out.print(plain(warning, "yellow"), soft_wrap=True)
    for line in _next_steps(state, result, resumable):
        out.print(plain(line), soft_wrap=True)


def _next_steps(state: RunState, result: Result, resumable: bool) -> list[str]:
    lines = []
    if result.changed_files:
        lines.append(f"Changed: {one_line(', '.join(result.changed_files), 1_000)}")
        lines.append(f"Review:  outlay diff {result.run_id}  (or outlay undo {result.run_id})")
    if result.status == "waiting":
        for approval, asked in state.approvals.items():
            lines.append(f"{asked.worker} asks to call {asked.request.tool}:")
            lines.append(asked.request.description)
            lines.append(f"Decide:  outlay approve {approval}  (or outlay deny {approval})")
    if result.resume_command and resumable:
        lines.append(f"Resume:  {result.resume_command}")
    unsent = "" if exports("TRACES") else "  (not sent: OTEL_EXPORTER_OTLP_ENDPOINT is unset)"
    return [*lines, f"Trace:   {trace_link(result.trace_id)}{unsent}"]
