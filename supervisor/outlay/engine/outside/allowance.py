"""What a program's next call may have: how much output, and whether it must be the last.

A call that may lead to another leaves the price of its conversation's wrap-up, and of a short one
for each other conversation that is under way.
"""

from typing import NamedTuple

import anyio
from msgspec.structs import replace

from outlay.engine.books.meter import Meter
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import refusal
from outlay.engine.outside import wrap_ups
from outlay.engine.outside.conversations import Conversations, Prompt
from outlay.engine.outside.dialogues import Dialogue
from outlay.engine.outside.refusals import unpriced
from outlay.engine.outside.request import LEAST_THINKING, OutsideRequest, off_loop
from outlay.engine.outside.terms import Terms
from outlay.model.request import FIRST_MARGIN
from outlay.money import policy
from outlay.money.policy import Appetite, Purse
from outlay.money.prices import Usage
from outlay.money.quote import Need, Quote
from outlay.state.run import RunState
from outlay_protocol.budget import NOTHING, Amount
from outlay_protocol.errors import UsageError
from outlay_protocol.result import StopReason

_WORDS_SHARE, _OTHERS_SHARE = 0.05, 0.25
"""Of the budget, the most that is kept for a wrap-up's output, and for others' wrap-ups."""
_SLIGHT_SHARE = 0.02
"""Of what is left. Calls that crowd in leave this much for slight ones."""
_SHORT_WRAP_UP = Usage(input=2_000, output=500)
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
        self._cut_at = 0

    async def for_work(self, request: OutsideRequest, dialogue: Dialogue, others: int) -> Order:
        prompt = await self._size_up(request)
        quote = self._quote(request, prompt)
        least, wrap_up = _output(request, policy.LEAST_OUTPUT), NOTHING
        usual = min(dialogue.last_output, policy.ROOM_TO_THINK)
        if request.may_call_tools:
            # A cut reply ends most programs with nothing, so a wrap-up is better than a tight one.
            words = self._room_for_words(request, quote)
            least = _output(request, max(words, usual))
            grown = prompt.likely + least + min(prompt.most - prompt.likely, _MOST_GROWTH)
            wrap_up = replace(quote, prompt=grown).worst(words)
            # So that even the worst case leaves enough for the shortest.
            spare = wrap_up.beyond(_shortest_wrap_up(quote, words)).nano_usd
            quote = replace(quote, refund=min(quote.refund, spare))
        kept = wrap_up + Amount(tool_calls=request.may_call_tools) + self._owed_by(request)
        # Losses make the policy wary, but it is the program that decides how much it must write.
        plenty = int(min(quote.output_for(self._money_left()) / 4, policy.ROOM_TO_THINK))
        wanted = max(2 * usual, 4 * self._cut_at, plenty, policy.USEFUL_OUTPUT)
        most = request.max_tokens
        appetite = Appetite(least, wanted, policy.ROOM_TO_THINK, most, ample=most)
        return Order(request, prompt, quote, appetite, kept + self._for(others, quote), wrap_up)

    async def for_wrap_up(self, request: OutsideRequest, stop: Stop, others: int) -> Order | None:
        """The fullest that can be paid for. Failing that, one that leaves nothing to spare."""
        sized = []
        for last in await off_loop(request.passing, lambda: wrap_ups.of(request, stop)):
            quote = self._quote(last, (prompt := await self._size_up(last))._replace(cached=0))
            words = self._room_for_words(last, quote)
            appetite = Appetite(words, policy.USEFUL_OUTPUT, words, last.max_tokens)
            kept = self._owed_by(request) + self._for(others, quote)
            again = _shortest_wrap_up(quote, words)
            sized.append(Order(last, prompt, quote, appetite, kept, again, stop))
            if not self.refusal(sized[-1]):
                return sized[-1]
        least = _output(request, policy.LEAST_OUTPUT)
        appetite = replace(sized[-1].appetite, least=least)
        barest = sized[-1]._replace(appetite=appetite, kept=self._owed_by(request))
        return None if self.refusal(barest) else barest

    def refusal(self, order: Order) -> Stop | None:
        """Why it can't be paid for, even if every worker lends."""
        return self.past_the_cap(order) or refusal(order.need, self._purse(order))

    def is_slight(self, order: Order) -> bool:
        """It fits now, and is too small to hold anyone up."""
        whole, purse = order.quote.worst(order.request.max_tokens), self._purse(order)
        room = (purse.unspent - purse.held).beyond(purse.kept + order.kept)
        return whole.nano_usd <= _SLIGHT_SHARE * self._money_left() and not room.lacks(whole)

    def past_the_cap(self, order: Order) -> Stop | None:
        needed = order.need.worst.combine(max, order.need.likely)
        return Stop("tenant", needed=needed) if self._meter.cap_left < needed.nano_usd else None

    def is_its_turn(self, order: Order) -> bool:
        return policy.may_go(order.need, self._purse(order))

    def max_tokens(self, order: Order, at_once: int) -> int | None:
        """None if it should wait for other calls to end. `at_once` counts the program's own."""
        purse = self._purse(order)
        unspent = replace(purse.unspent, nano_usd=self._money_left())
        held = purse.held and purse.held + Amount(int(_SLIGHT_SHARE * unspent.nano_usd))
        kept, rivals = purse.kept + order.kept, purse.rivals + at_once - 1
        purse = replace(purse, unspent=unspent, held=held, kept=kept, rivals=rivals)
        if purse.held and (purse.unspent - purse.held).lacks(order.need.worst):
            return None
        return policy.max_tokens(order.quote, order.appetite, purse)

    def cut(self, order: Order, max_tokens: int) -> Stop:
        """A reply has run into a `max_tokens` that was lowered. Returns the limit to blame."""
        self._cut_at = max(self._cut_at, max_tokens)
        unspent, money = self._state.ledger.run.unspent, self._money_left()
        reason: StopReason = "tenant" if money == self._meter.cap_left else "usd"
        if unspent.tokens - order.quote.prompt < order.quote.output_for(money):
            reason = "tokens"
        return Stop(reason, f"A reply was cut off at {max_tokens:,} tokens.")

    def replied(self, request: OutsideRequest, order: Order, *, goes_on: bool) -> None:
        self._has_sub_agents |= bool(request.sub_agent)
        if request.is_main:  # A sub-agent that works in the background may yet wake it.
            self._owed = order.wrap_up if goes_on or self._has_sub_agents else NOTHING

    def shortfall(self, stop: Stop) -> str:
        if not (stop.needed and stop.reason in ("usd", "tenant")):
            return ""
        left = Amount(self._money_left())
        return f"It needs ${stop.needed.usd:.4f} set aside, and ${left.usd:.4f} is left."

    def _money_left(self) -> int:
        return int(min(self._state.ledger.run.unspent.nano_usd, self._meter.cap_left))

    def _budget(self) -> Amount:
        """The run's, as far as its tenant's cap allows."""
        run = self._state.ledger.run
        return replace(run.limit, nano_usd=run.spent.nano_usd + self._money_left())

    def _owed_by(self, request: OutsideRequest) -> Amount:
        return NOTHING if request.is_main else self._owed

    def _for(self, others: int, quote: Quote) -> Amount:
        each = Amount(quote.tariff.cost(_SHORT_WRAP_UP), _SHORTEST_WRAP_UP, steps=1)
        return each.scaled(others).within(self._budget().scaled(_OTHERS_SHARE))

    async def _size_up(self, request: OutsideRequest) -> Prompt:
        try:
            listed = self._terms.tariffs(request.model).context_window
        except UsageError:
            raise unpriced(request.model) from None
        window = listed or self._state.settings.context_window
        if window and "context-1m" in request.betas:
            window = max(window, _LONG_CONTEXT)
        terms = request, self._state.tenant, window, anyio.current_time()
        return await off_loop(request.passing, lambda: self._conversations.size_up(*terms))

    def _quote(self, request: OutsideRequest, prompt: Prompt) -> Quote:
        tariff = self._terms.tariffs(request.model)
        tariff = tariff.with_extras(hourly=request.caches_for_long, fast=request.fast)
        return Quote.expecting(tariff, prompt.most, prompt.likely, prompt.cached, request.caching)

    def _room_for_words(self, request: OutsideRequest, quote: Quote) -> int:
        share = self._budget().scaled(_WORDS_SHARE)
        affordable = quote.tariff.affordable_output(share.nano_usd, 0, caching=False)
        useful = min(affordable, share.tokens, policy.USEFUL_OUTPUT)
        return _output(request, max(int(useful), policy.LEAST_OUTPUT))

    def _purse(self, order: Order) -> Purse:
        speaks_for_worker = order.last_because and self._terms.worker.is_program
        return self._terms.purse("wrap_up" if speaks_for_worker else "work")


def _shortest_wrap_up(quote: Quote, words: int) -> Amount:
    return Quote(quote.tariff, _SHORTEST_WRAP_UP, caching=False).worst(words)


def _output(request: OutsideRequest, wanted: int) -> int:
    return min(
        max(wanted, (LEAST_THINKING + 1) * bool(request.thinking_budget)), request.max_tokens
    )
