"""Pydantic AI, with its harness under a cap."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import Caching, RetryOnModelErrors
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.usage import RunUsage, UsageLimits
from pydantic_ai_harness import WrapUpAtLimits
from pydantic_ai_harness.tool_output_limits import Band, ToolOutputLimits, Truncate

from benchmarks.tools import lookup
from benchmarks.trial import ATTEMPTS, CAPPED_MAX_TOKENS, MODEL, MOST_TURNS, Solve, Trial


@asynccontextmanager
async def start(trial: Trial) -> AsyncIterator[Solve]:
    yield _capped(trial, Decimal(str(trial.cap_usd))) if trial.cap_usd else _uncapped(trial)


def _uncapped(trial: Trial) -> Solve:
    async def listen(context: object, events: AsyncIterable[object]) -> None:
        async for _ in events:
            pass

    capabilities = [] if trial.defaults else [Caching()]
    agent = Agent(f"anthropic:{MODEL}", tools=[lookup], capabilities=capabilities)
    limits, listener = UsageLimits(request_limit=MOST_TURNS), None if trial.defaults else listen

    async def solve(task: str) -> str:
        return (await agent.run(task, usage_limits=limits, event_stream_handler=listener)).output

    return solve


def _capped(trial: Trial, cap: Decimal) -> Solve:
    """The settings that hold its cap best.

    With caching, its wrap-up misses the cache and passes the cap. With a listener, it doesn't
    retry a cut stream. Sub-agents that share one limit race past it, so each gets its own part.
    """

    def limited_to(usd: Decimal) -> UsageLimits:
        return UsageLimits(
            cost_limit=usd, request_limit=MOST_TURNS, count_tokens_before_request=True
        )

    def agent_with(*tools: Any) -> Agent[None, str]:
        return Agent(
            f"anthropic:{MODEL}",
            tools=tools,
            model_settings={"max_tokens": CAPPED_MAX_TOKENS},
            capabilities=[
                RetryOnModelErrors(max_attempts=ATTEMPTS, initial_delay=0.01),
                ToolOutputLimits(bands=[Band(over=10_000, action=Truncate())]),
                WrapUpAtLimits(),
            ],
        )

    async def subagent(context: RunContext[None], task: str) -> str:
        """Hand a task on."""
        used, share = RunUsage(), cap / (len(trial.job.subtasks()) + 1)
        try:
            return (await worker.run(task, usage=used, usage_limits=limited_to(share))).output
        except UsageLimitExceeded:
            return "Stopped."
        finally:
            context.usage.incr(used)

    worker = agent_with(lookup)
    agent = agent_with(lookup, subagent) if trial.job.parts else worker

    async def solve(task: str) -> str:
        return (await agent.run(task, usage_limits=limited_to(cap))).output

    return solve
