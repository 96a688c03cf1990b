"""Puts back all that a run changed, or nothing."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from outlay.errors import InTheWay
from outlay.events import Version
from outlay.snapshots.caches import is_plainly_a_cache
from outlay.snapshots.diffs import Reader
from outlay.snapshots.versions import version_at
from outlay.state.changed_files import (
    Span,
    Spans,
    is_folder,
    is_opaque,
    name_for,
    same_substance,
    shown,
)
from outlay_protocol.errors import OutlayError
from outlay_workers.sandbox.scratch import remove_tree


def undo(root: Path, spans: Spans, read: Reader) -> list[str]:
    """Returns the paths that it restored. Raises `InTheWay`, or another `OutlayError`."""
    try:
        with contextlib.ExitStack() as at_the_end, contextlib.ExitStack() as on_failure:
            job = _Undo(root, spans, on_failure)
            if job.wanted:
                at_the_end.enter_context(mode_kept(root))
                if not os.access(root, os.W_OK):
                    root.chmod(root.stat().st_mode | stat.S_IRWXU)
                # Nothing is destroyed until all is in place: what goes is only moved here.
                aside = Path(tempfile.mkdtemp(prefix=".outlay-undo-", dir=root))
                at_the_end.callback(remove_tree, aside)
                job.carry_out(aside, read)
            job.set_folder_modes()
            on_failure.pop_all()
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise OutlayError(f"Nothing was undone ({where}{error.strerror}).") from error
    return list(job.wanted)


@contextlib.contextmanager
def mode_kept(folder: Path) -> Iterator[None]:
    mode = folder.stat().st_mode
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if folder.stat().st_mode != mode:
                folder.chmod(mode)


def already_undone(root: Path, spans: Spans) -> Iterator[str]:
    for path, (first, *_) in spans.items():
        with contextlib.suppress(OSError):
            if _is_restored(first, version_at(root, path)):
                yield path


class _Undo:
    def __init__(self, root: Path, spans: Spans, on_failure: contextlib.ExitStack) -> None:
        self._root, self._on_failure = root, on_failure
        self._found: dict[str, Version | None] = {}
        self._folder_modes: dict[str, int] = {}
        self.wanted: dict[str, Version | None] = {}
        obstacles: dict[str, str] = {}
        folders_first = sorted(spans, key=lambda path: path.split("/"))
        for path in folders_first:
            if why := self._plan(path, spans[path]):
                obstacles[name_for(path)] = why
        for path in reversed(list(self.wanted)):
            whole = is_opaque(spans[path][0].after)
            if why := (not whole and self._check_folder(path)) or self._check_parents(path):
                obstacles[name_for(path)] = why
        if obstacles:
            raise InTheWay(obstacles)

    def carry_out(self, aside: Path, read: Reader) -> None:
        drafts = {path: aside / str(number) for number, path in enumerate(self.wanted)}
        for path, version in self.wanted.items():
            if version and not is_folder(version):
                self._draft(drafts[path], path, version, read)
        for path, version in reversed(self.wanted.items()):
            if self._found[path] and not (is_folder(version) and is_folder(self._found[path])):
                self._move(self._root / path, drafts[path].with_suffix(".old"))
        for path, version in self.wanted.items():
            place = self._root / path
            if is_folder(version):
                self._make_folders(place)
            elif version:
                self._make_folders(place.parent)
                self._move(drafts[path], place)

    def set_folder_modes(self) -> None:
        for path, mode in sorted(self._folder_modes.items(), reverse=True):
            if is_folder(version_at(self._root, path)):
                (self._root / path).chmod(stat.S_IMODE(mode))

    def _plan(self, path: str, spans: list[Span]) -> str | None:
        """Returns what is in the way, if anything."""
        first, found = spans[0], version_at(self._root, path)
        self._found[path], before = found, first.before
        if found and is_folder(found):
            self._open_up(path, found.mode)
        if _is_restored(first, found):
            return None
        if len(spans) > 1:
            return "something else changed it too, during the run"
        if not (first.left(found) or same_substance(before, found)):
            return "it has been changed since"
        if before and not before.kept:
            return "no copy of it was stored"
        if before and found and not first.changes_mode:
            before = Version(found.mode, before.id)
        if before and is_folder(before):
            self._folder_modes[path] = before.mode
        self.wanted[path] = before
        return None

    def _check_folder(self, path: str) -> str | None:
        """One that the run made stays, if someone has put a file in it."""
        if not is_folder(self._found[path]) or is_folder(self.wanted[path]):
            return None
        names = (entry.name for entry in (self._root / path).iterdir())
        if all(f"{path}/{name}" in self.wanted or is_plainly_a_cache(name) for name in names):
            return None
        if self.wanted[path]:
            return "it is now a folder, with files that aren't the run's"
        if ".git" in path.split("/"):  # To take away a part would break it.
            return "the repository has been used since"
        del self.wanted[path]
        return None

    def _check_parents(self, path: str) -> str | None:
        for parent in map(str, Path(path).parents[:-1]) if self.wanted.get(path) else ():
            there = self.wanted[parent] if parent in self.wanted else version_at(self._root, parent)
            if there and not is_folder(there):
                return f"{shown(parent)} is no longer a folder"
        parent = path.rpartition("/")[0]
        if parent and (folder := version_at(self._root, parent)) and is_folder(folder):
            with contextlib.suppress(PermissionError):  # Its group may be allowed to write.
                self._open_up(parent, folder.mode)
        return None

    def _open_up(self, path: str, mode: int) -> None:
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            (self._root / path).chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
            self._on_failure.callback((self._root / path).chmod, stat.S_IMODE(mode))
            self._folder_modes.setdefault(path, mode)

    def _draft(self, draft: Path, path: str, version: Version, read: Reader) -> None:
        if stat.S_ISLNK(version.mode):
            draft.symlink_to(os.fsdecode(read(version.id)))
            return
        with draft.open("wb") as file:
            file.write(read(version.id))
            with contextlib.suppress(OSError):
                owner = (self._root / path if self._found[path] else self._root).lstat()
                os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        draft.chmod(stat.S_IMODE(version.mode))

    def _make_folders(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folders(folder.parent)
            folder.mkdir()
            self._on_failure.callback(folder.rmdir)

    def _move(self, source: Path, target: Path) -> None:
        source.rename(target)
        self._on_failure.callback(target.rename, source)


def _is_restored(span: Span, found: Version | None) -> bool:
    same_mode = not (span.before and found and span.changes_mode) or span.before.mode == found.mode
    return same_substance(span.before, found) and same_mode
