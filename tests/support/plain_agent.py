"""An outside program that starts quickly: `python -S plain_agent.py [TASK]`, or the task on stdin.

The model directs it. Its tool `sh` runs a script, and any other tool returns its own arguments.
"""

import json
import os
import socket
import sys

COMMAND = [sys.executable, "-S", __file__]


def ask(messages, url, token, headers=()):
    """Not by http.client, which takes longer to import than all the rest takes to run."""
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("lookup", "sh")]
    fields = {"model": "claude-sonnet-5-6", "max_tokens": 2_000, "tools": tools}
    body = json.dumps(fields | {"messages": messages})
    head = ["POST /v1/messages HTTP/1.0", "anthropic-version: 2023-06-01", *headers]
    head += [f"x-api-key: {token}", f"content-length: {len(body)}"]
    host, port = url.removeprefix("http://").split(":")
    with socket.create_connection((host.encode(), port)) as line:
        line.sendall("\r\n".join([*head, "", body]).encode())
        with line.makefile("rb") as response:
            return json.loads(response.read().partition(b"\r\n\r\n")[2])


def converse(task, url, token, headers=()):
    """Its answer. Raises `SystemExit` if it is refused."""
    messages = [{"role": "user", "content": task}]
    while (reply := ask(messages, url, token, headers))["type"] != "error":
        if not (calls := [block for block in reply["content"] if block["type"] == "tool_use"]):
            return "".join(block.get("text", "") for block in reply["content"])
        messages.append({"role": "assistant", "content": reply["content"]})
        messages.append({"role": "user", "content": [result_of(call) for call in calls]})
    sys.exit(reply["error"]["message"])


def result_of(call):
    if call["name"] == "sh":
        os.system(call["input"]["script"])
    return {"type": "tool_result", "tool_use_id": call["id"], "content": json.dumps(call["input"])}


if __name__ == "__main__":
    task = "".join(sys.argv[1:]) + sys.stdin.read()
    print(converse(task, os.environ["ANTHROPIC_BASE_URL"], os.environ["ANTHROPIC_API_KEY"]))
