"""A worker process's loop: describe the calls that it is sent, and run those that are cleared.

It holds no key, no budget and no conversation. So it can spend nothing by itself, and a fresh one
can take its place at any point.
"""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

import anyio

from outlay_protocol.errors import ProtocolError
from outlay_protocol.mailbox import WorkerEnd
from outlay_protocol.messages import Assign, Dismiss, Prepare, Prepared, Proceed, Ready, ToWorker
from outlay_workers.contract import ToolContext
from outlay_workers.toolbox import Toolbox
from outlay_workers.tools import AnyTool
from outlay_workers.warrants import within


async def serve(mailbox: WorkerEnd, tools: Mapping[str, AnyTool]) -> None:
    """Take one assignment after another. Raises `Disconnected` once it is cut off."""
    await mailbox.send(Ready())
    while isinstance(order := await mailbox.receive(), Assign):
        terms = Path(order.workspace), order.deadline, dict(order.seen)
        context = ToolContext(*terms, access=order.access, caller=order.caller)
        # In a task, so that no context variable that a tool sets reaches the next run.
        async with anyio.create_task_group() as apart:
            working = apart.start_soon(work, mailbox, Toolbox(tools, context))
        if not isinstance(order := working.return_value, Dismiss):
            break
    raise ProtocolError(f"{type(order).__name__} came out of turn")


async def work(mailbox: WorkerEnd, toolbox: Toolbox) -> ToWorker:
    """Work on one assignment. Returns the message that ended it."""

    async def run(ruling: Proceed, call_id: str) -> None:
        async with within(ruling.warrant) if ruling.warrant else contextlib.nullcontext():
            finished = await toolbox.run(call_id, ruling.shields, ruling.endpoints.get(call_id))
        await mailbox.send(finished)

    await mailbox.send(Ready())
    while True:
        match order := await mailbox.receive():
            case Prepare():
                await mailbox.send(Prepared([toolbox.prepare(call) for call in order.calls]))
            case Proceed() if len(order.call_ids) == 1:  # Usual, and much cheaper without a task.
                await run(order, order.call_ids[0])
            case Proceed():
                await anyio.amap(functools.partial(run, order), order.call_ids)
            case _:
                return order
