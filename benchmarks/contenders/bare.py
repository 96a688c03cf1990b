"""A plain loop on the anthropic SDK."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anthropic
from anthropic.types import Message, ToolUseBlock

from benchmarks.contenders.tab import Tab
from benchmarks.tools import lookup
from benchmarks.trial import ATTEMPTS, CAPPED_MAX_TOKENS, MODEL, MOST_TURNS, Solve, Trial


def _tool(name: str, description: str, **kinds: str) -> dict[str, Any]:
    properties = {parameter: {"type": kind} for parameter, kind in kinds.items()}
    schema = {"type": "object", "properties": properties, "required": list(kinds)}
    return {"name": name, "description": description, "input_schema": schema}


class Loop:
    def __init__(self, client: anthropic.AsyncAnthropic, trial: Trial) -> None:
        self._messages = client.messages
        self._trial = trial
        self._tab = Tab(trial.cap_usd)
        tools = [_tool("lookup", "Look something up.", query="string", size="integer")]
        if trial.job.parts:
            tools.append(_tool("subagent", "Hand a task on.", task="string"))
        max_tokens = CAPPED_MAX_TOKENS if trial.cap_usd else 16_000
        self._settings: dict[str, Any] = {"model": MODEL, "max_tokens": max_tokens, "tools": tools}
        if not trial.defaults:
            self._settings["cache_control"] = {"type": "ephemeral"}

    async def solve(self, task: str) -> str:
        history: list[Any] = [{"role": "user", "content": task}]
        while len(history) < 2 * MOST_TURNS and not self._tab.is_over:
            reply = await self._ask(history)
            self._tab.add(
                fresh=reply.usage.input_tokens,
                read=reply.usage.cache_read_input_tokens or 0,
                written=reply.usage.cache_creation_input_tokens or 0,
                output=reply.usage.output_tokens,
            )
            if reply.stop_reason != "tool_use":
                return "".join(block.text for block in reply.content if block.type == "text")
            calls = [self._call(block) for block in reply.content if block.type == "tool_use"]
            history.append({"role": "assistant", "content": reply.content})
            history.append({"role": "user", "content": await asyncio.gather(*calls)})
        return ""

    async def _ask(self, history: list[Any], attempts: int = ATTEMPTS) -> Message:
        if self._trial.defaults:
            reply: Message = await self._messages.create(messages=history, **self._settings)
            return reply
        try:
            async with self._messages.stream(messages=history, **self._settings) as stream:
                return await stream.get_final_message()
        except anthropic.APIConnectionError:  # the SDK doesn't retry a stream that has begun
            if attempts == 1:
                raise
            return await self._ask(history, attempts - 1)

    async def _call(self, use: ToolUseBlock) -> dict[str, str]:
        function: Any = lookup if use.name == "lookup" else self.solve
        content = await function(**use.input) or "Stopped."
        return {"type": "tool_result", "tool_use_id": use.id, "content": content}


@asynccontextmanager
async def start(trial: Trial) -> AsyncIterator[Solve]:
    async with anthropic.AsyncAnthropic() as client:
        yield Loop(client, trial).solve
