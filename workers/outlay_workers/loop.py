"""The worker loop: ask the supervisor to think, act on the reply, report, and go round again.

A worker holds no key, no budget and no conversation. So it can spend nothing by itself, and a
fresh one can take its place at any point.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import anyio

from outlay_protocol.errors import Disconnected, ProtocolError
from outlay_protocol.mailbox import WorkerEnd
from outlay_protocol.messages import (
    Act,
    Assign,
    Begin,
    Call,
    Dismiss,
    Halt,
    Intent,
    Proceed,
    Ready,
    Think,
    ToWorker,
)
from outlay_workers.contract import ToolContext
from outlay_workers.toolbox import Toolbox
from outlay_workers.tools import AnyTool


async def serve(mailbox: WorkerEnd, tools: Mapping[str, AnyTool]) -> None:
    """Take one assignment after another, until halted or cut off."""
    with contextlib.suppress(Disconnected):
        await mailbox.send(Ready())
        order = await mailbox.receive()
        while isinstance(order, Assign):
            context = ToolContext(Path(order.workspace), order.deadline, dict(order.seen))
            last = await work(mailbox, Toolbox(tools, context))
            order = await mailbox.receive() if isinstance(last, Dismiss) else last
        if not isinstance(order, Halt):
            raise ProtocolError(f"{type(order).__name__} came out of turn")


async def work(mailbox: WorkerEnd, toolbox: Toolbox) -> ToWorker:
    """Work on one assignment. Returns the message that ended it."""
    waiting: list[Call] = []
    await mailbox.send(Think())
    order = await mailbox.receive()
    while True:
        match order:
            case Act(calls):
                waiting, cleared = list(calls), []
            case Proceed(call_ids):
                cleared = call_ids
            case _:
                return order
        # Listening while the tools run is what lets `Halt` interrupt them.
        async with anyio.create_task_group() as acting:
            acting.start_soon(_act, mailbox, toolbox, cleared, waiting)
            try:
                order = await mailbox.receive()
            except Disconnected:
                order = Halt()
            if isinstance(order, Halt):
                acting.cancel_scope.cancel()


async def _act(
    mailbox: WorkerEnd, toolbox: Toolbox, cleared: list[str], waiting: list[Call]
) -> None:
    """Run the calls that were cleared, then ask for the next batch or the next thought."""

    async def run(call_id: str) -> None:
        finished = await toolbox.run(call_id)
        with contextlib.suppress(Disconnected):
            await mailbox.send(finished)

    async with anyio.create_task_group() as running:
        for call_id in cleared:
            running.start_soon(run, call_id)
    intents = [Intent(c.id) if c.host else toolbox.prepare(c) for c in _take_batch(waiting)]
    with contextlib.suppress(Disconnected):
        await mailbox.send(Begin(intents) if intents else Think())


def _take_batch(waiting: list[Call]) -> list[Call]:
    """Reads that stand together run in parallel. Anything else runs alone, in order."""
    batch = waiting[:1]
    while len(batch) < len(waiting) and batch[0].parallel and waiting[len(batch)].parallel:
        batch.append(waiting[len(batch)])
    del waiting[: len(batch)]
    return batch
