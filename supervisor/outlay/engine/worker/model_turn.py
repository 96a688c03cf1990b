"""A worker's turns with the model: what it is told, and what each kind of reply leads to."""

from outlay import events
from outlay.engine.books.stops import Stop
from outlay.engine.worker import prompts
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Order, Payer, usable
from outlay.engine.worker.retries import Caller
from outlay.engine.worker.summaries import Shrinker
from outlay.model.reply import Reply
from outlay.model.request import Request, text_of
from outlay.money import policy
from outlay.money.policy import Appetite
from outlay_protocol.budget import Amount
from outlay_protocol.result import StopReason

_MOST_WASTED_REPLIES = 3
_TURNS_BEFORE_SUBMITTING = 12
_FASTEST_TOKENS_A_SECOND = 400
_THRESHOLDS = (0.5, 0.75, 0.9)
"""The model is told its budget as it passes these. Told after every result, it stops early."""


class Thinker:
    def __init__(
        self, assignment: Assignment, caller: Caller, payer: Payer, shrinker: Shrinker
    ) -> None:
        self._assignment, self._caller = assignment, caller
        self._payer, self._shrinker = payer, shrinker
        self._session, self._worker = assignment.session, assignment.worker
        self._wasted = self._last_calls = 0
        self._warned_of: set[str] = set()
        self._budget_note: tuple[str, int] | None = None

    async def think(self) -> None:
        """Take one turn. A usable reply leaves the worker with calls to make, or with a claim."""
        await self._shrinker.summarise_if_due(max(2 * self._worker.cut_at, policy.LEAST_OUTPUT))
        urging, turn = self._order_to_submit(), self._worker.turns
        try:
            reply = await self._caller.ask(lambda: self._compose(urging, self._worker.turns > turn))
        except Stop as stop:
            if stop.reason not in ("usd", "tokens", "tenant"):
                raise
            self._shrinker.shrink_or_stop(self._request(), stop)
            return
        if usable(reply, "work"):
            self._wasted = 0
            self._warned_of.discard(prompts.REPLY_TOO_LONG)
        else:
            self._recover_from(reply)

    def _compose(self, urging: str | None, retry: bool) -> Order:
        if not retry:  # A retry says the same, so as to read what the first attempt cached.
            self._budget_note = self._budget_news()
        news, passed = self._budget_note or (None, None)
        texts = list(dict.fromkeys(filter(None, [*prompts.unsent(self._worker), news, urging])))
        recorded = texts, len(self._worker.notes), passed
        request = self._request(texts)
        return Order(request, "work", self._appetite(request), *recorded)

    def _budget_news(self) -> tuple[str, int] | None:
        """What to say, and how many thresholds have been passed, if it has yet to hear of one."""
        state, told = self._session.state, self._worker.budget_told
        left, seconds = self._assignment.available(), self._assignment.seconds_left()
        passed = sum(self._share_used(left, seconds) >= share for share in _THRESHOLDS)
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
        worker, most = self._worker, self._caller.most_output(request)
        usual = min(2 * worker.last_output, policy.ROOM_TO_THINK)
        wanted = max(4 * worker.cut_at, usual, policy.USEFUL_OUTPUT)
        # Told to write less, it didn't, so only more room than it had is worth paying for.
        least = min(policy.LEAST_OUTPUT + worker.cut_at * (worker.cuts > 1), most)
        # More than it has time to write would only make it dearer to cut off.
        in_time = int(_FASTEST_TOKENS_A_SECOND * self._assignment.seconds_left())
        thinks_long = not worker.exchanges or self._session.settings.effort in ("xhigh", "max")
        ample = most if thinks_long else policy.AMPLE_OUTPUT
        return Appetite(least, wanted, policy.ROOM_TO_THINK, max(wanted, in_time), ample)

    def _order_to_submit(self) -> str | None:
        """A planner or verifier isn't wrapped up, so it is told while it can still afford to."""
        assignment = self._assignment
        if not assignment.submit_tool:
            return None
        turn = self._payer.quote(self._request()).need(policy.LEAST_OUTPUT).likely
        if (
            assignment.available().lacks(turn + turn + Amount(tool_calls=1))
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
        if failure and failure.kind in ("too_long", "crowded"):
            self._shrinker.start_afresh(failure.message, "too_long")
        elif failure and failure.kind == "history":
            self._shrinker.start_afresh(failure.message, "history_refused")
        elif failure:
            raise Stop("error", failure.message)
        elif reason == "refusal":
            raise Stop("refusal", reply.explanation)
        elif reply.repeats:
            self._warn_or_stop(
                prompts.REPLY_REPEATS, "stuck", "Its replies only repeated themselves."
            )
        elif reason == "model_context_window_exceeded":
            self._shrinker.start_afresh("The context window is full.", "too_long")
        elif reason == "max_tokens":
            self._recover_from_cut(reply)
        else:
            self._wasted += 1
            if self._wasted >= _MOST_WASTED_REPLIES:
                problem = f"The model gave no usable reply in {self._wasted} tries ({reason})."
                raise Stop("error", problem)
            if reply.malformed or reason == "schema_enforcement_failed":
                self._nudge(prompts.MALFORMED_REPLY)
            elif reason != "pause_turn" and not text_of(reply.content):
                self._nudge(prompts.EMPTY_REPLY)

    def _recover_from_cut(self, reply: Reply) -> None:
        """The next attempt asks for more room. If there is none to give, it must write less."""
        request, purse = self._request(), self._assignment.purse()
        if reply.stopped_short or reply.max_tokens >= self._caller.most_output(request):
            problem = "Its replies were longer than the model can write."
            self._warn_or_stop(prompts.REPLY_TOO_LONG, "error", problem)
        elif self._payer.quote(request).output_within(purse.unspent, purse.kept) < (
            2 * reply.max_tokens
        ):
            self._nudge(prompts.REPLY_TOO_LONG)

    def _warn_or_stop(self, warning: str, reason: StopReason, problem: str) -> None:
        if warning in self._warned_of:
            raise Stop(reason, problem)
        self._warned_of.add(warning)
        self._nudge(warning)

    def _nudge(self, text: str) -> None:
        if text not in self._worker.notes:
            self._session.emit(events.Noted(self._worker.id, text, "nudge"))
