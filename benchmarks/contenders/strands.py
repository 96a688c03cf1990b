"""Strands Agents. Its cap is in tokens."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anthropic
from strands import Agent, ModelRetryStrategy, ToolContext, tool
from strands.models import CacheConfig
from strands.models.anthropic import AnthropicModel

from benchmarks.tools import lookup
from benchmarks.trial import ATTEMPTS, CAP_TOKENS, CAPPED_MAX_TOKENS, MOST_TURNS, Solve, Trial

_MODEL = "claude-sonnet-5-5"  # it doesn't know 5-6, which has the same prices


class _RetryCutStreams(ModelRetryStrategy):
    def is_retryable(self, exception: Exception) -> bool:
        is_cut = isinstance(exception, anthropic.APIConnectionError)
        return is_cut or super().is_retryable(exception)


@asynccontextmanager
async def start(trial: Trial) -> AsyncIterator[Solve]:
    config: dict[str, Any] = {} if trial.defaults else {"cache_config": CacheConfig()}
    limits = {"turns": MOST_TURNS}
    if trial.cap_usd:
        config["max_tokens"] = CAPPED_MAX_TOKENS
        limits["total_tokens"] = CAP_TOKENS
    model = AnthropicModel(model_id=_MODEL, **config)

    async def solve(task: str, **invocation: Any) -> str:
        settings: dict[str, Any] = {} if trial.defaults else {"context_manager": False}
        if trial.cap_usd:
            retry = _RetryCutStreams(max_attempts=ATTEMPTS, initial_delay=0)
            settings = {"context_manager": "auto", "retry_strategy": retry}
        # An agent holds one conversation.
        agent = Agent(model, tools=tools, callback_handler=None, **settings)
        result = await agent.invoke_async(task, **invocation or {"limits": limits})
        return str(result) if result.stop_reason == "end_turn" else ""

    @tool(context=True)
    async def subagent(task: str, tool_context: ToolContext) -> str:
        """Hand a task on."""
        return await solve(task, invocation_context=tool_context.invocation_context) or "Stopped."

    tools = [tool(lookup), subagent] if trial.job.parts else [tool(lookup)]
    yield solve
