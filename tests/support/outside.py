"""Agents that Outlay didn't write."""

MODEL = "claude-sonnet-5-6"
LOOKUP = {"name": "lookup", "input_schema": {"type": "object"}}


async def converse(client, task, *, tools=(LOOKUP,), most=1_000, **options):
    """A plain loop on the SDK, whose tool is that of `rig.lookup`. Returns its conversation."""
    messages = [{"role": "user", "content": task}]
    options = {"model": MODEL, "max_tokens": 16_000, "tools": list(tools)} | options
    for _ in range(most):
        reply = await client.messages.create(messages=messages, **options)
        messages.append({"role": "assistant", "content": reply.to_dict()["content"]})
        if not (calls := [block for block in reply.content if block.type == "tool_use"]):
            break
        messages.append({"role": "user", "content": [result_of(call) for call in calls]})
    return messages


def result_of(call):
    fact = f"fact about {call.input.get('query')}. ".ljust(call.input.get("size", 100), "x")
    return {"type": "tool_result", "tool_use_id": call.id, "content": fact}
