"""Processes on this machine, each under a keeper that kills whatever it starts."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

import anyio
import msgspec
from anyio.abc import ByteStream, Process, TaskGroup

from outlay.pool.link import GRACE_SECONDS, Link, WorkerUnavailable, until_ready
from outlay_protocol.mailbox import StreamMailbox, SupervisorEnd
from outlay_protocol.messages import FromWorker, ToolSource
from outlay_protocol.sockets import stream_over
from outlay_protocol.text import one_line, printable
from outlay_workers.keeper import dismiss, kept

_KEEPER_SECONDS = 5.0
_output_log = logging.getLogger("outlay.tools")


class ProcessLink:
    lapsed = False

    def __init__(self, process: Process, stream: ByteStream, group: TaskGroup) -> None:
        self.mailbox: SupervisorEnd = StreamMailbox(stream, FromWorker)
        self._process, self.pid = process, process.pid
        self._last_output = ""
        self._output_ended = anyio.Event()
        group.start_soon(self._log_output)

    async def _log_output(self) -> None:
        """What tools print must not land in the answer on stdout, nor steer the terminal."""
        assert self._process.stdout
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            async for chunk in self._process.stdout:
                if text := printable(chunk.decode(errors="replace")).strip():
                    _output_log.info("%s", text)
                    self._last_output = text.rpartition("\n")[2]
        self._output_ended.set()

    async def kill(self) -> str:
        with anyio.CancelScope(shield=True):
            await self.mailbox.aclose()
            with anyio.move_on_after(GRACE_SECONDS):
                await self._process.wait()
            with anyio.move_on_after(_KEEPER_SECONDS):
                dismiss(self._process)
                await self._process.wait()
            if self._process.returncode is None or self._process.returncode < 0:
                # The keeper itself hung or was killed, and so has cleared nothing up.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            with anyio.move_on_after(GRACE_SECONDS):
                await self._output_ended.wait()
            await self._process.aclose()
        said = f" after printing {one_line(self._last_output, 200)!r}" if self._last_output else ""
        return f"it exited with status {self._process.returncode}{said}"


class Processes:
    def __init__(
        self, sources: Sequence[ToolSource], environment: Mapping[str, str], group: TaskGroup
    ) -> None:
        self._sources, self._environment, self._group = sources, environment, group

    async def start(self) -> Link:
        try:
            with anyio.CancelScope(shield=True):
                link = await self._spawn()
        except (OSError, anyio.BrokenResourceError) as error:
            raise WorkerUnavailable(f"A worker can't start: {error!r}") from error
        return await until_ready(link)

    async def _spawn(self) -> ProcessLink:
        near, far = socket.socketpair()
        with far, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(near)
            # -P keeps the current folder, which a model may write to, off the import path.
            process = await anyio.open_process(
                kept(sys.executable, "-P", "-u", "-m", "outlay_workers", str(far.fileno())),
                stderr=subprocess.STDOUT,
                env=self._environment,
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
            assert process.stdin
            await process.stdin.send(msgspec.json.encode([list(map(str, sys.path)), self._sources]))
            await process.stdin.aclose()
            on_failure.pop_all()
        return ProcessLink(process, await stream_over(near), self._group)
