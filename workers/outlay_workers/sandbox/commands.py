"""Runs a shell command that a model may have written."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import Process

from outlay_workers.contract import ToolContext
from outlay_workers.files.credentials import is_tenants
from outlay_workers.keeper import dismiss, kept
from outlay_workers.output import Output
from outlay_workers.sandbox import bubblewrap, limits
from outlay_workers.sandbox.bubblewrap import SandboxError
from outlay_workers.sandbox.environment import environment
from outlay_workers.sandbox.programs import find_outside

HEAD_BYTES = 3_000
TAIL_BYTES = 7_000

_STOP_SECONDS = 5
_SECOND_LOOK = 0.05
# An exit status can't tell a command that failed from a sandbox that never started it.
_STARTED = "outlay-started:"
_ANNOUNCE = f'printf {_STARTED}; exec "$@"'
_LIMIT = f"ulimit -u {limits.MOST_THREADS} 2>/dev/null; "


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None
    output: str
    """The start and the end of stdout and stderr, merged."""
    is_complete: bool
    """Nothing was left out of `output`."""
    killed_because: str | None
    """It then has no exit code."""


async def run_command(
    command: str, context: ToolContext, *, timeout: float, sandboxed: bool
) -> CommandResult:
    """Nothing that the command starts outlives this call. May raise `SandboxError`."""
    workspace, output = context.workspace.resolve(), Output(HEAD_BYTES, TAIL_BYTES)
    for_tenant = is_tenants(workspace)  # Its sandbox may lack a bash that is only on PATH.
    bash = shutil.which("bash", path=os.defpath) if for_tenant else find_outside("bash", workspace)
    shell = bash or "/bin/sh"
    line = [shell, "-c", _LIMIT * sandboxed + _ANNOUNCE, "sh", shell, "-c", command]
    try:
        if sandboxed:
            line[:0] = await anyio.to_thread.run_sync(_confinement, workspace, context)
        variables = environment(context.access.expose, sandboxed=sandboxed, for_tenant=for_tenant)
        process = await _start(line, workspace, variables)
    except (OSError, ValueError) as error:
        raise SandboxError(f"The command could not be started: {error}") from error
    try:
        ending = await _follow(process, output, timeout, limited=sandboxed)
    finally:
        await _stop(process)
    _, started, text = output.text().partition(_STARTED)
    if isinstance(ending, str):
        return CommandResult(None, text, not output.dropped, ending)
    if not started:
        raise bubblewrap.failure_to_start(output.text())
    return CommandResult(ending, text, not output.dropped, None)


def _confinement(workspace: Path, context: ToolContext) -> list[str]:
    if not (bwrap := bubblewrap.find_bubblewrap(workspace)):
        raise SandboxError("The sandbox is no longer installed.")
    if not context.shields:
        raise SandboxError("There is no snapshot of the workspace, so nothing could be undone.")
    return bubblewrap.confinement(bwrap, workspace, context.run_id, context.access, context.shields)


async def _start(line: list[str], workspace: Path, variables: dict[str, str]) -> Process:
    # Cancelling a start sends SIGKILL, the one signal after which a keeper can't clean up.
    with anyio.CancelScope(shield=True):
        return await anyio.open_process(
            kept(*line),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd=workspace,
            env=variables,
            start_new_session=True,
        )
    raise AssertionError


async def _follow(process: Process, output: Output, timeout: float, *, limited: bool) -> int | str:
    """Its exit code, or why it must be killed."""
    ending: int | str = f"it ran for more than {timeout:g} seconds"

    async def count() -> None:
        nonlocal ending
        ending = await limits.until_passed(process.pid)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        if limited:
            group.start_soon(count)
        # The second look is for a command that ended while this process was stopped.
        for seconds in (timeout, _SECOND_LOOK):
            with anyio.move_on_after(seconds):
                assert process.stdout
                async for chunk in process.stdout:
                    output.add(chunk)
                ending = await process.wait()
                break
        group.cancel_scope.cancel()
    return ending


async def _stop(process: Process) -> None:
    if process.returncode is None:
        dismiss(process)
    with anyio.move_on_after(_STOP_SECONDS, shield=True):
        await process.aclose()
