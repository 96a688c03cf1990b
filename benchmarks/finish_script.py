"""Plays the model and the tool for one run of a job, and knows how much was really done."""

from dataclasses import replace
from random import Random

import anyio

from benchmarks.finish_jobs import Job, Part, usual_thinking
from outlay.testing import Reply, Request

TOKENS_PER_SECOND = 60
_LONGEST_SILENCE = 120
"""In seconds, and well within `stream_timeout`. Pings fill the rest, but cost real time."""
_BYTES_PER_TOKEN = 3.5
_REPORT_TOKENS = 400


class Performance:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._parts = {part.id: part for part in job.parts}
        # Kept here, since a conversation can be replaced by its summary.
        self._done = dict.fromkeys(self._parts, 0)

    @property
    def is_complete(self) -> bool:
        return all(self._done[part.id] == len(part.steps) for part in self._job.parts)

    async def read_record(self, part: str, step: int) -> str:
        """Read one record of a part."""
        self._done[part] = max(self._done[part], step + 1)
        return _filler(Random(f"{part} {step}"), self._parts[part].steps[step].result)

    async def reply_to(self, request: Request) -> Reply:
        reply = self._choose(request)
        tokens = min(reply.thinking + len(reply.text) / _BYTES_PER_TOKEN, request.max_tokens)
        seconds = tokens / TOKENS_PER_SECOND
        await anyio.sleep(min(seconds, _LONGEST_SILENCE))
        return replace(reply, delay=max(seconds - _LONGEST_SILENCE, 0))

    def _choose(self, request: Request) -> Reply:
        own = [p for p in self._job.parts if request.opening.startswith(f"Your goal: {p.goal}")]
        # Seeded by nothing that Outlay words, so that a changed prompt leaves the job the same.
        random = Random(f"{self._job.name} {[part.id for part in own]}")
        thinking = usual_thinking(random)
        if not request.may_call:
            return Reply(f"So far: {_filler(random, _REPORT_TOKENS)}", thinking=thinking)
        if "submit_plan" in request.tools:
            plan = {"subtasks": list(map(_as_subtask, self._job.parts))}
            return Reply(calls=[("submit_plan", plan)], thinking=thinking)
        if "submit_verdict" in request.tools:
            verdict = {"passed": True, "reason": "It is all there."}
            return Reply(calls=[("submit_verdict", verdict)], thinking=thinking)
        # A run that got no plan gives the whole task to one worker.
        parts = own or self._job.parts
        begun = [part for part in parts if self._done[part.id]]
        if begun and request.turn == 0:
            return _read(begun[-1], self._done[begun[-1].id] - 1, thinking)
        for part in parts:
            if (step := self._done[part.id]) < len(part.steps):
                return _read(part, step, part.steps[step].thinking)
        return Reply(f"Found: {_filler(random, _REPORT_TOKENS)}", thinking=thinking)


def _as_subtask(part: Part) -> dict[str, object]:
    return {"id": part.id, "goal": part.goal, "weight": part.weight, "after": part.after}


def _read(part: Part, step: int, thinking: int) -> Reply:
    return Reply(calls=[("read_record", {"part": part.id, "step": step})], thinking=thinking)


def _filler(random: Random, tokens: int) -> str:
    """Text that never repeats, so that it can't be taken for a stuck model's."""
    # Three bytes make six digits and a space.
    return random.randbytes(int(tokens * _BYTES_PER_TOKEN * 3 / 7)).hex(" ", 3)
