"""Tools that call the model themselves, in a module that a worker process can import."""

import sys

from outlay import ToolContext, tool

_REQUEST = {
    "model": "claude-sonnet-5-6",
    "max_tokens": 100,
    "messages": [{"role": "user", "content": "Inner."}],
}


@tool(effect="read")
def ask(context: ToolContext) -> str:
    """Ask the model."""
    return context.client.messages.create(**_REQUEST).content[-1].text


@tool(effect="read")
async def ask_later(context: ToolContext) -> str:
    """Ask the model, without blocking."""
    return (await context.client.messages.create(**_REQUEST)).content[-1].text


@tool(effect="read", host=True)
def ask_here(context: ToolContext) -> str:
    """Ask the model, from the supervisor's process."""
    return ask.function(context)


@tool(effect="read")
def loads_the_sdk(context: ToolContext) -> str:
    """Whether this process has."""
    return "yes" if "anthropic" in sys.modules else "no"
