"""Runs a shell command that a model may have written."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import Process

from outlay_protocol.errors import OutlayError
from outlay_protocol.text import one_line
from outlay_workers.bubblewrap import confinement
from outlay_workers.contract import ToolError
from outlay_workers.credentials import environment_without_credentials
from outlay_workers.keeper import dismiss, kept

HEAD_BYTES = 3_000
TAIL_BYTES = 7_000

_STOP_SECONDS = 5
_SECOND_LOOK = 0.05
_NOT_PERMITTED = re.compile(r"namespace|permi|uid map", re.IGNORECASE)
_UNATTENDED = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}
# An exit status can't tell a command that failed from a sandbox that never started it.
_STARTED = "outlay-started:"
_ANNOUNCE = ("/bin/sh", "-c", f'printf {_STARTED}; exec "$@"', "sh")


class SandboxError(ToolError, OutlayError):
    """The command was not started."""

    error_type = "sandbox"
    hint = "Nothing ran. Report this, and do what you can without commands."


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None
    """None if it timed out."""
    output: str
    """The start and the end of stdout and stderr, merged."""
    is_complete: bool
    """Nothing was left out of `output`."""
    timed_out: bool


async def run_command(command: str, workspace: Path, *, timeout: float) -> CommandResult:
    """Nothing that the command starts outlives this call. May raise `SandboxError`."""
    workspace = workspace.resolve()
    prefix = await anyio.to_thread.run_sync(confinement, workspace, abandon_on_cancel=True)
    shell = shutil.which("bash") or "/bin/sh"
    output, exit_code = _Output(), None
    process = await _start([*prefix, *_ANNOUNCE, shell, "-c", command], workspace)
    try:
        # The second look is for a command that ended while this process was stopped.
        for seconds in (timeout, _SECOND_LOOK):
            with anyio.move_on_after(seconds):
                assert process.stdout
                async for chunk in process.stdout:
                    output.add(chunk)
                exit_code = await process.wait()
                break
    finally:
        await _stop(process)
    _, started, text = output.text().partition(_STARTED)
    if not started and exit_code is not None:
        cause = one_line(output.text(), 300) or f"exit status {exit_code}"
        if not prefix or not _NOT_PERMITTED.search(cause):
            raise SandboxError(f"The command could not be started: {cause}")
        raise SandboxError(
            f"bubblewrap is installed but can't make a sandbox here ({cause}): allow it to create"
            " user namespaces, or uninstall it to run commands unconfined."
        )
    return CommandResult(exit_code, text, not output.dropped, timed_out=exit_code is None)


async def _start(line: list[str], workspace: Path) -> Process:
    try:
        # Cancelling a start sends SIGKILL, the one signal after which a keeper can't clean up.
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                kept(*line),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                cwd=workspace,
                env=environment_without_credentials() | _UNATTENDED,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        raise SandboxError(f"The command could not be started: {error}") from error
    return process


async def _stop(process: Process) -> None:
    if process.returncode is None:
        dismiss(process)
    with anyio.move_on_after(_STOP_SECONDS, shield=True):
        await process.aclose()


class _Output:
    def __init__(self) -> None:
        self._kept = bytearray()
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - HEAD_BYTES - TAIL_BYTES) > 0:
            del self._kept[HEAD_BYTES : HEAD_BYTES + excess]
            self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._kept[:HEAD_BYTES] + gap + self._kept[HEAD_BYTES:]).decode(errors="replace")
