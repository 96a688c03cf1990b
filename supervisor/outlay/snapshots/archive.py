"""Where snapshots are stored, beside a journal that is a file. Each workspace has a folder:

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
from outlay_workers.files.credentials import is_tenants, outlay_home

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
        self.folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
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

    def copy_from(self, other: "Archive", contents_too: bool) -> None:
        """It may be cut short and done again, and it replaces nothing."""
        files = [other.folder / f"{self.run}.{kind}" for kind in ("keep", "seen", "busy")]
        # A pack goes before its index, which is what makes it known.
        contents = sorted(other.folder.glob("objects/*/*") if contents_too else (), reverse=True)
        for file in filter(Path.is_file, [*contents, *files]):
            copy = self.folder / file.relative_to(other.folder)
            with self.in_use():
                if not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    Path(shutil.copy2(file, self.folder / f"{self.run}.copy")).replace(copy)
                elif file.suffix == ".keep":
                    with copy.open("a") as kept:
                        kept.write(file.read_text())

    def tidy(self) -> None:
        """When the run stops."""
        if not self.busy.exists():
            self.seen.unlink(missing_ok=True)
        if sum(self._unpacked.values()) > _WORTH_PACKING:
            self.contents.pack(self._unpacked)


class Snapshots:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, they are temporary."""
        self._folder = folder
        self._among_workspaces: str | None = None
        self._closing = contextlib.ExitStack()

    def share(self, name: str) -> None:
        """For a journal of several machines. All that they share is the tenants' workspaces."""
        self._folder = outlay_home().resolve() / f"{name}-snapshots"
        self._among_workspaces = f".{name}-snapshots"

    def of(self, workspace: str, run: str) -> Archive:
        if not self._folder:
            temporary = tempfile.TemporaryDirectory(prefix="outlay-", ignore_cleanup_errors=True)
            self._folder = Path(self._closing.enter_context(temporary)).resolve()
        name = hashlib.blake2b(os.fsencode(workspace), digest_size=8).hexdigest()
        if self._among_workspaces and is_tenants(Path(workspace)):
            return Archive(Path(workspace).with_name(self._among_workspaces) / name, run)
        return Archive(self._folder / name, run)

    def folders(self, workspaces: Iterable[str] = ()) -> list[Path]:
        """Every workspace's folder that is kept here, or near these."""
        places = {self.of(workspace, "").folder.parent for workspace in workspaces}
        return [each for place in places | {self._folder} if place for each in place.glob("*")]

    def close(self) -> None:
        self._closing.close()


async def prune(folders: list[Path], list_runs: Callable[[], Awaitable[Collection[str]]]) -> None:
    """Free what no run needs, except in the workspaces where one is at work."""
    for folder in folders:
        with contextlib.suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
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
