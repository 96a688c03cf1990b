"""One server's connection. One task opens and closes it, and any task may call through it."""

import contextlib
import logging
import os
import re
import tempfile
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client import MCPMessage, SendNext
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from outlay.mcp.config import Server, as_text
from outlay.mcp.schemas import as_object
from outlay_protocol.envelope import OUTCOME_UNKNOWN
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line, printable
from outlay_workers.contract import (
    AuthFailed,
    InvalidArguments,
    RateLimited,
    ToolError,
    Unavailable,
)
from outlay_workers.keeper import kept

_CONNECT_SECONDS = 30
_LOG_TAIL = 4096
_USED_FIELDS = ("name", "title", "description", "annotations")
_log = logging.getLogger("outlay.mcp")
_ERROR_LINE = re.compile(r"^.*(error|exception|fatal).*$", re.IGNORECASE | re.MULTILINE)

# The SDK's errors leave out the HTTP status, but it sends each request in its caller's context.
_responses: ContextVar[list[httpx2.Response]] = ContextVar("responses")

# With no handler, Python prints the SDK's tracebacks over the live display.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class _OutcomeUnknown(ToolError):
    error_type = OUTCOME_UNKNOWN
    hint = "It may or may not have happened. Check before you do it again."


class Connection:
    def __init__(self, name: str, server: Server, workspace: Path) -> None:
        self.name = name
        self.tools: list[types.Tool] = []
        self.schemas: dict[str, dict[str, Any]] = {}
        """By tool, as the server gave them."""
        self._server, self._workspace = server, workspace
        self._client: Client | None = None
        self._log: IO[bytes] | None = None
        self._settled = anyio.Event()
        self._failure = "it stopped"

    async def own(self) -> None:
        """Hold the connection open until cancelled. A failure stays here, to harm no other task."""
        responses: list[httpx2.Response] = []
        _responses.set(responses)
        with contextlib.ExitStack() as files:
            try:
                self._log = files.enter_context(tempfile.TemporaryFile())
                async with contextlib.AsyncExitStack() as stack:
                    client = await stack.enter_async_context(await self._open(stack))
                    self.tools = await _list_tools(client)
                    self._client = client
                    self._settled.set()
                    await anyio.sleep_forever()
            except Exception as error:
                refused = responses and responses[-1].is_error
                cause = f"HTTP {responses[-1].status_code}" if refused else _cause(error)
                self._failure = self._last_words() or cause
            finally:
                self._client = self._log = None
                self._settled.set()

    async def ready(self, deadline: float) -> None:
        with anyio.CancelScope(deadline=deadline):
            await self._settled.wait()
        if self._client is None:
            cause = self._failure
            if not self._settled.is_set():
                cause = "; ".join(filter(None, ["it gave no answer in time", self._last_words()]))
            line = f"The MCP server `{self.name}` did not start ({one_line(cause, 300)})"
            raise UsageError(printable(f"{line}: fix its entry, or remove it."))

    async def call(
        self, tool: str, arguments: dict[str, Any], *, reads: bool
    ) -> types.CallToolResult:
        if self._client is None:
            raise self._gone()
        responses: list[httpx2.Response] = []
        token = _responses.set(responses)
        try:
            return await self._client.call_tool(tool, arguments)
        except MCPError as error:
            raise self._explain(error, responses[-1] if responses else None, reads) from error
        finally:
            _responses.reset(token)

    def _explain(self, error: MCPError, response: httpx2.Response | None, reads: bool) -> Exception:
        status = response.status_code if response else 0
        said = f"The MCP server `{self.name}` answered HTTP {status}."
        if status in (401, 403):
            return AuthFailed(said)
        if response and status == 429:
            wait = response.headers.get("retry-after", "")
            return RateLimited(said, retry_after=float(wait) if wait.isdecimal() else None)
        if status >= 500:
            return Unavailable(said) if reads else _OutcomeUnknown(said)
        if isinstance(error, SessionNotFoundError):
            self._client = None
            return self._gone()
        if isinstance(error, ConnectionClosedError):
            lost = f"The connection to the MCP server `{self.name}` failed."
            if self._server.command:
                self._client = None
                return self._gone() if reads else _OutcomeUnknown(lost)
            unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            return Unavailable(lost) if reads or unsent else _OutcomeUnknown(lost)
        if error.code == types.INVALID_PARAMS:
            return InvalidArguments(arguments=error.message)
        return ToolError(error.message)

    def _gone(self) -> ToolError:
        return Unavailable(
            f"The MCP server `{self.name}` has stopped.",
            retryable=False,
            hint="None of its tools will work now. Do what you can without them.",
        )

    async def _open(self, stack: contextlib.AsyncExitStack) -> Client:
        server = self._server
        if server.command:
            program, *args = kept(_home(server.command), *map(as_text, server.args))
            # The SDK adds only HOME, PATH and a few more like them.
            env = {name: as_text(value) for name, value in server.env.items()}
            parameters = StdioServerParameters(
                command=program, args=args, env=env, cwd=self._workspace / _home(server.cwd)
            )
            transport = stdio_client(parameters, errlog=cast(TextIO, self._log))
        else:
            http = httpx2.AsyncClient(
                headers={name: as_text(value).strip() for name, value in server.headers.items()},
                timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),
                event_hooks={"response": [_note_response]},
            )
            await stack.enter_async_context(http)
            transport = streamable_http_client(
                server.url, http_client=http, keep_open_on_network_error=True
            )
        # A change that was made must not be reported as failed for the shape of its result.
        return Client(transport, validate_tool_results=False, middleware=[self._mend_listing])

    async def _mend_listing(self, message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
        """The SDK would refuse the whole list for one odd tool."""
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        return result | {"tools": list(filter(None, map(self._mended, result["tools"])))}

    def _mended(self, listed: Any) -> dict[str, Any] | None:
        given = listed if isinstance(listed, dict) else {}
        tool = {name: given[name] for name in _USED_FIELDS if given.get(name) is not None}
        try:
            tool["inputSchema"] = as_object(schema := given.get("inputSchema"))
            name = types.Tool.model_validate(tool).name
        except (ValueError, RecursionError) as error:
            skipped = f"The tool `{given.get('name')}` of the MCP server `{self.name}` is left out"
            _log.warning("%s", printable(one_line(f"{skipped}: {error}.", 400)))
            return None
        self.schemas[name] = schema if isinstance(schema, dict) else {}
        return tool

    def _last_words(self) -> str:
        """The line of the server's stderr that is likeliest to say what went wrong."""
        if self._log is None:
            return ""
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL)
        text = os.pread(self._log.fileno(), _LOG_TAIL, start).decode(errors="replace").strip()
        errors = [found[0] for found in _ERROR_LINE.finditer(text)]
        return errors[-1] if errors else text.rpartition("\n")[2]


async def _list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


async def _note_response(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        _responses.get([])[:] = [response]


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    # Its message quotes the header, which may be a credential.
    if isinstance(error, httpx2.LocalProtocolError):
        return "a header is malformed"
    return str(error) or type(error).__name__


def _home(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111
