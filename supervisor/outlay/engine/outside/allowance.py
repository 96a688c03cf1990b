"""What a program's next call may have: how much output, and whether it must be the last.

A call that may lead to another leaves the price of a wrap-up. That call would have to be held as a
cache miss anyway, so this ends a program one call sooner at most.
"""

from collections.abc import Iterator
from typing import NamedTuple

from outlay.engine.books.meter import Meter
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import refusal
from outlay.engine.outside import wrap_ups
from outlay.engine.outside.conversations import Conversations, Prompt
from outlay.engine.outside.dialogues import Dialogue
from outlay.engine.outside.refusals import unpriced
from outlay.engine.outside.request import LEAST_THINKING, OutsideRequest
from outlay.engine.outside.terms import Terms
from outlay.model.request import FIRST_MARGIN
from outlay.money import policy
from outlay.money.policy import Appetite, Purse
from outlay.money.quote import Need, Quote
from outlay.state.run import RunState
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.errors import UsageError
from outlay_protocol.result import StopReason

_WRAP_UP_SHARE = 0.1
"""Of the budget, the most that is kept for a wrap-up's output beyond the least."""
_MOST_GROWTH = 4_000
"""The tokens that are allowed for the next tool results. Past that, an excerpt must do."""
_LONG_CONTEXT = 1_000_000
_SHORTEST_WRAP_UP = wrap_ups.EXCERPTS[-1] + 2 * FIRST_MARGIN


class Order(NamedTuple):
    request: OutsideRequest
    prompt: Prompt
    quote: Quote
    appetite: Appetite
    kept: Amount
    """What it must leave for wrap-ups."""
    wrap_up: Amount = NOTHING
    """The price of its own conversation's."""
    last_because: Stop | None = None

    @property
    def need(self) -> Need:
        worst, likely = self.quote.need(self.appetite.least)
        return Need(worst, likely + self.kept)


class Allowance:
    def __init__(
        self, terms: Terms, conversations: Conversations, meter: Meter, state: RunState
    ) -> None:
        self._terms, self._conversations = terms, conversations
        self._meter, self._state = meter, state
        self._owed = NOTHING
        """For the wrap-up of the program's main conversation, if that is under way."""
        self._has_sub_agents = False

    def for_work(self, request: OutsideRequest, dialogue: Dialogue) -> Order:
        prompt = self._size_up(request)
        quote = self._quote(request, prompt)
        least, wrap_up = _output(request, policy.LEAST_OUTPUT), NOTHING
        usual = min(dialogue.last_output, policy.ROOM_TO_THINK)
        if request.may_call_tools:
            # A cut reply ends most programs with nothing, so a wrap-up is better than a tight one.
            words = self._room_for_words(request, quote)
            least = _output(request, max(words, usual))
            growth = min(prompt.most - prompt.likely, _MOST_GROWTH)
            wrap_up = Quote(quote.tariff, prompt.likely + least + growth, quote.caching).worst(
                words
            )
            shortest = Quote(quote.tariff, _SHORTEST_WRAP_UP, False).worst(words)
            # So that even the worst case leaves enough for that.
            refund = min(quote.refund, wrap_up.beyond(shortest).nano_usd)
            quote = Quote(quote.tariff, quote.prompt, quote.caching, refund)
        wanted, most = max(2 * usual, policy.USEFUL_OUTPUT), request.max_tokens
        kept = wrap_up + Amount(tool_calls=request.may_call_tools) + self.kept_from(request)
        appetite = Appetite(least, wanted, policy.ROOM_TO_THINK, most, ample=most)
        return Order(request, prompt, quote, appetite, kept, wrap_up)

    def for_wrap_up(self, request: OutsideRequest, stop: Stop) -> Order | None:
        """The fullest that can be paid for."""
        return next((o for o in self._wrap_ups(request, stop) if not self.refusal(o)), None)

    def refusal(self, order: Order) -> Stop | None:
        """Why it can't be paid for, even if every worker lends."""
        return refusal(order.need, self._purse(order)) or self.past_the_cap(order)

    def past_the_cap(self, order: Order) -> Stop | None:
        needed = order.need.worst.combine(max, order.need.likely)
        return Stop("tenant", needed=needed) if self._meter.cap_left < needed.nano_usd else None

    def is_its_turn(self, order: Order) -> bool:
        return policy.may_go(order.need, self._purse(order))

    def max_tokens(self, order: Order, at_once: int) -> int | None:
        """None if it should wait for other calls to end. `at_once` counts the program's own."""
        purse = self._purse(order)
        capped = Amount(int(min(purse.unspent.nano_usd, self._meter.cap_left)))
        unspent = purse.unspent - Amount(purse.unspent.nano_usd) + capped
        rivals = purse.rivals + at_once - 1
        purse = purse._replace(unspent=unspent, kept=purse.kept + order.kept, rivals=rivals)
        if purse.held and (purse.unspent - purse.held).lacks(order.need.worst):
            return None
        return policy.max_tokens(order.quote, order.appetite, purse)

    def scarcest(self, order: Order) -> StopReason:
        """The limit that leaves the least output."""
        unspent, quote = self._state.ledger.run.unspent, order.quote
        money = int(min(unspent.nano_usd, self._meter.cap_left))
        if unspent.tokens - quote.prompt < quote.output_for(money):
            return "tokens"
        return "tenant" if money < unspent.nano_usd else "usd"

    def replied(self, request: OutsideRequest, order: Order, *, goes_on: bool) -> None:
        self._has_sub_agents |= bool(request.sub_agent)
        if request.is_main:  # A sub-agent that works in the background may yet wake it.
            self._owed = order.wrap_up if goes_on or self._has_sub_agents else NOTHING

    def kept_from(self, request: OutsideRequest) -> Amount:
        return NOTHING if request.is_main else self._owed

    def _wrap_ups(self, request: OutsideRequest, stop: Stop) -> Iterator[Order]:
        def order(last: OutsideRequest, *, ample: bool) -> Order:
            quote = self._quote(last, (prompt := self._size_up(last))._replace(cached=0))
            words, most = self._room_for_words(last, quote), last.max_tokens
            least = words if ample else _output(last, policy.LEAST_OUTPUT)
            appetite = Appetite(least, policy.ROOM_TO_THINK, words, most)
            return Order(last, prompt, quote, appetite, self.kept_from(request), last_because=stop)

        full = wrap_ups.in_full(request, stop)
        has_worked = any(message["role"] == "assistant" for message in request.messages)
        for ample in (True, False):
            yield order(full, ample=ample)
            for short in wrap_ups.from_excerpts(request, stop) if has_worked else ():
                yield order(short, ample=ample)

    def _size_up(self, request: OutsideRequest) -> Prompt:
        try:
            listed = self._terms.tariffs(request.model).context_window
        except UsageError:
            raise unpriced(request.model) from None
        window = listed or self._state.settings.context_window
        if window and "context-1m" in request.betas:
            window = max(window, _LONG_CONTEXT)
        return self._conversations.size_up(request, self._state.tenant, window)

    def _quote(self, request: OutsideRequest, prompt: Prompt) -> Quote:
        tariff = self._terms.tariffs(request.model)
        tariff = tariff.with_extras(hourly=request.caches_for_long, fast=request.fast)
        return Quote.expecting(tariff, prompt.most, prompt.likely, prompt.cached, request.caching)

    def _room_for_words(self, request: OutsideRequest, quote: Quote) -> int:
        run = self._state.ledger.run
        within_cap = run.spent.nano_usd + self._meter.cap_left
        budget = int(_WRAP_UP_SHARE * min(run.limit.nano_usd, within_cap))
        affordable = quote.tariff.affordable_output(budget, 0, caching=False)
        useful = min(affordable, _WRAP_UP_SHARE * run.limit.tokens, policy.USEFUL_OUTPUT)
        return _output(request, max(int(useful), policy.LEAST_OUTPUT))

    def _purse(self, order: Order) -> Purse:
        speaks_for_worker = order.last_because and self._terms.worker.is_program
        return self._terms.purse("wrap_up" if speaks_for_worker else "work")


def _output(request: OutsideRequest, wanted: int) -> int:
    return min(
        max(wanted, (LEAST_THINKING + 1) * bool(request.thinking_budget)), request.max_tokens
    )
