"""Many small tasks under one budget. Each row is a run, with a slice of that budget as its own."""

import contextlib
import hashlib
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import anyio
import msgspec
from anyio.abc import TaskGroup

from outlay.concurrency import task_group
from outlay.engine.books.stops import EXPLANATIONS
from outlay.engine.run import preflight
from outlay.errors import Busy, Conflict
from outlay.money.slices import Slice, Slices
from outlay.runtime.dispatcher import Dispatcher
from outlay.runtime.intake import NewRun
from outlay.runtime.run import Run
from outlay.spec.commands import check_text
from outlay.spec.settings import Options, RunOptions
from outlay.store.owners import Tenure
from outlay.store.records import UNDER_WAY
from outlay_protocol.budget import NOTHING, PARTS, Amount, Budget
from outlay_protocol.errors import OutlayError, UsageError
from outlay_protocol.pulse import Pulse
from outlay_protocol.result import Result, Spent, StopReason

MOST_ROWS = 1_000_000
_MOST_AT_ONCE = 64
_MOST_ERRORS_RUNNING = 5
"""Ten times as many, once a row has shown that the set-up can work."""
_MOMENT = 0.001
_SMALL_TASK: Options = {"plan": False, "verify": False, "delegate": False}
_FINAL = ("done", "stuck", "unverified", "refusal", "blocked")
"""Another try would only pay for the same again."""


@dataclass(slots=True)
class _Row:
    task: str
    key: str
    run_id: str | None = None
    result: Result | None = None
    spent: Amount = NOTHING


class Batch:
    def __init__(
        self,
        dispatcher: Dispatcher,
        tasks: Iterable[str],
        budget: Budget,
        key: str | None,
        tenant: str,
        options: Options,
    ) -> None:
        self._dispatcher, self._intake, self._tenant = dispatcher, dispatcher.intake, tenant
        self._prefix, self._has_key = _prefix_for(key), key is not None
        defaults = {
            name: off for name, off in _SMALL_TASK.items() if name not in self._intake.options
        }
        self._options = cast(Options, defaults | dict(options))
        self._settings, self._code, self._limits = self._intake.terms(budget, self._options, tenant)
        # Another's context makes other rows, or one user could get another's answer or approval.
        context = msgspec.json.encode(self._settings.context, order="sorted").decode()
        self._rows = _rows_of(tasks, f"{self._prefix}{_digest(context)} ")
        self._budget, at_once = budget, min(dispatcher.max_runs, _MOST_AT_ONCE)
        self._slices = Slices[_Row](self._limits.amount, at_once)
        self._absence = dispatcher.journal.absence
        self._began = anyio.current_time() - self._absence.seconds
        self._errors, self._any_done = 0, False
        self._changed = Pulse()
        self._stop: tuple[StopReason, str | None] | None = None
        self._lacking: StopReason = "usd"
        self.size, self.finished = len(self._rows), 0

    @property
    def usd(self) -> float:
        return self._slices.spent.usd

    @property
    def _ends(self) -> float:
        """Like a run's, its time stands still while the journal is away."""
        return self._began + self._absence.seconds + self._limits.seconds

    async def carry_out(self) -> list[Result]:
        if self._rows:
            preflight.check_budget(self._limits, self._cost_of(self._rows[0]), self._settings)
        claim = self._dispatcher.journal.claim_on(f"{self._tenant} {self._prefix}")
        async with claim if self._has_key else contextlib.nullcontext(Tenure()) as claimed:
            if not claimed:
                raise Conflict("Another call of map is at work with this key.")
            self._claim = claimed
            await self._recall()
            await self._go_through_rows()
        return [row.result or self._not_started() for row in self._rows]

    async def _go_through_rows(self) -> None:
        due = [row for row in self._rows if not (row.result and row.result.stop_reason in _FINAL)]
        self.finished = self.size - len(due)
        # Last of all those that failed before, or they could stop it at the same place again.
        due.sort(key=lambda row: bool(row.result and row.result.stop_reason == "error"))
        self._slices.due.extend(due)
        try:
            async with task_group() as running:
                await self._hand_out(running)
        except* OutlayError as refusals:
            raise refusals.exceptions[0] from None

    async def _hand_out(self, running: TaskGroup) -> None:
        slices = self._slices
        while not self._has_stopped() and ((row := slices.next_row()) or slices.under_way):
            least = self._cost_of(row) if row else NOTHING
            if row and (taken := slices.take(least, self._cost_of(row, ample=True))):
                running.start_soon(self._run, row, taken)
            elif slices.under_way:
                await self._changed.next().wait()
            else:  # A shorter row may still fit.
                self._lacking = slices.left.lacks(least) or "usd"
                slices.due.popleft()

    def _cost_of(self, row: _Row, *, ample: bool = False) -> Amount:
        terms = row.task, (), self._settings, self._intake.tools, self._intake.services
        return preflight.least_budget(*terms, ample=ample) + Amount(steps=1, tool_calls=1)

    async def _run(self, row: _Row, taken: Slice) -> None:
        if run := await self._begin(row, taken):
            if self._claim.is_lost:  # Another call may be handing out the same budget.
                run.cancel()
            row.run_id, row.result, before = run.id, await run.see_through(), row.spent
            row.spent = run.state.ledger.run.spent
            lacked = next((part for part in PARTS if part == row.result.stop_reason), None)
            self._slices.give_back(row, taken, row.spent - before, lacked)
            self.finished += not lacked
            self._stop_if_hopeless(row.result, overran=run.state.overran)
        else:
            self._slices.return_unused(taken)
        self._changed.send()

    def _stop_if_hopeless(self, result: Result, *, overran: bool) -> None:
        self._errors = (self._errors + 1) * (result.stop_reason == "error")
        self._any_done |= result.status == "completed"
        too_many = self._errors >= _MOST_ERRORS_RUNNING * (10 if self._any_done else 1)
        if overran or too_many or result.stop_reason == "tenant":
            self._stop = result.stop_reason, result.error

    async def _begin(self, row: _Row, taken: Slice) -> Run | None:
        """None if the batch stops while this waits for room."""
        dispatcher, is_slice = self._dispatcher, not taken.last_of
        while not self._has_stopped():
            budget, ended = self._budget_for(row, row.spent + taken.amount), self._changed.next()
            try:
                if row.run_id:
                    return await dispatcher.reopen(
                        row.run_id, budget, self._options, is_slice=is_slice
                    )
                terms = row.task, budget, self._tenant, row.key, cast(RunOptions, self._options)
                return await dispatcher.start(
                    NewRun(*terms, resumes_itself=False, is_slice=is_slice)
                )
            except Busy as busy:
                with anyio.move_on_at(min(anyio.current_time() + busy.retry_after, self._ends)):
                    await (anyio.sleep(0) if dispatcher.closing else ended.wait())
        return None

    def _budget_for(self, row: _Row, total: Amount) -> Budget:
        stated: dict[str, Any] = {p: getattr(total, p) for p in PARTS if getattr(self._budget, p)}
        if self._budget.deadline:
            used = row.result.spent.seconds if row.result else 0
            stated["deadline"] = used + self._ends - anyio.current_time() + _MOMENT
        return Budget(**stated)

    def _has_stopped(self) -> bool:
        if not self._stop and self._dispatcher.closing:
            self._stop = "shutdown", None
        elif not self._stop and anyio.current_time() >= self._ends:
            self._stop = "deadline", None
        elif not self._stop and self._claim.is_lost:
            self._stop = "error", "This process was out of touch with the journal for too long."
        return bool(self._stop)

    async def _recall(self) -> None:
        """Rows that are no longer among the tasks still count against the budget."""
        journal, rows = self._dispatcher.journal, {row.key: row for row in self._rows}
        for key, record in (await journal.with_keys_from(self._tenant, self._prefix)).items():
            if record.status in UNDER_WAY:
                message = f"The batch's run {record.run_id} is {record.status}: wait."
                raise Conflict(message, record.run_id)
            row = rows.get(key)
            result = await journal.result(record.run_id, self._code.output if row else None)
            if result:
                spent = result.spent.amount
            else:
                ledger = (await journal.state(record.run_id)).ledger
                spent = ledger.run.spent + ledger.run.held
            self._slices.recall(spent, sufficed=record.status == "completed")
            if row:
                row.run_id, row.result, row.spent = record.run_id, result, spent

    def _not_started(self) -> Result:
        reason, error = self._stop or (self._lacking, None)
        return Result(
            run_id="",
            trace_id="",
            status="failed" if reason == "error" else "partial",
            stop_reason=reason,
            answer=f"It was not begun, or not taken up again, because {EXPLANATIONS[reason]}.",
            spent=Spent(),
            error=error,
        )


def _prefix_for(key: object) -> str:
    if not isinstance(key, str | None) or key == "":
        raise UsageError("key must be a string that names this batch.")
    return f"map {_digest(key or secrets.token_hex())} "


def _rows_of(tasks: Iterable[str], prefix: str) -> list[_Row]:
    """A row is known by its text, so a later call may have them in another order, or have more."""
    if isinstance(tasks, str) or not isinstance(tasks, Iterable):
        raise UsageError("map takes a list of tasks. For one, use run.")
    rows, seen = list[_Row](), Counter[str]()
    for number, given in enumerate(tasks):
        if number >= MOST_ROWS:
            raise UsageError(f"map takes {MOST_ROWS:,} tasks at most: split them up.")
        task = check_text(f"task at index {number}", given)
        seen[digest := _digest(task)] += 1
        rows.append(_Row(task, f"{prefix}{digest} {seen[digest]}"))
    return rows


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
