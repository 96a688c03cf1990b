"""A server's token counts, and what they prove. A count that can't be true is a missing one."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from outlay.money.prices import Tariff, Usage
from outlay.money.quote import Quote
from outlay_protocol.budget import Amount

_WORD = re.compile(r"\w{1,16}")
_MOST_BYTES_A_TOKEN = 8
"""Real text has 2 to 5. Past this, a count is checked against the words."""
_PAST_ANY_WINDOW = 10_000_000
_MOST_FRAMING = 1_000
_TEXT_FIELDS = ("text", "thinking", "content", "name", "input")


class Counts:
    """Reports are cumulative, so a later one may fill in or correct, but never take back."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.final = False
        """The whole of the output has been counted."""
        self._fields: dict[str, Any] = {}

    def take(self, report: object, *, final: bool) -> None:
        if not isinstance(report, dict):
            return
        fields = self._fields | {name: value for name, value in report.items() if value is not None}
        latest = Usage.reported(fields)
        output = max(latest.output, self.usage.output)
        if latest.prompt >= self.usage.prompt:
            self._fields, self.usage = fields, latest
        self.usage = msgspec.structs.replace(self.usage, output=output)
        self.final |= final and report.get("output_tokens") is not None and latest.output == output


class Charge(msgspec.Struct, frozen=True):
    usage: Usage
    """The counts that can be believed."""
    cost: Amount
    unconfirmed: int
    arrears: int = 0
    """The nano-dollars that this call shows an earlier one to have cost, on top of its charge."""


def believable(
    count: int, size: float, blocks: Callable[[], Iterable[dict[str, Any]]], most: int | None
) -> bool:
    """Whether content of `size` bytes could be so many tokens, in a window of `most`."""
    if count > (most or _PAST_ANY_WINDOW):
        return False
    return count * _MOST_BYTES_A_TOKEN > size or count >= sum(map(_fewest_tokens, blocks()))


def uncounted(usage: Usage, bound: int, most: int) -> int:
    """The last reply's hidden output, of at most `most`, if this prompt shows that it was left out.

    It is then in the prompt, past the bound. Some gateways count cached tokens in `input` again.
    """
    may_be_doubled = 2 * usage.input >= usage.prompt
    excess = (usage.input if may_be_doubled else usage.prompt) - bound
    return excess if _MOST_FRAMING < excess <= most else 0


def _fewest_tokens(block: dict[str, Any]) -> int:
    """No tokenizer gets two words into each of its tokens."""
    text = " ".join([str(block[name]) for name in _TEXT_FIELDS if name in block])
    return 1 + len(_WORD.findall(text)) // 2


def charge(
    quote: Quote, max_tokens: int, usage: Usage, at_end: Tariff, *, prompt: bool, output: bool
) -> Charge:
    """`prompt` and `output` say which sides were counted. The other is charged at its bound."""

    def priced(counts: Usage) -> int:
        # The price may have changed since the call began.
        return max(quote.tariff.cost(counts), at_end.cost(counts))

    known = msgspec.structs.replace(usage, output=usage.output if output else 0)
    written = usage.output if output else max_tokens
    # Some gateways count cached tokens twice. The bound covers the bill whichever they mean.
    doubled = usage.prompt > quote.prompt and priced(known) <= quote.worst(known.output).nano_usd
    if prompt and not doubled:
        nano_usd = priced(msgspec.structs.replace(usage, output=written))
        cost = Amount(nano_usd, usage.prompt + written, steps=1)
    else:
        known, cost = Usage(output=known.output), quote.worst(written)
    return Charge(known, cost, cost.nano_usd - priced(known))
