"""An MCP server on the official SDK: over stdio, or over HTTP on an inherited socket."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
from starlette.responses import Response

server = MCPServer("sample")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def squares(count: int) -> list[int]:
    """The first squares."""
    return [n * n for n in range(count)]


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
async def wait_for(arrived: str, leave: str) -> str:
    Path(arrived).touch()
    while not Path(leave).exists():
        await anyio.sleep(0.02)
    return "left"


def guarded(app):
    """Wants a token, and answers with the status in the file `refuse` while there is one."""

    async def guard(scope, receive, send):
        answer = app
        if scope["type"] == "http":
            if (b"authorization", b"Bearer open") not in scope["headers"]:
                answer = Response(status_code=401)
            elif Path("refuse").exists():
                answer = Response(None, int(Path("refuse").read_text()), {"Retry-After": "3"})
        await answer(scope, receive, send)

    return guard


if len(sys.argv) > 1:
    config = uvicorn.Config(guarded(server.streamable_http_app()), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
