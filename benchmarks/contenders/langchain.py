"""LangChain's `create_agent`. It has no cap, so middleware keeps a tab."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage

from benchmarks.contenders.tab import Tab
from benchmarks.tools import lookup
from benchmarks.trial import ATTEMPTS, CAPPED_MAX_TOKENS, MODEL, MOST_TURNS, Solve, Trial


def _capped_by(tab: Tab) -> Any:
    @wrap_model_call
    async def keep_tab(request: Any, ask: Any) -> Any:
        if tab.is_over:
            return AIMessage("")
        response = await ask(request)
        usage = response.result[0].usage_metadata
        cache = usage["input_token_details"]
        read = cache.get("cache_read", 0)
        written = cache.get("cache_creation", 0) or cache.get("ephemeral_5m_input_tokens", 0)
        fresh = usage["input_tokens"] - read - written
        tab.add(fresh=fresh, read=read, written=written, output=usage["output_tokens"])
        return response

    return keep_tab


@asynccontextmanager
async def start(trial: Trial) -> AsyncIterator[Solve]:
    async def solve(task: str) -> str:
        limit = {"recursion_limit": 2 * MOST_TURNS}
        state = await agent.ainvoke({"messages": [("user", task)]}, limit)
        return str(state["messages"][-1].text)

    async def subagent(task: str) -> str:
        """Hand a task on."""
        return await solve(task) or "Stopped."

    settings: dict[str, Any] = {}
    middleware: list[Any] = []
    if not trial.defaults:
        settings["streaming"] = True
        middleware.append(AnthropicPromptCachingMiddleware())
    if trial.cap_usd:
        settings["max_tokens"] = CAPPED_MAX_TOKENS
        retry = ModelRetryMiddleware(max_retries=ATTEMPTS - 1, initial_delay=0, on_failure="error")
        middleware += [_capped_by(Tab(trial.cap_usd)), retry]
    tools = [lookup, subagent] if trial.job.parts else [lookup]
    agent = create_agent(ChatAnthropic(model=MODEL, **settings), tools, middleware=middleware)
    yield solve
