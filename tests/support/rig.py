"""A supervisor on a scripted model, and the tools and scripts that many tests use."""

import io
import re
from contextlib import asynccontextmanager

import anyio
import pytest

from outlay import Budget, Supervisor, tool
from outlay.testing import Reply, call


@tool(effect="read")
async def lookup(query: str, size: int = 100) -> str:
    """Look something up."""
    return f"fact about {query}. ".ljust(size, "x")


@tool(effect="read", timeout=10_000)
async def nap(seconds: float) -> str:
    """Take a while."""
    await anyio.sleep(seconds)
    return f"slept {seconds}"


def recorded(name, effect="write", seconds=0, **options):
    """A tool, and the list of the arguments of the calls that it has begun."""
    begun = []

    async def act(text: str) -> str:
        begun.append(text)
        await anyio.sleep(seconds)
        return f"did {text}"

    return tool(act, name=name, effect=effect, **options), begun


def picture(side=100, colour="black"):
    from PIL import Image

    Image.new("RGB", (side, side), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def job(steps, key="k", size=100, thinking=20):
    """A script that looks up `steps` different things, and then answers."""

    def script(request):
        # After a summary or a digest, it goes on from the last fact that its notes hold.
        noted = re.findall(rf"fact about {key} (\d+)\.", request.opening)
        done = max(map(int, noted), default=-1) + 1 + request.turn
        if done >= steps:
            return f"answer {key}"
        arguments = {"query": f"{key} {done}", "size": size}
        return Reply(calls=[("lookup", arguments)], thinking=thinking)

    return script


def runaway(key="k", **options):
    return job(10**9, key, **options)


def noting_facts(script):
    """A model's whole script, whose summaries and last words are the latest fact that it saw."""

    def whole(request):
        if request.may_call:
            return script(request)
        return (re.findall(r"fact about \w+ \d+\.", str(request.messages)) or ["Nothing."])[-1]

    return whole


def long_job(steps, size):
    """As `job`, but counting its steps across summaries. For use as a model's whole script."""
    done = []

    def script(request):
        if not request.may_call:
            return f"So far: {len(done)} lookups."
        if len(done) == steps:
            return "answer"
        done.append(None)
        return call("lookup", query=f"item {len(done)}", size=size)

    return script


def part(name, *after, **fields):
    return {"id": name, "goal": f"Do part-{name}.", "after": list(after), **fields}


def by_part(**scripts):
    return {f"part-{name}.": script for name, script in scripts.items()}


def requests_of(model, name):
    return [r for r in model.requests if r.opening.startswith(f"Your goal: Do part-{name}.")]


@asynccontextmanager
async def supervising(model, /, tools=(lookup, nap), **options):
    """There is no plan step and no verifier, unless the test asks for them."""
    defaults = {"isolation": "task", "journal": ":memory:", "plan": False, "verify": False}
    async with Supervisor(client=model.client(), tools=tools, **defaults | options) as supervisor:
        yield supervisor
    assert not [reason for reason in model.refused if "too long" not in reason]


async def run(model, /, budget=None, task="Do the task.", **options):
    return (await run_with_events(model, budget, task, **options))[0]


async def run_with_events(model, /, budget=None, task="Do the task.", **options):
    budget = budget or Budget(usd=5)
    async with supervising(model, **options) as supervisor:
        handle = await supervisor.start(task, budget)
        history = [event async for event in handle.events()]
        result = await handle.result()
        await assert_sound(supervisor, model, result, budget)
    return result, history


async def assert_sound(supervisor, model, result, budget, fees=0):
    """What must hold of every run, by the model's own bill and what its tools really paid."""
    state = await supervisor.journal.state(result.run_id)
    spent, limit = result.spent, state.limits.amount
    assert all(state.limits.total(name) == pytest.approx(n) for name, n in budget.stated.items())
    assert result.answer.strip()
    assert spent.usd - spent.unconfirmed_usd - 1e-9 <= model.usd + fees <= spent.usd + 1e-9
    assert spent.usd <= budget.usd
    assert model.tokens <= spent.tokens <= limit.tokens
    assert model.calls <= spent.steps <= limit.steps
    assert spent.tool_calls <= limit.tool_calls
    assert not state.ledger.holds
    assert state.ledger.run.free + state.ledger.run.spent == limit
    assert (await supervisor.tenants.get(state.tenant)).held_usd == 0


def ended(result):
    return result.status, result.stop_reason


def of_type(history, kind):
    return [event for event in history if event.type == kind]


async def until(holds, seconds=60):
    with anyio.fail_after(seconds):
        while not holds():
            await anyio.sleep(0.01)
