"""Labels many tickets under one budget. It needs a Claude key.

    python examples/label_tickets.py

Run it again, and it pays only for the tickets that are new or were left unfinished.
"""

from typing import Literal

import anyio
from pydantic import BaseModel

from outlay import Budget, Supervisor

TICKETS = [
    "I was charged twice for my order.",
    "The app crashes when I open the basket.",
    "Could you add a dark mode?",
]


class Label(BaseModel):
    topic: Literal["billing", "bug", "idea"]
    urgent: bool


async def main() -> None:
    async with Supervisor(
        model="claude-haiku-4-5",
        instructions="Label the support ticket. It is urgent if the customer is losing money.",
    ) as supervisor:
        # The budget is for all the tickets together, over every call with this key.
        results = await supervisor.map(TICKETS, Budget(usd=0.5), output=Label, key="tickets")

    for ticket, result in zip(TICKETS, results, strict=True):
        if label := result.output:
            print(f"{label.topic:<8} {'urgent' if label.urgent else '':<7} {ticket}")
        else:
            print(f"No label ({result.stop_reason}): {ticket}")
    print(f"${sum(result.spent.usd for result in results):.4f} in all")


if __name__ == "__main__":
    anyio.run(main)
