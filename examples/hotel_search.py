"""A tool that can't mislead the model: validated dates, no matches, and a rate limit.

python examples/hotel_search.py           with a scripted model, which makes each mistake once
python examples/hotel_search.py --live    with Claude, for at most 50 cents
"""

import sys
import time
from datetime import date
from typing import Annotated, Any

import anyio
from msgspec import Meta, Struct

from outlay import Budget, InvalidArguments, RateLimited, Supervisor, ToolResult, tool
from outlay.events import ToolEnded
from outlay.testing import ScriptedModel, call


class Hotel(Struct):
    name: str
    city: str
    euros_a_night: int


HOTELS = [
    Hotel("Harbour View", "Lisbon", 140),
    Hotel("Old Tram Inn", "Lisbon", 95),
    Hotel("River House", "Porto", 80),
]
SEARCHES_A_SECOND = 1
searched_at: list[float] = []


def check_dates(search: Any) -> None:
    if search.check_out <= search.check_in:
        raise InvalidArguments(check_out="must be after check_in")


@tool(effect="read", timeout=10, validate=check_dates)
def search_hotels(
    city: str,
    check_in: date,
    check_out: date,
    most_euros: Annotated[int, Meta(gt=0, description="The highest price for one night.")],
) -> ToolResult:
    """Find hotels with a free room, cheapest first."""
    if sum(time.monotonic() - then < 1 for then in searched_at) >= SEARCHES_A_SECOND:
        raise RateLimited("The booking service allows one search a second.", retry_after=1)
    searched_at.append(time.monotonic())
    in_city = [hotel for hotel in HOTELS if hotel.city.lower() == city.lower()]
    in_city.sort(key=lambda hotel: hotel.euros_a_night)
    found = [hotel for hotel in in_city if hotel.euros_a_night <= most_euros]
    if in_city and not found:
        cheapest = in_city[0].euros_a_night
        return ToolResult([], next_action_hint=f"Don't retry. The cheapest is {cheapest} euros.")
    return ToolResult(found)


def scripted_model() -> ScriptedModel:
    stay = {"city": "Lisbon", "check_in": "2027-05-03", "check_out": "2027-05-06"}
    return ScriptedModel(
        [
            call("search_hotels", **stay | {"check_out": "2027-05-01"}, most_euros=60),
            call("search_hotels", **stay, most_euros=60),
            call("search_hotels", **stay, most_euros=100),
            call("search_hotels", **stay, most_euros=100),
            '{"name": "Old Tram Inn", "city": "Lisbon", "euros_a_night": 95}',
        ]
    )


async def main() -> None:
    client = None if "--live" in sys.argv else scripted_model().client()
    task = "Find the cheapest hotel in Lisbon for 3 to 6 May 2027, under 60 euros if there is one."
    async with Supervisor(client=client, tools=[search_hotels], journal=":memory:") as supervisor:
        run = await supervisor.start(task, Budget(usd=0.5), plan=False, output=Hotel)
        async for event in run.events():
            if isinstance(event, ToolEnded) and event.tool == "search_hotels":
                print(event.result, end="\n\n")
        result = await run.result()
    print(result.output or result.answer)


if __name__ == "__main__":
    anyio.run(main)
