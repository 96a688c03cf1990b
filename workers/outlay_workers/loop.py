"""A worker process's loop: take a reply's calls, describe them, run those that are cleared.

It holds no key, no budget and no conversation. So it can spend nothing by itself, and a fresh one
can take its place at any point.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import anyio

from outlay_protocol.errors import ProtocolError
from outlay_protocol.mailbox import WorkerEnd
from outlay_protocol.messages import (
    Act,
    Assign,
    Begin,
    Call,
    Dismiss,
    Intent,
    Proceed,
    Ready,
    Think,
    ToWorker,
)
from outlay_workers.contract import ToolContext
from outlay_workers.line import Line, WatchedLine
from outlay_workers.toolbox import Toolbox
from outlay_workers.tools import AnyTool
from outlay_workers.warrants import within


async def serve(mailbox: WorkerEnd, tools: Mapping[str, AnyTool]) -> None:
    """Take one assignment after another, until halted or cut off."""
    async with WatchedLine(mailbox) as line:
        await take_assignments(line, tools)


async def take_assignments(line: Line, tools: Mapping[str, AnyTool]) -> None:
    order = await line.ask(Ready())
    while isinstance(order, Assign):
        terms = Path(order.workspace), order.deadline, dict(order.seen)
        context = ToolContext(*terms, access=order.access, caller=order.caller)
        # In a task, so that no context variable that a tool sets reaches the next run.
        async with anyio.create_task_group() as apart:
            working = apart.start_soon(work, line, Toolbox(tools, context))
        if isinstance(order := working.return_value, Dismiss):
            order = await line.next_order()
    raise ProtocolError(f"{type(order).__name__} came out of turn")


async def work(line: Line, toolbox: Toolbox) -> ToWorker:
    """Work on one assignment. Returns the message that ended it."""

    async def run(ruling: Proceed, call_id: str) -> None:
        terms = call_id, ruling.shields, ruling.endpoints.get(call_id)
        async with within(ruling.warrant, line) if ruling.warrant else contextlib.nullcontext():
            finished = await toolbox.run(*terms)
        await line.tell(finished)

    while isinstance(order := await line.ask(Think()), Act):
        for batch in _batches(order.calls):
            intents = [Intent(call.id) if call.host else toolbox.prepare(call) for call in batch]
            ruling = await line.ask(Begin(intents))
            if not isinstance(ruling, Proceed):
                return ruling
            if len(ruling.call_ids) == 1:  # The usual case, and much cheaper without a task.
                await run(ruling, ruling.call_ids[0])
            else:
                await anyio.amap(functools.partial(run, ruling), ruling.call_ids)
    return order


def _batches(calls: list[Call]) -> Iterator[list[Call]]:
    """Reads that stand together run in parallel. Anything else runs alone, in order."""
    for parallel, neighbours in itertools.groupby(calls, key=lambda call: call.parallel):
        together = list(neighbours)
        yield from [together] if parallel else ([call] for call in together)
