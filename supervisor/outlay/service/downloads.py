"""Sends a tenant's files so that a browser saves them, and never renders them."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack
from typing import BinaryIO
from urllib.parse import quote

import anyio
import anyio.to_thread
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from outlay.service.responses import PRIVATE
from outlay.snapshots.export import Export
from outlay_protocol.errors import OutlayError

_CHUNK = 2**18


class Downloads:
    """Each waits in a temporary file, so that a slow reader holds no memory."""

    def __init__(self) -> None:
        self.replaying = anyio.CapacityLimiter(2)
        """To find a run's files takes its whole state."""
        self._large = anyio.CapacityLimiter(2)
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def ready(self, export: Export, tenant: str) -> BinaryIO:
        async with AsyncExitStack() as places:
            if export.is_large:  # One at a time for each tenant, so that none can take every place.
                await places.enter_async_context(self._turns[tenant])
                await places.enter_async_context(self._large)
            try:
                with ExitStack() as on_failure:
                    await export.write(file := on_failure.enter_context(tempfile.TemporaryFile()))
                    on_failure.pop_all()
            except OSError as error:
                raise OutlayError(f"Can't prepare a download ({error}).") from error
        return file


class Download(StreamingResponse):
    media_type = "application/octet-stream"

    def __init__(self, file: BinaryIO, name: str) -> None:
        """It closes the file."""
        self._file = file
        headers = PRIVATE | {
            "Content-Length": str(file.seek(0, os.SEEK_END)),
            "Content-Disposition": _attachment(name),
            "Content-Security-Policy": "sandbox; default-src 'none'",
        }
        super().__init__(self._chunks(), headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)

    async def _chunks(self) -> AsyncIterator[bytes]:
        self._file.seek(0)
        while chunk := await anyio.to_thread.run_sync(self._file.read, _CHUNK):
            yield chunk


class Patch(Download):
    media_type = "text/plain"


def _attachment(name: str) -> str:
    """With no control character, nor any that reverses text, as one that hides `.exe` would."""
    name = "".join(each if each.isprintable() and each != "\\" else "_" for each in name)
    plain = re.sub(r"[^A-Za-z0-9 ._+()-]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
