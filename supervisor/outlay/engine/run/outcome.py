"""Turns the state of a run that has stopped into its result."""

from dataclasses import dataclass
from typing import Any, Literal

import anyio
import msgspec

from outlay import events
from outlay.engine.books.ending import close_books, outcome_of
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import EXPLANATIONS, Stop
from outlay.engine.run import follow_up
from outlay.engine.run.shortfall import explained, shortfall_of
from outlay.engine.run.typed_answer import typed_output
from outlay.engine.worker.blocks import flags_that_would_help
from outlay.errors import JournalError
from outlay.guards.test_files import tests_among
from outlay.money.ledger import Account
from outlay.state.changed_files import shown
from outlay.state.run import INSTRUCTION, RunState
from outlay_protocol.budget import NANO, NOTHING
from outlay_protocol.result import (
    LIMITS,
    ModelUse,
    Quantity,
    Result,
    Shortfall,
    Spent,
    Status,
    SubtaskResult,
)
from outlay_protocol.text import one_line

NO_CALL = (
    "The program made no model call through Outlay. If it has credentials of its own, what it spent"
    " is outside the budget."
)


@dataclass
class Ending:
    """Filled in as the run goes, so that it is the best there is whenever the run stops."""

    answer: str | None = None
    verified: bool | None = None
    stop: Stop | None = None
    reached: bool = False
    """The run came to its end by itself."""
    closing_failure: str | None = None
    output: Any = None
    """The typed answer, as plain JSON."""


async def finish(recorder: Recorder, ending: Ending, *, parked: bool = False) -> Result:
    state, stop = recorder.state, ending.stop
    recorder.clock.set_stopped("ended", True)
    close_books(recorder, EXPLANATIONS[stop.reason] if stop else None)
    if stop and stop.reason in LIMITS and not state.lacks_only_a_slice(stop.reason):
        message = f"Run {state.id} stopped because {EXPLANATIONS[stop.reason]}."
        scope: Literal["run", "tenant"] = "tenant" if stop.reason == "tenant" else "run"
        recorder.emit(events.Alert(scope, "exhausted", f"{message} {_cause(state, stop)}"))
    with anyio.CancelScope(shield=True):
        try:
            await recorder.commit()
        except JournalError as error:
            ending.stop = stop or Stop("error", str(error))
        result = _result(state, ending, recorder.clock.now())
        result = recorder.emit(events.RunEnded(result, parked)).result
        try:
            await recorder.commit()
        except JournalError as error:
            result = msgspec.structs.replace(result, error=str(error))
    return result


def unrecorded(state: RunState, error: BaseException) -> Result:
    """The result of a run whose own could not be put together."""
    problem = f"Outlay failed: {error!r}"
    return Result(
        run_id=state.id,
        trace_id=state.started.trace_id,
        status="partial",
        stop_reason="error",
        answer=f"{problem}. See what was found with `outlay show {state.id}`.",
        spent=spent_from(state.ledger.run, state.elapsed),
        error=problem,
    )


def with_output(result: Result, kind: Any) -> Result:
    if not kind or result.status != "completed":
        return result
    return msgspec.structs.replace(result, output=typed_output(result.answer, kind))


def _result(state: RunState, ending: Ending, seconds: float) -> Result:
    stop = ending.stop
    planned = [] if state.settings.plan_only else [state.workers[name] for name in state.subtasks]
    parts = {w.id: w.outcome or outcome_of(state, w, stop or Stop("cancelled")) for w in planned}
    current = [ended for name, ended in parts.items() if name not in state.replaced]
    unfinished = [ended.worker for ended in current if ended.status != "completed"]
    status = _status(state, ending)
    answer = ending.answer or _assembled(current)
    if stop:
        answer = f"{answer}\n\n{_what_is_left(state, stop, unfinished)}".strip()
    error = (stop.detail or _losses(state, stop)) if stop else None
    shortfall = shortfall_of(state, stop)
    if stop and stop.reason in LIMITS and state.stopped_before and state.stands_still:
        answer = state.stopped_before.answer
        error = (
            f"This resume could get no further, because {EXPLANATIONS[stop.reason]}, and it spent"
            f" nothing. {_cause(state, stop)}"
        )
    return Result(
        run_id=state.id,
        trace_id=state.started.trace_id,
        status=status,
        stop_reason=stop.reason if stop else "done",
        answer=answer,
        verified=False if stop and stop.reason == "unverified" else ending.verified,
        spent=spent_from(state.ledger.run, seconds),
        verifying=Quantity.of(sum((state.ledger[w.id].spent for w in state.verifiers), NOTHING)),
        subtasks=[_subtask(state, ended) for ended in parts.values()],
        models=[
            ModelUse(worker.id, model, Quantity.of(spent))
            for worker in state.workers.values()
            for model, spent in worker.spent_on.items()
        ],
        output=None if stop else ending.output,
        error=error,
        changed_files=state.files.names,
        unfinished=unfinished,
        resume_command=_resume_command(state, stop, shortfall),
        shortfall=shortfall,
        warnings=_warnings(state, ending),
    )


def _status(state: RunState, ending: Ending) -> Status:
    if not ending.stop:
        return "completed"
    if ending.stop.reason == "approval":
        return "waiting"
    if ending.stop.reason == "shutdown" and not state.settings.account:
        return "parked"
    # One worker's being cancelled leaves the rest of the answer standing.
    if ending.stop.reason == "cancelled" and not (ending.reached and len(state.plan) > 1):
        return "cancelled"
    worked = any(worker.exchanges for worker in state.workers.values())
    return "failed" if ending.stop.reason == "error" and not worked else "partial"


def _assembled(parts: list[events.WorkerEnded]) -> str:
    if len(parts) == 1:
        return parts[0].answer
    return "\n\n".join(f"## {part.worker} ({part.status})\n{part.answer}" for part in parts)


def _what_is_left(state: RunState, stop: Stop, unfinished: list[str]) -> str:
    lines = [f"[Stopped because {EXPLANATIONS[stop.reason]}.] {_cause(state, stop)}".strip()]
    if len(state.plan) > 1:
        goals = ((name, state.workers[name].job.goal) for name in unfinished)
        lines += [f"Left to do: {name}: {one_line(goal, 200)}" for name, goal in goals]
    return "\n".join(lines)


def _cause(state: RunState, stop: Stop) -> str:
    shortfall = None if stop.detail else shortfall_of(state, stop)
    return explained(shortfall) if shortfall else stop.detail or ""


def _losses(state: RunState, stop: Stop) -> str | None:
    """If worst-case charges had a real part in the money's running out."""
    run, loss = state.ledger.run, state.largest_loss
    if loss and stop.reason in ("usd", "tenant") and run.unconfirmed > run.spent.nano_usd / 10:
        lost = f"${run.unconfirmed / NANO:.4f} of the spend is a worst case, not a confirmed bill."
        return f"{lost} {loss.why_unconfirmed}"
    return None


def _warnings(state: RunState, ending: Ending) -> list[str]:
    warnings = [*follow_up.losses(state)]
    if why := state.plan_dropped:
        warnings.append(f"The planner gave no plan, so one worker took the whole task. {why}")
    if why := ending.closing_failure:
        warnings.append(f"The closing call failed, so the answer is the subtasks' own. {why}")
    for subject, verdict in state.verdicts.items():
        if verdict.passed is None:
            about = subject or "the answer"
            warnings.append(f"The verifier gave no verdict on {about}. {verdict.reason}")
    for worker, model, reason in dict.fromkeys(
        (e.worker, e.model, e.reason) for e in state.fallbacks
    ):
        why = "its model was not answering" if reason == "outage" else "the money was running out"
        warnings.append(f"{worker} went on with {model}, because {why}.")
    checks = state.settings.checks
    unvouched = (checks or state.settings.python_checks) and not (ending.stop or ending.verified)
    if unvouched and (tests := one_line(", ".join(tests_among(state.files.names, checks)), 300)):
        warnings.append(f"The checks passed, but no verifier judged the changes to {tests}.")
    programs = [worker for worker in state.workers.values() if worker.is_program]
    if why := state.uncovered:
        so = (
            "what a program changed can't be undone"
            if programs
            else "sandboxed commands could only read it"
        )
        warnings.append(f"{why} It had no snapshots, so {so}.")
    warnings += [beyond_undo(state)] * bool(state.files.beyond_undo)
    warnings += [f"{each.id}: {NO_CALL}" for each in programs if each.claim and not each.turns]
    if not ending.stop or ending.stop.reason != "approval":
        unheard = (one_line(text.removeprefix(INSTRUCTION), 200) for text in state.unheard)
        warnings += [f"No worker has acted on this instruction: {text}" for text in unheard]
    return warnings


def beyond_undo(state: RunState) -> str:
    names = one_line(", ".join(sorted(map(shown, state.files.beyond_undo))), 500)
    return f"These were changed too, and are too secret or large for undo to put back: {names}"


def _resume_command(state: RunState, stop: Stop | None, shortfall: Shortfall | None) -> str | None:
    if not stop or stop.reason == "refusal" or state.settings.account:
        return None
    command = f"outlay resume {state.id}"
    if stop.reason == "blocked":
        return " ".join([command, *flags_that_would_help(state)])
    if not shortfall or shortfall.limit == "tenant":
        return command
    total = round(state.limits.total(shortfall.limit) + shortfall.more, 9)
    unit = "s" * (shortfall.limit == "deadline")
    return f"{command} --{shortfall.limit.replace('_', '-')} {total:.15g}{unit}"


def spent_from(account: Account, seconds: float) -> Spent:
    parts = msgspec.structs.asdict(Quantity.of(account.spent))
    return Spent(**parts, unconfirmed_usd=account.unconfirmed / NANO, seconds=round(seconds, 3))


def _subtask(state: RunState, ended: events.WorkerEnded) -> SubtaskResult:
    worker, account = state.workers[ended.worker], state.ledger[ended.worker]
    return SubtaskResult(
        id=worker.id,
        goal=worker.job.goal,
        status=ended.status,
        stop_reason=ended.stop_reason,
        answer=ended.answer,
        error=ended.error,
        allocated=Quantity.of(account.allocated),
        borrowed=Quantity.of(account.borrowed),
        spent=spent_from(account, worker.seconds),
        reclaimed=Quantity.of(account.reclaimed),
    )
