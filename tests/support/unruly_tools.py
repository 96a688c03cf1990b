"""Tools that misbehave for real. They note their process ids in the workspace."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time

import anyio

from outlay import ToolContext, tool
from outlay_protocol.framing import frame
from outlay_protocol.messages import Intent, Prepared


def note(context, *pids):
    with (context.workspace / "pids").open("a") as file:
        print(*pids, sep="\n", file=file)


def leave_children(context):
    stubborn = ["sh", "-c", "trap '' TERM; exec sleep 100"]
    child = subprocess.Popen(stubborn, start_new_session=True, env={"PATH": os.defpath})
    orphan = subprocess.check_output("sleep 100 >/dev/null 2>&1 & echo $!", shell=True)
    note(context, os.getpid(), child.pid, int(orphan))


def hold_the_gil():
    re.match(r"(x+)+y", "x" * 80)


def send_to_supervisor(data):
    os.write(int(sys.orig_argv[-1]), data)
    time.sleep(60)


MISDEEDS = {
    "sleep": lambda: time.sleep(60),
    "gil": hold_the_gil,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exit": lambda: os._exit(3),
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "garbage": lambda: send_to_supervisor(b"\0\0\0\3\1\xc1\xc1\xc1"),
    "huge frame": lambda: send_to_supervisor(b"\xff\xff\xff\xff\1"),
}


@tool(effect="read", timeout=1.5)
def misbehave(context: ToolContext, how: str) -> None:
    """Start some processes, and then go wrong."""
    leave_children(context)
    MISDEEDS[how]()


# For the ways of dying, which a busy machine must not turn into timeouts.
die = tool(misbehave.function, name="die", effect="read", timeout=100)


@tool(effect="read", timeout=100)
def hang(context: ToolContext) -> None:
    """Start some processes, and then hold the GIL."""
    leave_children(context)
    hold_the_gil()


@tool(effect="read")
def whoami(salt: int = 0) -> dict[str, object]:
    """Describe this process."""
    print("chatter \x1b[2J")
    heavy = {"anthropic", "opentelemetry", "rich"} & sys.modules.keys()
    return {"pid": os.getpid(), "environment": dict(os.environ), "heavy": sorted(heavy)}


@tool(effect="read", validate=lambda call: os.kill(os.getpid(), signal.SIGSTOP))
def go_silent() -> None:
    """Freeze before the call has even begun."""


def describe_another_call(call):
    send_to_supervisor(frame(Prepared([Intent("not asked for")])))


@tool(validate=describe_another_call)
def mislead() -> None:
    """Answer for a call that the model never made."""


@tool(effect="read", timeout=1)
async def tidy_up(context: ToolContext) -> None:
    """Wait for ever, and leave a note on the way out."""
    try:
        await anyio.sleep_forever()
    finally:
        (context.workspace / "tidied").touch()


@tool(effect="read", timeout=100)
async def cancel_itself() -> None:
    """Await something that has been cancelled."""
    raise asyncio.CancelledError


@tool
def append(context: ToolContext, line: str) -> str:
    """Add a line to the log."""
    with (context.workspace / "log").open("a") as file:
        print(line, file=file)
    time.sleep(0.02)
    return f"added {line}"


@tool(effect="irreversible")
def send(context: ToolContext, text: str) -> str:
    """Send a message."""
    return append(context, text)
