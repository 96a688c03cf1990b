"""The tools of the hosts in these tests."""

import ctypes
import os
import time
from pathlib import Path

import anyio

from outlay import ToolContext, tool


@tool(effect="read")
def echo(text: str) -> str:
    """Say it back."""
    return text


@tool(effect="read")
def length(text: str) -> int:
    """Count its characters."""
    return len(text)


@tool(effect="read")
def environment() -> dict[str, str]:
    """The worker's variables that aren't the machine's usual ones."""
    return {n: v for n, v in os.environ.items() if n.startswith(("ANTHROPIC", "OUTLAY", "APP_"))}


@tool(effect="read")
def hold_the_gil(seconds: int) -> str:
    """Let no other thread run."""
    ctypes.PyDLL(None).sleep(seconds)
    return "let go"


@tool(effect="read")
def crash() -> str:
    """End this process."""
    os._exit(7)


def wait_to_be_valid(call):
    if call.valid_with:
        Path(f"{call.valid_with}.awaited").touch()
        while not Path(call.valid_with).exists():
            time.sleep(0.02)


@tool(timeout=120, validate=wait_to_be_valid)
async def append(context: ToolContext, line: str, gate: str = "", valid_with: str = "") -> str:
    """Add a line to log.txt, once the files `valid_with` and then `gate` exist."""
    with (context.workspace / "begun.txt").open("a") as begun:
        begun.write(f"{line} {os.getpid()}\n")
    while gate and not (context.workspace / gate).exists():
        await anyio.sleep(0.02)
    with (context.workspace / "log.txt").open("a") as log:
        log.write(f"{line}\n")
    return f"added {line}"


@tool(effect="read", timeout=1)
def hang(context: ToolContext) -> str:
    """Never return."""
    (context.workspace / "begun.txt").write_text(f"hang {os.getpid()}\n")
    time.sleep(600)
    return "woke"


TOOLS = [echo, length, environment, hold_the_gil, crash, append, hang]
