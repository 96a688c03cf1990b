"""What the benchmark's processes tell each other."""

import itertools
import re
from collections.abc import Awaitable, Callable

import msgspec

MODEL = "claude-sonnet-5-6"
FINISHED = "Finished the job."
ENDLESS = 10**6
MOST_TURNS = 250
"""Stops a peer whose cap doesn't."""
ATTEMPTS = 3
CAP_USD = 0.25
CAP_TOKENS = 60_000
"""For Strands, which has no cap in dollars."""
CAPPED_MAX_TOKENS = 4_096
"""The frameworks default to 128,000, with which one reply can cost five times the cap."""

Solve = Callable[[str], Awaitable[str]]

_TAG = re.compile(r"job\(([\w=,+]+)\)")
_numbers = itertools.count()


class Job(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the model is to behave. It travels inside the task's text."""

    name: str = ""
    steps: int = 0
    """Tool calls before the answer."""
    size: int = 1_500
    """Characters in each tool result."""
    words: int = 10
    """Words that the model says with each call."""
    cuts: int = 0
    """Connections cut before each reply that arrives."""
    hangs: bool = False
    """Whether the first call is to a tool that never returns."""
    pings: int = 0
    """Seconds for which the answer's stream stays open."""
    parts: str = ""
    """The steps of each job that this one hands on, such as "40+2+2"."""

    def task(self) -> str:
        """The text of a new job like this one."""
        fields = msgspec.to_builtins(self) | {"name": f"{self.name}n{next(_numbers)}"}
        return f"Carry out job({','.join(f'{key}={value}' for key, value in fields.items())})."

    def subtasks(self) -> list[str]:
        parts = [int(steps) for steps in self.parts.split("+")]
        return [msgspec.structs.replace(self, steps=steps, parts="").task() for steps in parts]

    @classmethod
    def found_in(cls, text: str) -> "Job":
        """The first job in the text. A part wins over the whole, which its worker also sees."""
        tags = [dict(pair.split("=") for pair in tag.split(",")) for tag in _TAG.findall(text)]
        return msgspec.convert(min(tags, key=lambda tag: "parts" in tag), cls, strict=False)


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One measurement of one contender."""

    job: Job
    rounds: int = 1
    runs: int = 1
    """In each round."""
    at_once: bool = False
    warm_up: bool = False
    defaults: bool = False
    """Leave every setting alone, in place of turning on streaming and caching."""
    cap_usd: float | None = None
    latency: float = 0.0
    delta_size: int | None = None
    journal: str | None = None
    """Outlay's, in place of a new file."""
    tenant_cap: float | None = None
    url: str = ""


class Round(msgspec.Struct, frozen=True):
    cpu: float
    wall: float


class Worker(msgspec.Struct, frozen=True):
    rss_mb: float
    pss_with_keeper_mb: float | None


class Outcome(msgspec.Struct, frozen=True):
    """What the contender's process saw."""

    rounds: list[Round]
    answers: int
    errors: list[str]
    peak_mb: float
    idle_workers: list[Worker]


class Tally(msgspec.Struct):
    """What the server saw."""

    usd: float = 0.0
    tokens: int = 0
    calls: int = 0
    refused: list[str] = []
    finished: int = 0
    most_at_once: int = 0
    hung_seconds: list[float] = []
    """From asking for the tool that hangs to seeing the result of the next one."""
