"""Opens a set of servers together, and closes them together."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import anyio

from outlay.mcp.config import parse_servers
from outlay_protocol.errors import UsageError
from outlay_workers.tools import AnyTool

START_SECONDS = 60.0
CALL_SECONDS = 300.0


@contextlib.asynccontextmanager
async def connect(
    servers: Mapping[str, Any] | str | Path,
    *,
    dir: str | Path = ".",
    start_timeout: float = START_SECONDS,
    call_timeout: float = CALL_SECONDS,
) -> AsyncIterator[list[AnyTool]]:
    """The tools of the servers in a mapping or a file, usable until the block ends.

    A stdio server starts in `dir`.
    """
    workspace = Path(dir).expanduser().resolve()
    configured = parse_servers(servers, workspace)
    try:
        from outlay.mcp.adapter import as_tools
        from outlay.mcp.connection import Connection
    except ImportError as error:
        raise UsageError(
            f"MCP servers can't be used ({error}): install Outlay with its `mcp` extra."
        ) from error
    connections = [Connection(name, server, workspace) for name, server in configured.items()]
    failure: BaseException | None = None
    async with anyio.create_task_group() as owners:
        try:
            for connection in connections:
                owners.start_soon(connection.own)
            deadline = anyio.current_time() + start_timeout
            for connection in connections:
                await connection.ready(deadline)
            yield as_tools(connections, call_timeout)
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            # Raised outside the task group, which would wrap it.
            failure = error
        owners.cancel_scope.cancel()
    if failure is not None:
        raise failure
