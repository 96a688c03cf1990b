"""A worker's turns with the model: what it is told, and what each kind of reply leads to."""

from outlay import events
from outlay.engine import prompts
from outlay.engine.assignment import Assignment
from outlay.engine.calling import Caller, usable
from outlay.engine.compaction import reason_to_summarise
from outlay.engine.digest import digest, unreported
from outlay.engine.seat import Seat
from outlay.engine.stops import LIMITS, Stop
from outlay.model.reply import Reply
from outlay.model.request import Conversation, Preamble, Request, text_blocks, text_of
from outlay.money import policy
from outlay_protocol.budget import Amount

_MOST_WASTED_REPLIES = 3
_TURNS_BEFORE_SUBMITTING = 12
_TURNS_AFTER_FAILED_SUMMARY = 5
_DIGEST_SIZES = (8_000, 1_500)


class Thinker:
    def __init__(self, assignment: Assignment, seat: Seat) -> None:
        self._assignment, self._seat = assignment, seat
        self._session, self._worker = assignment.session, assignment.worker
        self._caller = Caller(assignment, seat)
        self._least_output = policy.LEAST_OUTPUT
        self._wasted = self._last_calls = 0
        self._no_summary_before = 0

    async def think(self) -> None:
        """Take one turn. A usable reply leaves the worker with calls to make, or with a claim."""
        await self._summarise_if_due()
        # All waiting comes first, so that what the model is then told is up to date.
        draft = self._request([*self._unsent(), self._budget_left()])
        await self._caller.wait_for_budget(draft, self._least_output)
        await self._session.until_unpaused()
        texts = [*self._unsent(), self._budget_left()]
        if self._assignment.submit_tool and (order := self._order_to_submit(texts)):
            texts.append(order)
        reply = await self._caller.ask(self._request(texts), "work", self._least_output, texts)
        self._session.treasury.restore_reserve(self._worker.id)
        if usable(reply, "work"):
            self._wasted = 0
            wanted = min(reply.usage.output * 5 // 4, policy.MOST_OUTPUT)
            self._least_output = max(policy.LEAST_OUTPUT, wanted)
        else:
            self._recover_from(reply)

    async def wrap_up(self, stop: Stop) -> None:
        """Get the worker's last words, from its whole conversation or else from a digest."""
        order, state = prompts.wrap_up(stop), self._session.state
        texts = [*self._unsent(), *unreported(state, self._worker)[-10:], order]
        requests = [self._request(texts, may_call=False)]
        bare = Preamble(self._assignment.preamble.model, self._session.settings.effort, order)
        for size in _DIGEST_SIZES:
            notes = [self._worker.job.goal[:size], digest(state, self._worker, size), order]
            requests.append(Request(bare, Conversation(), text_blocks([*filter(None, notes)])))
        for request in requests:
            try:
                reply = await self._caller.ask(request, "wrap_up", policy.LEAST_LAST_WORDS)
            except Stop:
                continue
            if usable(reply, "wrap_up") or not (reply.failure and reply.failure.kind == "too_long"):
                return

    def _request(self, texts: list[str], *, may_call: bool = True) -> Request:
        worker, preamble = self._worker, self._assignment.preamble
        return Request(preamble, worker.conversation, worker.user_turn(texts), may_call=may_call)

    def _unsent(self) -> list[str]:
        worker = self._worker
        if worker.conversation.messages:
            return list(worker.notes)
        summary = worker.summary and prompts.carry_on(worker.summary)
        opening = [worker.brief, summary, *worker.instructions, *worker.notes]
        return list(dict.fromkeys(filter(None, opening)))

    def _budget_left(self) -> str:
        return prompts.budget_left(
            self._assignment.available(),
            self._assignment.seconds_left(),
            with_tokens=self._session.state.budget.tokens is not None,
        )

    def _order_to_submit(self, texts: list[str]) -> str | None:
        """A planner or verifier isn't wrapped up, so it is told while it can still afford to."""
        assignment = self._assignment
        assert assignment.submit_tool
        worst = self._caller.worst_case(self._request(texts), self._least_output)
        if (
            assignment.available().lacks(worst + worst + Amount(tool_calls=1))
            or self._worker.exchanges >= _TURNS_BEFORE_SUBMITTING
            or self._session.clock.now() >= assignment.submit_by
        ):
            self._last_calls += 1
            if self._last_calls > _MOST_WASTED_REPLIES + self._worker.rejections:
                raise Stop("stuck", f"It would not call {assignment.submit_tool}.")
            return prompts.submit_now(assignment.submit_tool)
        return prompts.submit_now(assignment.submit_tool) if self._worker.bad_submissions else None

    def _recover_from(self, reply: Reply) -> None:
        """A reply that can't be used is paid for, left out of the history, and asked for again."""
        failure, reason = reply.failure, reply.stop_reason
        if (failure and failure.kind == "too_long") or reason == "model_context_window_exceeded":
            return self._start_afresh(failure.message if failure else "The context window is full.")
        if failure:
            raise Stop("error", failure.message)
        if reason == "refusal":
            raise Stop("refusal", reply.explanation)
        if reason == "max_tokens" and self._caller.max_tokens < policy.MOST_OUTPUT:
            self._least_output = min(2 * self._caller.max_tokens, policy.MOST_OUTPUT)
            return None
        self._wasted += 1
        if self._wasted >= _MOST_WASTED_REPLIES:
            raise Stop(
                "error", f"The model gave no usable reply in {self._wasted} tries ({reason})."
            )
        if reason == "max_tokens":
            self._nudge(prompts.REPLY_TOO_LONG)
        elif reply.malformed or reason == "schema_enforcement_failed":
            self._nudge(prompts.MALFORMED_REPLY)
        elif reason != "pause_turn":
            self._nudge(prompts.EMPTY_REPLY)
        return None

    def _nudge(self, text: str) -> None:
        if text not in self._worker.notes:
            self._session.emit(events.Noted(self._worker.id, text, "nudge"))

    def _start_afresh(self, problem: str) -> None:
        conversation = self._worker.conversation
        if not conversation.messages:
            raise Stop("error", problem)
        notes = digest(self._session.state, self._worker, min(conversation.tokens, 20_000))
        self._session.emit(events.Compacted(self._worker.id, notes, "too_long"))

    async def _summarise_if_due(self) -> None:
        assignment, worker = self._assignment, self._worker
        reason = reason_to_summarise(
            worker.conversation,
            sum(len(call.result or "") for call in worker.calls.values()),
            assignment.context_window,
            assignment.tariff,
            assignment.available().steps,
        )
        if not reason or worker.exchanges < self._no_summary_before:
            return
        self._no_summary_before = worker.exchanges + _TURNS_AFTER_FAILED_SUMMARY
        request = self._request([prompts.SUMMARISE], may_call=False)
        try:
            reply = await self._caller.ask(request, "summary", policy.LEAST_OUTPUT)
        except Stop as stop:
            if stop.reason not in LIMITS:
                raise
            return
        if usable(reply, "summary"):
            self._session.emit(events.Compacted(worker.id, text_of(reply.content), reason))
            self._no_summary_before = 0
