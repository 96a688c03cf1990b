"""What the scripted model would have charged."""

import math
from decimal import Decimal
from functools import lru_cache

import genai_prices

from outlay.testing.script import Json

_US_SURCHARGE = Decimal("1.1")


class Bill:
    def __init__(self, price: tuple[float, float] | None) -> None:
        self._price = price
        self.nano_usd = 0
        self.tokens = 0
        self.calls = 0

    def can_price(self, model: str) -> bool:
        return self._price is not None or _is_listed(model)

    def charge(self, model: str, usage: Json) -> None:
        fresh, output = usage["input_tokens"] or 0, usage["output_tokens"] or 0
        read = usage["cache_read_input_tokens"] or 0
        written = usage["cache_creation_input_tokens"] or 0
        for_an_hour = (usage["cache_creation"] or {}).get("ephemeral_1h_input_tokens", 0)
        if self._price is None:
            counts = genai_prices.Usage(
                input_tokens=fresh + read + written,
                cache_read_tokens=read,
                cache_write_tokens=written,
                cache_write_1h_tokens=for_an_hour,
                output_tokens=output,
            )
            speed = {"speed": usage["speed"]} if usage.get("speed") else None
            usd = genai_prices.calc_price(counts, model, price_context=speed).total_price
        else:
            per_input, per_output = (Decimal(str(rate)) / 10**6 for rate in self._price)
            writes = Decimal("1.25") * (written - for_an_hour) + 2 * for_an_hour
            usd = per_input * (fresh + writes + Decimal("0.1") * read) + per_output * output
        if usage["inference_geo"] == "us":
            usd *= _US_SURCHARGE
        self.nano_usd += math.ceil(usd * 10**9)
        self.tokens += fresh + read + written + output
        self.calls += 1


@lru_cache
def _is_listed(model: str) -> bool:
    try:
        genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model)
    except LookupError:
        return False
    return True
