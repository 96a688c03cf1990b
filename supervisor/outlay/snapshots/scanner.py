"""Snapshots a workspace: finds what differs from last time, and stores any new content.

A scan is either `by_run` or not. What the run has made stays free for it to change. What anyone
else has made or changed is judged afresh, so a command can't talk its way into anything.
"""

import contextlib
import os
import stat
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from outlay.events import Change, Version
from outlay.snapshots import caches, versions
from outlay.snapshots.borrowing import can_borrow, secured
from outlay.snapshots.care import Care, Carer
from outlay.snapshots.contents import Contents
from outlay.snapshots.shields import Shielding
from outlay.state.changed_files import is_opaque, same_substance
from outlay_protocol.errors import OutlayError
from outlay_protocol.messages import Shields
from outlay_workers.files.beneath import FOLDER, folder_at
from outlay_workers.files.credentials import is_private_key, is_secret_file, starts_as_a_key
from outlay_workers.files.git import Repository
from outlay_workers.files.ignores import Ignores

MOST_ENTRIES, MOST_BYTES = 500_000, 4 * 2**30
_DEEPEST = 200
_NOT_SEARCHED = ("node_modules", "site-packages", "__pycache__", ".git")
_TICK, _COARSE_TICK = 20 * 10**6, 2 * 10**9
"""In nanoseconds. A file may change again within a tick, and keep its times."""


class TooLarge(OutlayError):
    pass


@dataclass(slots=True)
class _Folder:
    care: Care
    inherited: Ignores
    ignores: Ignores | None = None
    stamp: int = 0
    stamps: dict[str, int] = field(default_factory=dict)
    """Of each entry, as last seen. Zero means that it must be looked at."""
    subfolders: set[str] = field(default_factory=set)


class Scanner:
    def __init__(self, carer: Carer, contents: Contents, *, limited: bool) -> None:
        """One that is `limited` raises `TooLarge` rather than store too much."""
        self._limited = limited
        self._carer, self._contents, self._root = carer, contents, carer.root
        self.kept: dict[str, Version] = {}
        self.left: dict[str, Care] = {}
        """What is not snapshotted."""
        self._folders = {"": _Folder(Care.KEPT, Ignores.above(self._root, self._root))}
        self._repository = None if carer.for_tenant else Repository.around(self._root)
        self._shielded_inodes: dict[tuple[int, int], Care] = {}
        self._secret_inodes: set[int] = set()
        self._strays: set[str] = set()
        """On record, but not met by a walk: gone, or put by a file tool where no walk goes."""
        self._environments: dict[str, Version] = {}
        self._shielding = Shielding(carer, self._repository)

    def assume(self, known: Mapping[str, Version | None]) -> None:
        """These are on record as the run's own, so the next scan starts from them."""
        for path, version in known.items():
            if is_opaque(version):
                continue
            parent, _, name = path.rpartition("/")
            if (folder := self._folders.get(parent)) and folder.care is Care.KEPT:
                folder.stamps[name] = folder.stamp = 0
            if version:
                self.kept[path] = version
                self._strays.add(path)
            else:
                self.kept.pop(path, None)

    def scan(self, *, by_run: bool) -> list[Change]:
        self._by_run, self._now, self._entries, self._bytes = by_run, time.time_ns(), 0, 0
        self._changes: list[Change] = []
        self._unread: dict[str, list[tuple[str, os.stat_result]]] = defaultdict(list)
        with folder_at(self._root, "") as top:
            self._visit("", top)
        # Only now, so that a workspace that is too large is given up before much is stored.
        for parent, files in self._unread.items():
            with contextlib.suppress(OSError), folder_at(self._root, parent) as folder:
                for name, status in files:
                    self._read(parent, folder, name, status)
        self._strays &= self.kept.keys()
        for path in sorted(self._strays):
            self._read_stray(path)
        if not by_run:
            return self._changes
        return [secured(change, self._repository, self._contents) for change in self._changes]

    @property
    def shields(self) -> Shields:
        return self._shielding.around(self.left)

    def _visit(self, path: str, descriptor: int) -> None:
        folder, prefix = self._folders[path], f"{path}/" if path else ""
        stamp = self._stamp(os.fstat(descriptor))
        if not stamp or stamp != folder.stamp:
            self._list(folder, prefix, descriptor)
            folder.stamp = stamp
        if folder.care is Care.KEPT:
            for name, known in list(folder.stamps.items()):
                try:
                    status = os.lstat(name, dir_fd=descriptor)
                except OSError:
                    self._forget(folder, prefix, name)
                    continue
                if status.st_ctime_ns + status.st_mtime_ns + status.st_size != known:
                    self._update(folder, prefix, name, status)
        for name in sorted(folder.subfolders):
            self._enter(prefix + name, name, descriptor)

    def _enter(self, path: str, name: str, parent: int) -> None:
        try:
            descriptor = os.open(name, FOLDER, dir_fd=parent)
        except OSError:  # What can't be seen counts as gone, so that it is put back if it is.
            self._empty(path)
            return
        try:
            self._visit(path, descriptor)
        finally:
            os.close(descriptor)

    def _list(self, folder: _Folder, prefix: str, descriptor: int) -> None:
        with os.scandir(descriptor) as listing:
            entries = {entry.name: entry for entry in listing}
            for name in folder.stamps.keys() - entries.keys():
                self._forget(folder, prefix, name)
            for name in sorted(entries.keys() - folder.stamps.keys()):
                if folder.care is Care.KEPT or (self._by_run and folder.care is Care.CACHE):
                    folder.stamps[name] = 0
                else:
                    self._look_for_secrets(folder, prefix, entries[name])
        if folder.care is Care.KEPT and not folder.ignores:
            place = self._carer.place(prefix).rstrip("/")
            folder.ignores = folder.inherited.inside(place, entries)

    def _look_for_secrets(self, folder: _Folder, prefix: str, entry: os.DirEntry[str]) -> None:
        """In a folder that isn't snapshotted, and that a command can still read."""
        carer, path, is_dir = self._carer, prefix + entry.name, entry.is_dir(follow_symlinks=False)
        folder.stamps[entry.name], care = 0, carer.by_rule(path, is_folder=is_dir)
        is_special = not (is_dir or entry.is_symlink() or entry.is_file())
        is_key = folder.care is Care.READ_ONLY and is_private_key(carer.place(path))
        is_secret = is_special or is_key or carer.is_secret(path, is_folder=is_dir)
        if is_secret and care is not Care.HIDDEN:
            care = carer.of_secret(path)
        if entry.name == ".git" and folder.care is Care.CACHE:  # Nothing rebuilds a repository.
            self.left[prefix[:-1]] = Care.READ_ONLY
        if care and care is not folder.care and not entry.is_symlink():
            self.left[path] = care
        if is_dir:
            self._add_folder(folder, path, care or folder.care)

    def _update(self, folder: _Folder, prefix: str, name: str, status: os.stat_result) -> None:
        path, is_dir = prefix + name, stat.S_ISDIR(status.st_mode)
        folder.stamps[name] = self._stamp(status)
        self._strays.discard(path)
        care = self._care_of(folder, path, status)
        if not (is_dir and path in self._folders and self._folders[path].care is care):
            self._remove_folder(folder, path)
            if is_dir:
                self._add_folder(folder, path, care)
        if care is not Care.KEPT:
            if (
                self._by_run
                and path not in self.left
                and caches.is_environment(self._carer.place(path))
            ):
                self._environments[path] = Version(status.st_mode, kept=False)
                self._changes.append(Change(path, None, self._environments[path]))
            self._leave(path, care, status)
            return
        self.left.pop(path, None)
        self._count(status.st_size)
        if is_dir:
            self._record(path, Version(status.st_mode))
        else:
            self._unread[prefix[:-1]].append((name, status))

    def _care_of(self, folder: _Folder, path: str, status: os.stat_result) -> Care:
        carer, mode = self._carer, status.st_mode
        assert folder.ignores
        if path.count("/") >= _DEEPEST:
            return Care.CACHE if self._by_run else Care.READ_ONLY
        if self._by_run:
            moved = self._shielded_inodes.get((status.st_ino, status.st_mtime_ns))
            if care := moved or (Care.KEPT if path in self.kept else self.left.get(path)):
                return care
            return carer.of_made(path, status, folder.ignores)
        if stat.S_ISLNK(mode) or status.st_nlink > 1:
            self._note_if_secret(path)
        ruled = None if stat.S_ISLNK(mode) else carer.by_rule(path, is_folder=stat.S_ISDIR(mode))
        if path in self.kept and not ruled:  # Whether a file is still the same shows as it is read.
            return Care.KEPT
        if stat.S_ISDIR(mode) and path in self.left and path in self._folders:
            return self.left[path]
        care = carer.of_found(path, status, folder.ignores)
        if path.rpartition("/")[2] == ".git" and (repository := folder.ignores.repository):
            care = Care.HIDDEN if carer.hides_history(repository.files) else care
        if care is Care.KEPT and not (stat.S_ISLNK(mode) or os.access(carer.place(path), os.R_OK)):
            return Care.HIDDEN if ruled is Care.HIDDEN else Care.READ_ONLY
        return care if care is Care.HIDDEN else ruled or care

    def _note_if_secret(self, path: str) -> None:
        """A secret is one under its other names too."""
        with contextlib.suppress(OSError):
            if is_secret_file(place := self._carer.place(path)):
                self._secret_inodes.add(os.stat(place).st_ino)  # noqa: PTH116

    def _read(self, parent: str, descriptor: int, name: str, status: os.stat_result) -> None:
        carer, folder, path = self._carer, self._folders[parent], f"{parent}/{name}".lstrip("/")
        assert folder.ignores
        try:
            version, content = versions.read(descriptor, name)
        except OSError:
            self._forget(folder, path.removesuffix(name), name)
            return
        known, linked = self.kept.get(path), (status.st_ino, status.st_mtime_ns)
        if not self._by_run and status.st_nlink > 1 and linked in self._shielded_inodes:
            self._leave(path, self._shielded_inodes[linked], status)
            return
        if same_substance(known, version):
            self._record(path, msgspec.structs.replace(known or version, mode=version.mode))
            return
        repository, place = folder.ignores.repository, carer.place(path)
        committed = bool(repository and repository.content_id(place) == version.id)
        by_name = carer.is_secret(path, is_folder=False) or status.st_ino in self._secret_inodes
        looks_secret = by_name or starts_as_a_key(content or b"")
        if looks_secret and repository and not (self._by_run or carer.for_tenant):
            committed = repository.committed_id(place) == version.id  # To stage it may be a slip.
        public = committed or stat.S_ISLNK(version.mode) or (self._by_run and known and known.kept)
        secret, holds_key = looks_secret and not public, carer.holds_key(content or b"")
        if not self._by_run:
            care = carer.of_found(path, status, folder.ignores) if known else Care.KEPT
            care = Care.READ_ONLY if holds_key else care  # The key is masked wherever it is shown.
            if (care := carer.of_secret(path) if secret else care) is not Care.KEPT:
                self._leave(path, care, status)
                return
        borrowed = committed and not self._by_run and can_borrow(self._repository, version.id)
        if secret or holds_key:
            version = msgspec.structs.replace(version, kept=False)
        elif content is not None and not borrowed:
            self._contents.put(content)
        self._record(path, version)

    def _read_stray(self, path: str) -> None:
        parent, _, name = path.rpartition("/")
        try:
            with folder_at(self._root, parent) as folder:
                version, content = versions.read(folder, name)
        except OSError:
            self._record(path, None)
            return
        if content is not None and not same_substance(self.kept[path], version):
            if starts_as_a_key(content) or self._carer.holds_key(content):
                version = msgspec.structs.replace(version, kept=False)
            else:
                self._contents.put(content)
        self._record(path, version)

    def _record(self, path: str, version: Version | None) -> None:
        if (before := self.kept.pop(path, None)) != version:
            self._changes.append(Change(path, before, version))
        if version:
            self.kept[path] = version

    def _leave(self, path: str, care: Care, status: os.stat_result) -> None:
        self._record(path, None)
        self.left[path] = care
        if care is not Care.CACHE:  # It stays so if a command outside the sandbox moves it.
            self._shielded_inodes[status.st_ino, status.st_mtime_ns] = care

    def _add_folder(self, parent: _Folder, path: str, care: Care) -> None:
        name = path.rpartition("/")[2]
        skipped = name == ".git" or (name in _NOT_SEARCHED and not self._carer.has_denials)
        if care is Care.KEPT or not (skipped or care is Care.HIDDEN or path.count("/") >= _DEEPEST):
            self._folders[path] = _Folder(care, parent.ignores or parent.inherited)
            parent.subfolders.add(name)

    def _remove_folder(self, parent: _Folder, path: str) -> None:
        if path in self._folders:
            self._empty(path)
            del self._folders[path]
            parent.subfolders.remove(path.rpartition("/")[2])

    def _empty(self, path: str) -> None:
        folder = self._folders[path]
        for name in list(folder.stamps):
            self._forget(folder, f"{path}/", name)

    def _forget(self, folder: _Folder, prefix: str, name: str) -> None:
        self._remove_folder(folder, prefix + name)
        if folder.care is Care.KEPT:
            self._record(prefix + name, None)
        if made := self._environments.pop(prefix + name, None):
            self._changes.append(Change(prefix + name, made, None))
        self.left.pop(prefix + name, None)
        del folder.stamps[name]
        folder.stamp = 0

    def _stamp(self, status: os.stat_result) -> int:
        changed = status.st_ctime_ns
        settled = self._now - changed > (_TICK if changed % 10**9 else _COARSE_TICK)
        return settled * (changed + status.st_mtime_ns + status.st_size)

    def _count(self, size: int) -> None:
        self._entries += 1
        self._bytes += size
        too_large = self._entries > MOST_ENTRIES or self._bytes > MOST_BYTES
        if too_large and self._limited and not self._by_run:
            limit = f"{MOST_ENTRIES:,} files or {MOST_BYTES >> 30} GB"
            raise TooLarge(f"The workspace has more than {limit}, ignored ones aside.")
