"""A worker process. Its one argument is the descriptor of its socket; its set-up is on stdin."""

import os
import socket
import sys

import anyio
import msgspec

from outlay_protocol.errors import Disconnected, UsageError
from outlay_protocol.mailbox import StreamMailbox, WorkerEnd
from outlay_protocol.messages import Ready, ToolSource, ToWorker
from outlay_protocol.sockets import AsyncioStream
from outlay_workers.loading import load_source
from outlay_workers.loop import serve
from outlay_workers.tools import AnyTool


async def _run(descriptor: int, tools: dict[str, AnyTool], error: str | None) -> None:
    try:
        with anyio.CancelScope() as connected:  # Being cut off ends it even in mid-tool.
            stream = await AsyncioStream.over(socket.socket(fileno=descriptor), connected.cancel)
            mailbox: WorkerEnd = StreamMailbox(stream, ToWorker)
            await (mailbox.send(Ready(error)) if error else serve(mailbox, tools))
    except* Disconnected:
        pass
    # A tool's thread may never return, and would hold up an orderly exit.
    os._exit(0)


def main() -> None:
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    setup = sys.stdin.buffer.read()
    sys.path[:], sources = msgspec.json.decode(setup, type=tuple[list[str], list[ToolSource]])
    try:
        tools, error = {tool.name: tool for tool in map(load_source, sources)}, None
    except UsageError as failure:
        tools, error = {}, str(failure)
    anyio.run(_run, descriptor, tools, error)


if __name__ == "__main__":
    main()
