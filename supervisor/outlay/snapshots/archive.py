"""Where snapshots are stored, beside the journal. Each workspace has a folder:

objects/      contents, in git's format
RUN.keep      the ids of those that a run's events name
RUN.seen      the workspace as the run last found it, and
RUN.busy      touched while it has a call under way: both for recovery from a crash
turns/        which runs are changing the workspace now
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from pathlib import Path

import anyio.to_thread

from outlay.events import Change
from outlay.snapshots.contents import Contents
from outlay.state.run import RunState

_WORTH_PACKING = 2**18


class Archive:
    """One run's view of its workspace's folder."""

    def __init__(self, folder: Path, run: str) -> None:
        self.folder, self.run, self.contents = folder, run, Contents(folder / "objects")
        self.seen, self.busy = folder / f"{run}.seen", folder / f"{run}.busy"
        self._unpacked: dict[str, int] = {}

    @property
    def state_files(self) -> list[Path]:
        """The journal's, in case it was put in the workspace."""
        journal = str(self.folder.parent).removesuffix("-snapshots")
        return [
            Path(journal + end) for end in ("", "-wal", "-shm", "-spare", "-owners", "-snapshots")
        ]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps `prune` away."""
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        with _locked(self.folder, fcntl.LOCK_SH):
            yield

    def keep(self, changes: Iterable[Change]) -> None:
        """Call this before an event names them."""
        versions = (side for change in changes for side in (change.before, change.after))
        sizes = {each.id: each.size for each in versions if each and each.id and each.kept}
        self._unpacked |= sizes
        with (self.folder / f"{self.run}.keep").open("a") as file:
            file.writelines(f"{content_id}\n" for content_id in sizes)

    def reader(self, state: RunState) -> Callable[[str], bytes]:
        in_events = state.files.contents
        return lambda name: in_events[name] if name in in_events else self.contents.get(name)

    def tidy(self) -> None:
        """When the run stops."""
        if not self.busy.exists():
            self.seen.unlink(missing_ok=True)
        if sum(self._unpacked.values()) > _WORTH_PACKING:
            self.contents.pack(self._unpacked)


class Snapshots:
    def __init__(self, journal: Path | None) -> None:
        """Those of a journal in memory are temporary."""
        self._folder = journal and journal.with_name(f"{journal.name}-snapshots")
        self._closing = contextlib.ExitStack()

    def of(self, workspace: str, run: str) -> Archive:
        if not self._folder:
            temporary = tempfile.TemporaryDirectory(prefix="outlay-", ignore_cleanup_errors=True)
            self._folder = Path(self._closing.enter_context(temporary)).resolve()
        name = hashlib.blake2b(os.fsencode(workspace), digest_size=8).hexdigest()
        return Archive(self._folder / name, run)

    def close(self) -> None:
        self._closing.close()

    async def prune(self, list_runs: Callable[[], Awaitable[Collection[str]]]) -> None:
        """Free what no run needs, except in the workspaces where one is at work."""
        for folder in self._folder.glob("*") if self._folder else ():
            with (
                contextlib.suppress(BlockingIOError),
                _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                await anyio.to_thread.run_sync(_prune, folder, await list_runs())


def _prune(folder: Path, runs: Collection[str]) -> None:
    shutil.rmtree(folder / "turns", ignore_errors=True)
    for file in folder.glob("*.*"):
        if file.stem not in runs:
            file.unlink()
    if any(folder.glob("*.busy")):  # What a crashed run changed is still to be worked out.
        return
    if ids := {line for file in folder.glob("*.keep") for line in file.read_text().split()}:
        Contents(folder / "objects").keep_only(ids)
    else:
        shutil.rmtree(folder / "objects", ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
