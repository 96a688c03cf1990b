"""What git would ignore, folder by folder."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from outlay_workers.files.git import Repository

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_LARGEST_FILE = 2**20


class Ignores(NamedTuple):
    """As they stand in one folder. Paths are absolute."""

    repository: Repository | None = None
    rules: tuple[tuple[str, "GitIgnoreSpec"], ...] = ()
    """Each ignore file with the folder that it governs, the nearest first."""
    everything: bool = False
    """The folder is itself ignored."""

    @classmethod
    def above(cls, start: Path, root: Path) -> "Ignores":
        """Those that `start` inherits. Whoever names an ignored folder wants to see into it."""
        repository = Repository.around(start)
        top, ignores = repository.top if repository else root, cls(repository)
        for folder in reversed(start.parents):
            if folder.is_relative_to(top):
                ignores = ignores.inside(str(folder), {".git", ".gitignore"})
        return cls(ignores.repository) if ignores.matches(str(start), is_folder=True) else ignores

    def inside(self, folder: str, names: Collection[str]) -> "Ignores":
        """Those in a subfolder, which holds these names."""
        repository, rules, files = self.repository, self.rules, []
        everything = self.matches(folder, is_folder=True)
        if ".git" in names and os.path.lexists(f"{folder}/.git"):
            repository = Repository(Path(folder))
            files += [repository.common_folder / "info/exclude"] * repository.is_genuine
        if ".gitignore" in names:
            files.append(Path(folder, ".gitignore"))
        for text in filter(None, map(_read, files)):
            rules = ((folder.rstrip("/"), compile_globs(text.split("\n"))), *rules)
        return Ignores(repository, rules, everything)

    def leaves_out(self, path: str, *, is_folder: bool) -> bool:
        """What git tracks is never ignored."""
        return self.matches(path, is_folder=is_folder) and not self.tracks(path)

    def tracks(self, path: str) -> bool:
        return bool(self.repository and self.repository.tracks(path))

    def matches(self, path: str, *, is_folder: bool) -> bool:
        for folder, spec in () if self.everything else self.rules:
            name = path[len(folder) + 1 :] + "/" * is_folder
            if (ignored := spec.check_file(name).include) is not None:
                return ignored
        return self.everything


def compile_globs(patterns: Iterable[str]) -> "GitIgnoreSpec":
    # Only now, so that a process that never lists a folder stays small.
    from pathspec import GitIgnoreSpec

    valid: list[Any] = []
    for pattern in patterns:
        # Git passes over a malformed pattern too.
        with contextlib.suppress(ValueError, re.error):
            valid += GitIgnoreSpec.from_lines([pattern], backend="simple").patterns
    return GitIgnoreSpec(valid, backend="simple")


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        # Never through a link, which could lead to someone else's file.
        if file.is_file() and file.resolve() == file:
            with file.open("rb") as opened:
                return opened.read(_LARGEST_FILE).decode("utf-8-sig", errors="surrogateescape")
    return ""
