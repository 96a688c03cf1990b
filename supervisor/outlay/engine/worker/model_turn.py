"""A worker's turns with the model: what it is told, and what each kind of reply leads to."""

import bisect

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.worker import blocks, prompts
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Attempts, Order, usable
from outlay.engine.worker.fallback import Fallback
from outlay.engine.worker.retries import Retries
from outlay.engine.worker.summaries import Summaries
from outlay.model.blocks import text_of
from outlay.model.reply import Reply
from outlay.model.request import Request
from outlay.money import policy
from outlay.money.policy import Appetite
from outlay_protocol.budget import Amount

_MOST_WASTED_REPLIES = 3
_MOST_BAD_SUBMISSIONS = 3
_MOST_LAST_CALLS = 3
_TURNS_BEFORE_SUBMITTING = 12
_FASTEST_TOKENS_A_SECOND = 400
_THRESHOLDS = (0.5, 0.75, 0.9)
"""The model is told its budget as it passes these. Told after every result, it stops early."""


class ModelTurn:
    def __init__(
        self,
        assignment: Assignment,
        retries: Retries,
        attempts: Attempts,
        summaries: Summaries,
        fallback: Fallback,
        recorder: Recorder,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._retries, self._attempts, self._summaries = retries, attempts, summaries
        self._emit, self._state, self._clock = recorder.emit, recorder.state, recorder.clock
        self._fallback = fallback
        self._budget_note: tuple[str, int] | None = None

    async def take(self) -> None:
        """A usable reply leaves the worker with calls to make, or with a claim."""
        self._stop_if_stuck()
        await self._summaries.summarise_if_due(max(2 * self._worker.cut_at, policy.LEAST_OUTPUT))
        last_call, turn = self._must_submit(), self._worker.turns
        try:
            reply = await self._retries.ask(
                lambda: self._compose(last_call, retry=self._worker.turns > turn)
            )
        except Stop as stop:
            can_skimp = stop.reason in ("usd", "tokens", "tenant")
            if not can_skimp or self._state.lacks_only_a_slice(stop.reason):
                raise
            if stop.reason == "tokens" or not self._fallback.for_money():
                self._summaries.shrink_or_stop(self._request(), stop)
            return
        if not usable(reply, "work"):
            self._recover_from(reply)

    def _stop_if_stuck(self) -> None:
        worker = self._worker
        if worker.blocked_by:
            raise blocks.stop_for(worker.blocked_by)
        if why := worker.loops.stuck:
            raise Stop("stuck", why)
        if worker.setbacks.bad_submissions >= _MOST_BAD_SUBMISSIONS:
            raise Stop("stuck", f"It made no valid call of {worker.agent.ends_by}.")

    def _compose(self, last_call: bool, *, retry: bool) -> Order:
        if not retry:  # A retry says the same, so as to read what the first attempt cached.
            self._budget_note = self._budget_news()
        worker, tool = self._worker, self._worker.agent.ends_by
        news, passed = self._budget_note or (None, None)
        urged = last_call or worker.setbacks.bad_submissions
        urging = prompts.submit_now(tool) if tool and urged else None
        texts = list(dict.fromkeys(filter(None, [*prompts.unsent(worker), news, urging])))
        recorded = texts, len(worker.notes), passed, last_call
        request = self._request(texts)
        return Order(request, "work", self._appetite(request), *recorded)

    def _budget_news(self) -> tuple[str, int] | None:
        """What to say, and how many thresholds have been passed, if it has yet to hear of one."""
        state, told = self._state, self._worker.budget_told
        if state.limits.is_slice:
            return None
        left, seconds = self._assignment.available(), self._assignment.seconds_left()
        passed = bisect.bisect(_THRESHOLDS, self._share_used(left, seconds))
        if told is not None and passed <= told:
            return None
        shared = len(state.unfinished) > 1
        return prompts.budget_left(left, seconds, state.budget, shared=shared), passed

    def _request(self, texts: list[str] | None = None) -> Request:
        worker, texts = self._worker, texts or prompts.unsent(self._worker)
        return Request(self._assignment.preamble, worker.conversation, worker.user_turn(texts))

    def _share_used(self, left: Amount, seconds: float) -> float:
        spent = (*self._assignment.account.spent.parts(), self._worker.seconds)
        pairs = zip(spent, (*left.parts(), max(seconds, 0)), strict=True)
        return max(used and used / (used + rest) for used, rest in pairs)

    def _appetite(self, request: Request) -> Appetite:
        worker, most = self._worker, self._retries.most_output(request)
        usual = min(2 * worker.last_output, policy.ROOM_TO_THINK)
        wanted = max(4 * worker.cut_at, usual, policy.USEFUL_OUTPUT)
        # Told to write less, it didn't, so only more room than it had is worth paying for.
        least = min(policy.LEAST_OUTPUT + worker.cut_at * (worker.cuts > 1), most)
        # More than it has time to write would only make it dearer to cut off.
        in_time = int(_FASTEST_TOKENS_A_SECOND * self._assignment.seconds_left())
        thinks_long = not worker.exchanges or worker.agent.effort in ("xhigh", "max")
        ample = most if thinks_long else policy.AMPLE_OUTPUT
        return Appetite(least, wanted, policy.ROOM_TO_THINK, max(wanted, in_time), ample)

    def _must_submit(self) -> bool:
        """One that ends by a call has no last words, so it is told while it can still afford to."""
        assignment, worker = self._assignment, self._worker
        if not worker.agent.ends_by:
            return False
        turn = self._attempts.quote(self._request()).need(policy.LEAST_OUTPUT).likely
        due = (
            bool(assignment.available().lacks(turn + turn + Amount(tool_calls=1)))
            or worker.exchanges >= _TURNS_BEFORE_SUBMITTING
            or self._clock.now() >= assignment.submit_by
        )
        if due and worker.setbacks.last_calls >= _MOST_LAST_CALLS + worker.setbacks.rejections:
            raise Stop("stuck", f"It would not call {worker.agent.ends_by}.")
        return due

    def _recover_from(self, reply: Reply) -> None:
        """A reply that can't be used is paid for, left out of the history, and asked for again."""
        failure, reason = reply.failure, reply.stop_reason
        if failure and failure.kind in ("too_long", "crowded"):
            self._summaries.start_afresh(failure.message, "too_long")
        elif failure and failure.kind == "history":
            self._summaries.start_afresh(failure.message, "history_refused")
        elif failure:
            raise Stop("error", failure.message)
        elif reason == "refusal":
            raise Stop("refusal", reply.explanation)
        elif reply.repeats:
            stop = Stop("stuck", "Its replies only repeated themselves.")
            self._warn_or_stop("repetition", prompts.REPLY_REPEATS, stop)
        elif reason == "model_context_window_exceeded":
            self._summaries.start_afresh("The context window is full.", "too_long")
        elif reason == "max_tokens":
            self._recover_from_cut(reply)
        elif (wasted := self._worker.setbacks.wasted_replies) >= _MOST_WASTED_REPLIES:
            raise Stop("error", f"The model gave no usable reply in {wasted} tries ({reason}).")
        elif reply.malformed or reason == "schema_enforcement_failed":
            self._nudge(prompts.MALFORMED_REPLY)
        elif reason != "pause_turn" and not text_of(reply.content):
            self._nudge(prompts.EMPTY_REPLY)

    def _recover_from_cut(self, reply: Reply) -> None:
        """The next attempt asks for more room. If there is none to give, it must write less."""
        request, purse = self._request(), self._assignment.purse()
        quote, wanted = self._attempts.quote(request), 2 * reply.max_tokens
        if reply.stopped_short or reply.max_tokens >= self._retries.most_output(request):
            stop = Stop("error", "Its replies were longer than the model can write.")
            self._warn_or_stop("length", prompts.REPLY_TOO_LONG, stop)
        elif quote.output_within(purse.unspent, purse.kept) < wanted:
            if self._state.limits.is_slice:
                needed = quote.worst(wanted)
                raise Stop(purse.spendable.lacks(needed) or "usd", needed=needed)
            self._nudge(prompts.REPLY_TOO_LONG)

    def _warn_or_stop(self, flaw: events.Flaw, warning: str, stop: Stop) -> None:
        if flaw in self._worker.setbacks.warned_of:
            raise stop
        self._emit(events.Noted(self._worker.id, warning, "nudge", warned_of=flaw))

    def _nudge(self, text: str) -> None:
        if text not in self._worker.notes:
            self._emit(events.Noted(self._worker.id, text, "nudge"))
