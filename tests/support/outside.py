"""Agents that Outlay didn't write."""

import json
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import anyio

from outlay import Budget, events
from outlay.proxy.api import MessagesApi
from support.rig import assert_sound, supervising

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


def asking(text="Hello.", **fields):
    """A request's body."""
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "max_tokens": 2_000, "messages": messages} | fields


@asynccontextmanager
async def on_account(model, budget=None, *, cap=None, **options):
    """A `Program`, whose books are checked against the model's own bill when it is done."""
    budget = budget or Budget(usd=5)
    async with supervising(model, **options) as supervisor:
        if cap:
            await supervisor.tenants.set("default", usd=cap)
        async with visiting(supervisor, budget) as program:
            yield program
        await assert_sound(supervisor, model, program.result, budget)
        assert model.usd <= (cap or budget.usd)
        assert not [reply for call, reply in program.calls if call.held.lacks(reply.cost)]


@asynccontextmanager
async def visiting(supervisor, budget=None):
    async with supervisor.account(budget or Budget(usd=5)) as account:
        yield (program := Program(account))
    program.result = await account.result()
    history = [event async for event in supervisor.journal.events(account.run_id)]
    held = {event.seq: event for event in history if isinstance(event, events.ModelCalled)}
    program.calls = [(held[e.hold], e) for e in history if isinstance(e, events.ModelReplied)]


def bound(call):
    """The most tokens that its prompt was taken to have."""
    return call.held.tokens - call.max_tokens


@dataclass
class Response:
    status: int | None = None
    headers: dict = field(default_factory=dict)
    chunks: list = field(default_factory=list)
    times: list = field(default_factory=list)
    whole: bool = False

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        """The status, kind and words of an error that no client would retry."""
        assert (self.json["type"], self.headers["x-should-retry"]) == ("error", "false")
        return self.status, self.json["error"]["type"], self.json["error"]["message"]


class Program:
    """Calls an account's proxy with no socket or SDK, so it is quick, and works in virtual time."""

    def __init__(self, account):
        self.account, self._api = account, MessagesApi(account._proxy._sign_in)
        self.result = self.calls = None
        """Once the account has closed: its result, and each hold with its settlement."""

    async def send(self, body=b"", route="POST /v1/messages", headers=None, patience=math.inf):
        """It hangs up after `patience` seconds."""
        response, leaves_at = Response(), anyio.current_time() + patience
        unsent = [body if isinstance(body, bytes) else json.dumps(body).encode()]

        async def receive():
            if unsent:
                return {"type": "http.request", "body": unsent.pop()}
            await anyio.sleep_until(leaves_at)
            return {"type": "http.disconnect"}

        async def send(message):
            if "status" in message:
                response.status = message["status"]
                response.headers = {n.decode(): v.decode() for n, v in message["headers"]}
            else:
                response.chunks.append(message["body"])
                response.times.append(anyio.current_time())
                response.whole = not message.get("more_body")

        method, target = route.split()
        path, _, query = target.partition("?")
        headers = {"x-api-key": self.account.token} | (headers or {})
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"method": method, "path": path, "query_string": query.encode()}
        await self._api(scope | {"headers": encoded}, receive, send)
        return response

    async def turn(self, body, headers=None):
        """Adds the reply to the body's messages, with the results of any calls."""
        response = await self.send(body, headers=headers)
        if response.status == 200:
            content = response.json["content"]
            body["messages"].append({"role": "assistant", "content": content})
            if calls := [SimpleNamespace(**b) for b in content if b["type"] == "tool_use"]:
                body["messages"].append({"role": "user", "content": [*map(result_of, calls)]})
        return response

    async def work(self, body, headers=None):
        """Takes turns until one calls no tool, and returns that one's response."""
        while True:
            response = await self.turn(body, headers)
            if response.status != 200 or response.json["stop_reason"] != "tool_use":
                return response


def task(text="Do the task.", **fields):
    return asking(text, **{"tools": [LOOKUP], "max_tokens": 16_000} | fields)


async def at_once(calls):
    results = [None] * len(calls := list(calls))

    async def wait_for(n):
        results[n] = await calls[n]

    async with anyio.create_task_group() as group:
        for n in range(len(calls)):
            group.start_soon(wait_for, n)
    return results
