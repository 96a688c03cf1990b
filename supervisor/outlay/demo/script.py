"""What the demo's model says."""

from outlay.demo.tools import PAGES
from outlay.testing import Reply, Request, ScriptedModel, call
from outlay_protocol.budget import Budget

INTRODUCTION = (
    "The model in this demo is scripted: it needs no key, and the money is not real.\n"
    "The rest is: worker processes, the ledger, a hung tool killed, and a loop stopped."
)
TASK = "Find out why deliveries were late last week."
BUDGET = Budget(usd=0.4, steps=200)
LATENCY = 0.2
"""Slow enough to watch."""

_PLAN = [
    {"id": "logs", "goal": "Look for faults in the scanner's log.", "weight": 1},
    {"id": "carrier", "goal": "Ask the carrier about parcel 83.", "weight": 1},
    {"id": "deliveries", "goal": "Count the late deliveries by dock.", "weight": 0.3},
    {"id": "cause", "goal": "Name the cause.", "weight": 1, "after": ["logs", "deliveries"]},
]
_TURNS: dict[str, list[Reply]] = {
    "Look for faults": [
        # This pattern backtracks for ever, holding the GIL, so only a kill can stop it.
        call("search_logs", pattern="(0+)+$"),
        call("search_logs", pattern="offline"),
        Reply("Scanner 4 was offline from 06:10 to 09:40."),
    ],
    "Ask the carrier": [call("ask_carrier", parcel="83")],
    "Count the late": [
        *(call("read_deliveries", page=page) for page in range(1, PAGES + 1)),
        Reply("120 of 480 deliveries were late, all of them from dock 4."),
    ],
    "Name the cause": [Reply("Dock 4 fell behind while its scanner was offline.")],
}
_ANSWER = (
    "All 120 late deliveries left from dock 4, whose scanner was offline from 06:10 to 09:40."
    " The carrier never said more than that parcel 83 is in transit."
)


def model() -> ScriptedModel:
    return ScriptedModel(_respond, plan=_PLAN, latency=LATENCY)


def _respond(request: Request) -> Reply | str | None:
    if not request.tools:
        return _ANSWER
    if not request.may_call:
        return "The carrier says only that parcel 83 is in transit."
    for phrase, turns in _TURNS.items():
        if request.opening.startswith(f"Your goal: {phrase}"):
            return turns[min(request.turn, len(turns) - 1)]
    return None
