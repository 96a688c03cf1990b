"""Reads a git repository. It runs no git, whose settings there could name any program."""

import bisect
import contextlib
import functools
import os
import ssl
from pathlib import Path
from typing import Any, Self

from outlay_workers.files.credentials import is_tenants

_LONGEST_POINTER = 4096


@functools.cache
def libgit() -> Any:
    """pygit2, loaded late. Its import fails unless there is a folder to call trusted."""
    with contextlib.ExitStack() as restoring:
        if (trusted := ssl.get_default_verify_paths()).cafile is trusted.capath is None:
            name = trusted.openssl_capath_env
            restoring.callback(
                os.environ.update, {name: os.environ.get(name, trusted.openssl_capath)}
            )
            os.environ[name] = str(Path(__file__).parent)
        import pygit2
    return pygit2


class Repository:
    """Its methods take absolute paths."""

    def __init__(self, top: Path) -> None:
        self.top, self._prefix = top, f"{top}/".replace("//", "/")
        self.own_folder = _pointed_at(top / ".git", "gitdir:") or top / ".git"
        self.common_folder = _pointed_at(self.own_folder / "commondir") or self.own_folder
        """The one that a worktree shares with the others."""

    @classmethod
    def around(cls, folder: Path) -> Self | None:
        for top in (folder, *folder.parents):
            if os.path.lexists(top / ".git"):
                return cls(top)
            if is_tenants(top):  # Any further up is the server's.
                break
        return None

    @property
    def is_genuine(self) -> bool:
        """A `.git` file could point at any repository on the disk, so that one must point back."""
        own, mark = self.own_folder, self.top / ".git"
        is_submodule = any(own.is_relative_to(top / ".git/modules") for top in self.top.parents)
        if _pointed_at(own / "gitdir") == mark:
            return own.parents[1] == self.common_folder
        return own == self.common_folder and (is_submodule or own == mark) and not own.is_symlink()

    def committed_id(self, path: str) -> str | None:
        flags = libgit().enums.RepositoryOpenFlag
        with contextlib.suppress(KeyError, OSError, ValueError, libgit().GitError):
            opened = libgit().Repository(str(self.own_folder), flags.NO_SEARCH | flags.BARE)
            return str(opened.head.peel().tree[path.removeprefix(self._prefix)].id)
        return None

    def content_id(self, path: str) -> str | None:
        """That of the file as it was last staged or committed. None if it isn't tracked."""
        try:
            return str(self._index[path.removeprefix(self._prefix)].id) if self._index else None
        except KeyError:
            return None

    def is_only_staged(self, path: str) -> bool:
        return bool(staged := self.content_id(path)) and staged != self.committed_id(path)

    def tracks(self, path: str) -> bool:
        """The file, or anything in the folder."""
        if self.content_id(path):
            return True
        index, inside = self._index, os.fsencode(f"{path}/".removeprefix(self._prefix))

        def name_at(place: int) -> bytes:
            return os.fsencode(index[place].path) if place < len(index) else b""

        first = bisect.bisect_left(range(len(index)), inside, key=name_at)
        return first < len(index) and name_at(first).startswith(inside)

    def files(self) -> list[str]:
        return [self._prefix + entry.path for entry in self._index]

    def has_content(self, content_id: str) -> bool:
        return bool(self._objects is not None and self._objects.exists(content_id))

    def content(self, content_id: str) -> bytes | None:
        with contextlib.suppress(KeyError, OSError, libgit().GitError):
            return None if self._objects is None else bytes(self._objects.read(content_id)[1])
        return None

    @functools.cached_property
    def _index(self) -> Any:
        with contextlib.suppress(OSError, ValueError, libgit().GitError):
            if (file := self.own_folder / "index").is_file():
                return libgit().Index(file)
        return ()

    @functools.cached_property
    def _objects(self) -> Any:
        with contextlib.suppress(OSError, ValueError, libgit().GitError):
            return libgit().Odb(str(self.common_folder / "objects"))
        return None


def _pointed_at(file: Path, lead: str = "") -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if file.is_file() and file.stat().st_size < _LONGEST_POINTER:
            target = os.fsdecode(file.read_bytes()).removeprefix(lead).strip()
            return Path(os.path.realpath(file.parent / target))
    return None
