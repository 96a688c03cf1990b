"""Writes out a stored file, or a run's patch.

Git's library holds the interpreter's lock while it works, and several copies of each content. So
large ones are left to a process of their own, which is this module run as a program.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import anyio
import anyio.to_thread

from outlay.errors import JournalError
from outlay.events import Version
from outlay.snapshots.contents import Contents
from outlay.snapshots.diffs import patches
from outlay.state.changed_files import Spans
from outlay_protocol.text import one_line

_LARGE = 2**20


@dataclass(frozen=True)
class Export:
    objects: Path
    in_events: Mapping[str, bytes]
    subject: Version | Spans
    binary: bool = True
    """A patch has the contents of binary files too."""

    @property
    def is_large(self) -> bool:
        if isinstance(self.subject, Version):
            return self.subject.size > _LARGE
        spans = (span for each in self.subject.values() for span in each)
        sides = (side for span in spans for side in (span.before, span.after))
        return sum(side.size for side in sides if side and side.kept) > _LARGE

    async def write(self, file: BinaryIO) -> None:
        if not self.is_large:
            return await anyio.to_thread.run_sync(self._write, file)
        try:
            # -P keeps the current folder, which a model may write to, off the import path.
            await anyio.run_process(
                [sys.executable, "-P", "-m", __name__],
                input=await anyio.to_thread.run_sync(pickle.dumps, self),
                stdout=file,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            )
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").strip().rpartition("\n")[2] or str(error)
            raise JournalError(f"A snapshot can't be read ({one_line(cause, 500)}).") from error

    def _write(self, file: BinaryIO) -> None:
        contents = Contents(self.objects)

        def read(name: str) -> bytes:
            return self.in_events[name] if name in self.in_events else contents.get(name)

        if isinstance(self.subject, Version):
            file.write(read(self.subject.id))
        else:
            file.writelines(patches(self.subject, read, binary=self.binary))
        file.flush()


if __name__ == "__main__":
    pickle.load(sys.stdin.buffer)._write(sys.stdout.buffer)
