"""Seeded jobs for the benchmark of finish rates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random


@dataclass(frozen=True)
class Step:
    """One reply and the result of the tool that it calls, in tokens."""

    thinking: int
    result: int


@dataclass(frozen=True)
class Part:
    id: str
    steps: list[Step]
    weight: int
    after: list[str]

    @property
    def goal(self) -> str:
        return f"Work through the records of {self.id}."


@dataclass(frozen=True)
class Job:
    name: str
    parts: list[Part]
    options: dict[str, str]


def usual_thinking(random: Random) -> int:
    """Mostly some hundreds of tokens, and now and then some thousands."""
    return int(min(max(random.lognormvariate(6.6, 0.8), 200), 4_000))


def _part(random: Random, number: int, fewest: int, most: int, *after: int) -> Part:
    length = random.randint(fewest, most)
    steps = [Step(usual_thinking(random), random.randint(1_000, 4_000)) for _ in range(length)]
    return Part(f"part-{number}", steps, random.randint(1, 5), [f"part-{n}" for n in after])


def _single(random: Random) -> list[Part]:
    return [_part(random, 0, 25, 45)]


def _parallel(random: Random) -> list[Part]:
    return [_part(random, n, 2, 7) for n in range(random.randint(6, 10))]


def _chain(random: Random) -> list[Part]:
    later = [_part(random, n, 3, 10, n - 1) for n in range(1, random.randint(3, 5))]
    return [_part(random, 0, 3, 10), *later]


def _bottleneck(random: Random) -> list[Part]:
    waiting = [_part(random, n, 2, 4, 0) for n in range(1, random.randint(4, 6))]
    return [_part(random, 0, 18, 30), *waiting]


def _few(random: Random) -> list[Part]:
    return [_part(random, n, 4, 12) for n in range(random.randint(2, 4))]


def _long_reply(random: Random) -> list[Part]:
    parts = _few(random)
    steps = random.choice(parts).steps
    place = random.randrange(len(steps))
    steps[place] = replace(steps[place], thinking=random.randint(15_000, 40_000))
    return parts


SHAPES: dict[str, tuple[Callable[[Random], list[Part]], dict[str, str]]] = {
    "One long subtask": (_single, {}),
    "Many in parallel": (_parallel, {}),
    "A chain": (_chain, {}),
    "One that the rest wait for": (_bottleneck, {}),
    "One very long reply": (_long_reply, {}),
    "A cheap model": (_few, {"model": "claude-haiku-5-5"}),
}


def make_job(shape: str, seed: int) -> Job:
    name, (make_parts, options) = f"{shape}, seed {seed}", SHAPES[shape]
    return Job(name, make_parts(Random(name)), options)
