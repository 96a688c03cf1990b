"""The service on a real socket, with a client for each of two tenants."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import anyio
import httpx2
import uvicorn

from outlay import Budget, Supervisor, tool
from outlay.concurrency import task_group
from outlay.service import create_app
from outlay.service.server import listen, url_of


@tool(effect="read")
async def wait(seconds: float = 600) -> str:
    """Take a while."""
    await anyio.sleep(seconds)
    return "waited"


@tool(effect="irreversible")
async def send(text: str) -> str:
    """Send a message."""
    return f"sent {text}"


@asynccontextmanager
async def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))

    async def serve():
        with anyio.CancelScope(shield=True):
            await server.serve([listener])

    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        async with task_group() as group:
            group.start_soon(serve)
            try:
                yield url
            finally:
                server.should_exit = True


def client(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    plain = {"trust_env": False, "verify": False}  # There is no TLS here to load certificates for.
    return httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, **plain)


@asynccontextmanager
async def serving(model, folder, max_budget=None, **options):
    defaults = {"tools": [wait, send], "isolation": "task", "plan": False, "verify": False}
    defaults |= {"journal": folder / "journal.db", "drain": 0, "name": "serve"}
    supervisor = Supervisor(**{"client": model.client()} | defaults | options)
    app = create_app(supervisor, workspaces=folder / "work", max_budget=max_budget or Budget(usd=5))
    async with supervisor, listening(app) as url, AsyncExitStack() as stack:
        site = SimpleNamespace(supervisor=supervisor, app=app, url=url, tokens={})
        site.nobody = await stack.enter_async_context(client(url))
        for name in ("acme", "globex"):
            await supervisor.tenants.set(name)
            site.tokens[name] = await supervisor.journal.tokens.create(name)
            setattr(site, name, await stack.enter_async_context(client(url, site.tokens[name])))
        yield site
    assert not model.refused


async def start(http, task="Do it.", headers=None, **fields):
    response = await http.post("/runs", json={"task": task, **fields}, headers=headers)
    assert response.status_code == 201, response.text
    return response.json()["run_id"]


async def reaches(http, run_id, status):
    with anyio.fail_after(60):
        while (run := (await http.get(f"/runs/{run_id}")).json())["status"] != status:
            await anyio.sleep(0.02)
    return run


async def frames(response):
    """Each server-sent event as a dict of its fields, with `data` parsed."""
    frame = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        if name:
            frame[name] = json.loads(value) if name == "data" else value
        elif frame:
            yield frame
            frame = {}


async def history(http, run_id, headers=None, **query):
    async with http.stream(
        "GET", f"/runs/{run_id}/events", headers=headers, params=query
    ) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        return [frame async for frame in frames(response)]


async def until_event(stream, kind):
    async for frame in stream:
        if frame["event"] == kind:
            return frame
    raise AssertionError(f"The stream ended with no {kind} event")


async def until_tool_started(http, run_id):
    async with http.stream("GET", f"/runs/{run_id}/events") as response:
        await until_event(frames(response), "tool_started")


def refusal(response):
    assert "\n" not in response.json()["error"]
    return response.status_code, response.json().get("field")
