"""Replaces a worker's conversation with a short one, and gets its last words when it must stop."""

import functools
from typing import Literal

from msgspec.structs import replace

from outlay import events
from outlay.engine.books.meter import Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop, wrap_up_text
from outlay.engine.books.treasury import refusal
from outlay.engine.worker import prompts
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.attempt import Attempts, Order, usable
from outlay.engine.worker.compaction import TYPICAL_SUMMARY, Outlook
from outlay.engine.worker.retries import Retries
from outlay.model.blocks import BYTES_PER_TOKEN, size_of_attachments, text_blocks, text_of
from outlay.model.reply import Reply
from outlay.model.request import Conversation, Mode, Preamble, Request
from outlay.money import policy
from outlay.money.policy import Appetite
from outlay.money.quote import Need
from outlay.state.digest import digest, notes_to_go_on_from, unreported
from outlay.state.worker import OpenCall
from outlay_protocol.budget import Amount
from outlay_protocol.result import LIMITS

_TURNS_AFTER_FAILED_SUMMARY = 5
_MOST_FRUITLESS_RESTARTS = 3
_DIGEST_SIZES = (20_000, 8_000, 1_500)
_SUMMARY = Appetite(policy.LEAST_OUTPUT, policy.USEFUL_OUTPUT, policy.USEFUL_OUTPUT, 16_000)
_LAST_WORDS = replace(_SUMMARY, least=512)


class Summaries:
    def __init__(
        self,
        assignment: Assignment,
        retries: Retries,
        attempts: Attempts,
        meter: Meter,
        recorder: Recorder,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._retries, self._attempts, self._meter = retries, attempts, meter
        self._emit, self._state = recorder.emit, recorder.state

    async def summarise_if_due(self, output: int) -> None:
        """`output` is what the worker's replies should have room for."""
        assignment, worker, purse = self._assignment, self._worker, self._purse()
        outlook = Outlook(
            worker.conversation, sum(map(_size, worker.calls.values())), assignment.tariff
        )
        window = assignment.context_window
        reason = outlook.reason_to_summarise(window, purse.unspent, output, purse.rivals)
        tried = worker.summary_tried_in
        if not reason or (tried and worker.exchanges < tried + _TURNS_AFTER_FAILED_SUMMARY):
            return
        is_slice = self._state.limits.is_slice
        if reason == "budget" and (is_slice or self._refusal_to_go_on("-" * TYPICAL_SUMMARY)):
            return
        try:
            reply = await self._ask_for_words([prompts.SUMMARISE], "summary", _SUMMARY)
        except Stop as stop:
            if stop.reason not in LIMITS:
                raise
            return
        if usable(reply, "summary"):
            self._emit(events.Compacted(worker.id, text_of(reply.content), reason))

    def shrink_or_stop(self, unaffordable: Request, stop: Stop) -> None:
        """Go on from a digest, if that is much shorter and the budget would then buy more work.

        If not, it stops for what the shortest lacks, which may be another limit than `stop`'s.
        """
        for size in _DIGEST_SIZES if self._worker.conversation.messages else ():
            notes = notes_to_go_on_from(self._state, self._worker, size)
            # For a follow-up that has yet to take a turn, any saving is better than no answer.
            saving = 2 if self._worker.exchanges else 1
            if saving * self._fresh(notes).most_input < unaffordable.most_input:
                if not (refused := self._refusal_to_go_on(notes)):
                    self._emit(events.Compacted(self._worker.id, notes, "budget"))
                    return
                stop = refused
        raise stop

    def start_afresh(self, problem: str, reason: Literal["too_long", "history_refused"]) -> None:
        """The server won't take the conversation, so go on from a digest."""
        conversation = self._worker.conversation
        fruitless = reason == "history_refused" and conversation.exchanges == 1
        too_often = self._worker.setbacks.fruitless_restarts >= _MOST_FRUITLESS_RESTARTS
        if not conversation.messages or (fruitless and too_often):
            raise Stop("error", problem)
        size = min(conversation.tokens, 20_000) if reason == "too_long" else 20_000
        notes = notes_to_go_on_from(self._state, self._worker, size)
        self._emit(events.Compacted(self._worker.id, notes, reason))

    async def wrap_up(self, stop: Stop) -> None:
        """Get the worker's last words, from its whole conversation or else from a digest."""
        order, state, worker = wrap_up_text(stop), self._state, self._worker
        texts = [*prompts.unsent(worker), *unreported(state, worker)[-10:], order]
        ways = [functools.partial(self._ask_for_words, texts, "wrap_up", _LAST_WORDS)]
        ways += [functools.partial(self._ask_of_digest, order, size) for size in _DIGEST_SIZES[1:]]
        for ask in ways:
            try:
                failure = (await ask()).failure
            except Stop:
                continue
            if not (failure and failure.kind in ("too_long", "crowded", "history")):
                return

    async def _ask_for_words(
        self, texts: list[str], purpose: events.Purpose, appetite: Appetite
    ) -> Reply:
        """Forbidding tool calls loses the cache, so that is only for a model that won't be told."""
        worker, assignment = self._worker, self._assignment

        async def ask(mode: Mode) -> Reply:
            def compose() -> Order:
                user = worker.user_turn(texts)
                request = Request(assignment.preamble, worker.conversation, user, mode)
                return Order(request, purpose, appetite)

            return await self._retries.ask(compose)

        if self._attempts.cached:
            reply = await ask("words")
            if not any(block["type"] == "tool_use" for block in reply.content):
                return reply
        return await ask("no_tools")

    async def _ask_of_digest(self, order: str, size: int) -> Reply:
        worker = self._worker
        notes = filter(None, [worker.job.goal[:size], digest(self._state, worker, size), order])
        user = text_blocks(notes)

        def compose() -> Order:
            request = Request(Preamble(worker.model, order), Conversation(), user)
            return Order(request, "wrap_up", _LAST_WORDS)

        return await self._retries.ask(compose)

    def _fresh(self, notes: str) -> Request:
        history, opening = self._worker.conversation.afresh(), prompts.opening(self._worker, notes)
        return Request(self._assignment.preamble, history, self._worker.first_turn(opening))

    def _refusal_to_go_on(self, notes: str) -> Stop | None:
        """It must afford two turns, since the first may go on finding its place."""
        worst, likely = self._attempts.quote(self._fresh(notes)).need(policy.LEAST_OUTPUT)
        need = (
            Need(worst + likely, likely + likely) if self._worker.exchanges else Need(worst, likely)
        )
        if stop := refusal(need, self._assignment.purse()):
            return Stop(stop.reason, needed=worst)
        return Stop("tenant", needed=worst) if policy.lacking(need, self._purse()) else None

    def _purse(self) -> policy.Purse:
        """The tenant's cap may be the nearer limit."""
        purse = self._assignment.purse()
        beyond_cap = max(purse.unspent.nano_usd - self._meter.cap_left, 0)
        if not beyond_cap:
            return purse
        out_of_reach = Amount(int(beyond_cap))
        kept = purse.kept.beyond(out_of_reach)
        return replace(purse, unspent=purse.unspent - out_of_reach, kept=kept)


def _size(call: OpenCall) -> int:
    """Of its result, in bytes or as good as."""
    shown = size_of_attachments(call.attachments).likely if call.attachments else 0
    return len((call.result or "").encode()) + shown * BYTES_PER_TOKEN
