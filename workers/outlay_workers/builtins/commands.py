"""The shell tool."""

from typing import Annotated, Any

from msgspec import Meta

from outlay_protocol.envelope import OUTCOME_UNKNOWN
from outlay_protocol.messages import Confinement
from outlay_workers.contract import InvalidArguments, Preview, ToolContext, ToolError, ToolResult
from outlay_workers.sandbox import bubblewrap
from outlay_workers.sandbox.commands import run_command
from outlay_workers.tools import tool

DEFAULT_SECONDS = 120
MOST_SECONDS = 600
_LONGEST_COMMAND = 100_000
_UNSANDBOXED = Meta(description="For the network, git commit or localhost. A person is asked.")


class _Interrupted(ToolError):
    error_type = OUTCOME_UNKNOWN
    hint = "It may have done part of its work. Check, then run less at once or raise `timeout`."


def _check(call: Any) -> None:
    if not call.command.strip() or "\0" in call.command:
        raise InvalidArguments(command="must be a command, with no NUL character")
    if len(call.command.encode()) > _LONGEST_COMMAND:
        raise InvalidArguments(command=f"must be at most {_LONGEST_COMMAND:,} bytes")


def _preview(context: ToolContext, call: Any) -> Preview:
    confinement: Confinement = "unsandboxed" if call.unsandboxed else "no_sandbox"
    if not call.unsandboxed and bubblewrap.find_bubblewrap(context.workspace):
        confinement = "sandboxed"
    return Preview(call.command, confinement=confinement)


# The tool's own limit comes first, so that a slow command doesn't cost a process.
@tool(effect="irreversible", timeout=MOST_SECONDS + 60, validate=_check, preview=_preview)
async def shell(
    context: ToolContext,
    command: str,
    timeout: Annotated[float, Meta(gt=0, le=MOST_SECONDS)] = DEFAULT_SECONDS,
    unsandboxed: Annotated[bool, _UNSANDBOXED] = False,
) -> ToolResult:
    """Run a command in a new shell in the workspace. Timeout is in seconds."""
    # As it was announced, since that decided whether anyone was asked.
    sandboxed = not context.preview or context.preview.confinement == "sandboxed"
    result = await run_command(command, context, timeout=timeout, sandboxed=sandboxed)
    if result.killed_because:
        message = f"The command was killed, because {result.killed_because}."
        raise _Interrupted(message, data={"output": result.output})
    hint = f"It exited with status {result.exit_code}."
    if not result.is_complete:
        hint += " The middle of the output is left out: filter it, or send it to a file."
    data = {"exit_code": result.exit_code, "output": result.output}
    return ToolResult(data, is_complete=result.is_complete, next_action_hint=hint)
