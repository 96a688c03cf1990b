"""What is done with each thing in a workspace: a command may change only what can be put back."""

import itertools
import os
import stat
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path

from outlay.snapshots import caches, unguarded
from outlay_protocol.paths import Paths
from outlay_workers.files.credentials import (
    SECRET_FOLDERS,
    is_private_key,
    is_secret_file,
    is_tenants,
)
from outlay_workers.files.ignores import Ignores

LARGEST_FILE = 100 * 2**20
_MOST_IGNORED = 200
"""Each is a mount, and slows every command. Any more are snapshotted as if they weren't ignored."""


class Care(Enum):
    KEPT = "kept"
    """Snapshotted, and so free to change."""
    CACHE = "cache"
    """Free to change, since tools rebuild it."""
    READ_ONLY = "read only"
    HIDDEN = "hidden"


class Carer:
    def __init__(
        self,
        root: Path,
        unreadable: Paths,
        unwritable: Paths,
        exposed: Iterable[Path],
        private: Iterable[Path],
        holds_key: Callable[[bytes], bool],
        *,
        for_programs: bool = False,
    ) -> None:
        """No sandbox guards ignored files from outside programs, so some are kept for those."""
        self.root, self.holds_key, self.for_tenant = root, holds_key, is_tenants(root)
        self._unreadable, self._unwritable = unreadable, unwritable
        self._exposed = tuple(f"{place}/" for place in exposed if root in place.parents)
        self._private = {str(place) for place in private}
        self._ignored: set[str] = set()
        self._kept_though_ignored: set[str] = set()
        self._entries_to_spare = unguarded.MOST_ENTRIES * for_programs
        self._bytes_to_spare = unguarded.MOST_BYTES

    @property
    def has_denials(self) -> bool:
        return bool(self._unreadable or self._unwritable)

    def by_rule(self, path: str, *, is_folder: bool) -> Care | None:
        if self._unreadable.covers(path, is_folder=is_folder):
            return Care.HIDDEN
        return Care.READ_ONLY if self._unwritable.covers(path, is_folder=is_folder) else None

    def of_found(self, path: str, status: os.stat_result, ignores: Ignores) -> Care:
        """For what the run didn't make. A file that is `KEPT` may yet prove to hold a secret."""
        place, is_folder = self.place(path), stat.S_ISDIR(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            return Care.KEPT
        if not (is_folder or stat.S_ISREG(status.st_mode)):  # A socket leads out of the sandbox.
            return self.of_secret(path)
        if self.is_secret(path, is_folder=is_folder) and (is_folder or not ignores.tracks(place)):
            return self.of_secret(path)
        if place.endswith("/.git") and not self.for_tenant:  # A tenant has no other way to commit.
            return Care.READ_ONLY
        if status.st_size > LARGEST_FILE:
            return Care.READ_ONLY
        if ignores.tracks(place) or self.is_exposed(path):
            return Care.KEPT
        if is_folder and caches.is_environment(place):
            return Care.READ_ONLY  # It takes the network to rebuild.
        if caches.is_cache(place, ignores, is_folder=is_folder):
            return Care.CACHE
        if is_folder and caches.is_named_like_output(place):
            self._kept_though_ignored.add(f"{path}/")  # A build may need to write there.
        if f"{path}/".startswith(tuple(self._kept_though_ignored)):
            return Care.KEPT
        if len(self._ignored) < _MOST_IGNORED and ignores.matches(place, is_folder=is_folder):
            if path in self._ignored or not self._can_spare(place):
                self._ignored.add(path)
            elif is_folder:
                self._kept_though_ignored.add(f"{path}/")
        if path not in self._ignored:
            return Care.KEPT
        return self.of_secret(path) if is_private_key(place) else Care.READ_ONLY

    def _can_spare(self, place: str) -> bool:
        if not self._entries_to_spare or is_private_key(place):
            return False
        found = itertools.islice(unguarded.entries_at(place), self._entries_to_spare + 1)
        sizes = [status.st_size for status in found]
        if fits := len(sizes) <= self._entries_to_spare and sum(sizes) <= self._bytes_to_spare:
            self._entries_to_spare -= len(sizes)
            self._bytes_to_spare -= sum(sizes)
        return fits

    def of_made(self, path: str, status: os.stat_result, ignores: Ignores) -> Care:
        place, is_folder = self.place(path), stat.S_ISDIR(status.st_mode)
        if is_folder and caches.is_environment(place):
            return Care.CACHE
        return Care.CACHE if caches.is_cache(place, ignores, is_folder=is_folder) else Care.KEPT

    def of_secret(self, path: str) -> Care:
        return Care.READ_ONLY if self.is_exposed(path) else Care.HIDDEN

    def is_secret(self, path: str, *, is_folder: bool) -> bool:
        place = self.place(path)
        named = path.rpartition("/")[2] in SECRET_FOLDERS if is_folder else is_secret_file(place)
        return named or place in self._private

    def is_exposed(self, path: str) -> bool:
        return bool(self._exposed) and f"{self.place(path)}/".startswith(self._exposed)

    def hides_history(self, tracked: Callable[[], Iterable[str]]) -> bool:
        """`git show` would print a tracked file that may not be read."""
        lead = self.place("")
        names = (place.removeprefix(lead) for place in (tracked() if self._unreadable else ()))
        return any(map(self._unreadable.covers, names))

    def place(self, path: str) -> str:
        return f"{self.root}/{path}".replace("//", "/", 1)
