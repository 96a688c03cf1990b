"""What a call cost, and the most that it could."""

import bisect
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from operator import attrgetter
from typing import Any

import msgspec

from outlay_protocol.errors import UsageError

_REGIONAL_PERCENT = 110
_FAST = 2
_LONGEST_CALL = timedelta(hours=1)
_UNPINNED_REGIONS = (None, "", "global", "not_available")
_above = attrgetter("above")


class Price(msgspec.Struct, frozen=True):
    """Dollars per million tokens. Cache writes cost 1.25 times `input`."""

    input: float
    output: float
    cache_read: float | None = None
    """The price of `input` unless stated: no discount is assumed."""

    def __post_init__(self) -> None:
        for rate in (self.input, self.output, self.cache_read or 0):
            if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
                raise UsageError(f"A price must be a number, zero or more, not {rate!r}.")


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Token counts that don't overlap."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    regional: bool = False
    fast: bool = False

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h

    @classmethod
    def reported(cls, usage: dict[str, Any]) -> "Usage":
        """Read the API's usage object. A side with anything but counts in it is left at zero."""
        lifetimes = usage.get("cache_creation")
        fresh, read, written, brief, hourly = prompt = [
            _count(usage, "input_tokens"),
            _count(usage, "cache_read_input_tokens"),
            _count(usage, "cache_creation_input_tokens"),
            _count(lifetimes, "ephemeral_5m_input_tokens"),
            _count(lifetimes, "ephemeral_1h_input_tokens"),
        ]
        if min(prompt) < 0:
            fresh = read = written = brief = hourly = 0
        output = _count(usage, "output_tokens")
        thinking = _count(usage.get("output_tokens_details"), "thinking_tokens")
        return cls(
            input=fresh,
            output=output if output >= max(thinking, 0) else 0,
            cache_read=read,
            cache_write=max(brief, written - hourly),  # The total includes both lifetimes.
            cache_write_1h=hourly,
            regional=usage.get("inference_geo") not in _UNPINNED_REGIONS,
            fast=usage.get("speed") == "fast",
        )


def _count(counts: object, name: str) -> int:
    """Negative if it is no count."""
    value = counts.get(name) if isinstance(counts, dict) else None
    try:
        return int(value or 0)
    except (TypeError, ValueError, OverflowError):
        return -1


class _Rates(msgspec.Struct, frozen=True):
    """Pico-dollars a token, for prompts of more than `above` tokens."""

    above: int
    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int


@dataclass(frozen=True)
class Tariff:
    model: str
    tiers: tuple[_Rates, ...]
    context_window: int | None
    always_regional: bool = False
    possible: tuple[_Rates, ...] = ()
    """Other rates that a call may be charged at, such as those that take over before it ends."""

    def cost(self, usage: Usage) -> int:
        """In nano-dollars, rounded up."""
        rates = self.tiers[bisect.bisect_left(self.tiers, usage.prompt, key=_above) - 1]
        pico = (
            usage.input * rates.input
            + usage.output * rates.output
            + usage.cache_read * rates.cache_read
            + usage.cache_write * rates.cache_write
            + usage.cache_write_1h * rates.cache_write_1h
        )
        percent = _REGIONAL_PERCENT if usage.regional or self.always_regional else 100
        return -(-pico * percent * (_FAST if usage.fast else 1) // 100_000)

    def worst(self, prompt: int, output: int, *, caching: bool) -> int:
        """With no cache hit, and the regional surcharge, which a workspace can apply unasked."""
        dearest_input, dearest_output = self._dearest(prompt, caching)
        return -(-(prompt * dearest_input + output * dearest_output) * _REGIONAL_PERCENT // 100_000)

    def affordable_output(self, nano_usd: int, prompt: int, *, caching: bool) -> float:
        """The most output whose worst case, with the prompt's, fits."""
        dearest_input, dearest_output = self._dearest(prompt, caching)
        room = nano_usd * 100_000 // _REGIONAL_PERCENT - prompt * dearest_input
        return room // dearest_output if dearest_output else math.inf if room >= 0 else -1

    def with_extras(self, *, hourly: bool, fast: bool) -> "Tariff":
        """For a request that caches for an hour, or asks for fast mode."""

        def dearer(tier: _Rates) -> _Rates:
            if hourly:
                tier = msgspec.structs.replace(tier, cache_write=tier.cache_write_1h)
            above, *rates = msgspec.structs.astuple(tier)
            return _Rates(above, *(rate * (_FAST if fast else 1) for rate in rates))

        if not (hourly or fast):
            return self
        return replace(self, possible=tuple(map(dearer, self.tiers + self.possible)))

    def _dearest(self, prompt: int, caching: bool) -> tuple[int, int]:
        reading = writing = 0
        for tier in self.tiers + self.possible:
            if prompt > tier.above:
                reading = max(reading, tier.input, tier.cache_read, tier.cache_write * caching)
                writing = max(writing, tier.output)
        return reading, writing


Tariffs = Callable[[str], Tariff]
"""Gives a model's tariff as it is now."""


def tariff(
    model: str, price: Price | None = None, provider: str = "anthropic", regional: bool = False
) -> Tariff:
    """The stated price, or else genai-prices' as of now. A model with neither is refused."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, listed = get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        listed = None
    window = listed.context_window if listed else None
    if price:
        stated = _rates(-1, price.input, price.output, price.cache_read, None, None)
        return Tariff(model, (stated,), window, regional)
    now = datetime.fromtimestamp(time.time(), UTC)
    tiers = _tiers(listed.get_prices(now)) if listed else ()
    if not (listed and tiers):
        raise UsageError(
            f"No price is known for the model {model!r}: check its name, or give dollars per"
            f" million tokens with --price IN,OUT (from Python, prices=)."
        )
    coming = _tiers(listed.get_prices(now + _LONGEST_CALL))
    return Tariff(model, tiers, window, regional, coming if coming != tiers else ())


def _tiers(prices: Any) -> tuple[_Rates, ...]:
    if prices.input_mtok is None or prices.output_mtok is None:
        return ()
    kinds = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
    rates = [getattr(prices, f"{kind}_mtok") for kind in kinds]
    starts = {-1} | {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
    return tuple(
        _rates(start, *(_rate_above(start, rate) for rate in rates)) for start in sorted(starts)
    )


def _rate_above(start: int, rate: Any) -> Any:
    if not hasattr(rate, "tiers"):
        return rate
    return [rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1]


def _rates(above: int, *per_million: float | Decimal | None) -> _Rates:
    fresh, output, read, write, hourly = (
        None if rate is None else math.ceil(Decimal(str(rate)) * 10**6) for rate in per_million
    )
    assert fresh is not None and output is not None
    read = fresh if read is None else read
    return _Rates(above, fresh, output, read, write or -(-fresh * 5 // 4), hourly or 2 * fresh)
