"""Files' contents, each stored once, in one of git's object stores."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outlay.errors import JournalError
from outlay_workers.files.git import libgit


class Contents:
    def __init__(self, folder: Path) -> None:
        self._folder, self._packs = folder, folder / "pack"

    def put(self, content: bytes, *, durable: bool = False) -> None:
        self._packs.mkdir(parents=True, exist_ok=True)
        with self._explained():
            name = str(self._objects.write(libgit().enums.ObjectType.BLOB, content))
        # It has no file of its own if it was packed already.
        with contextlib.suppress(FileNotFoundError):
            if durable:
                with self._loose(name).open("rb") as file:
                    os.fsync(file.fileno())

    def has(self, content_id: str) -> bool:
        return self._packs.exists() and bool(self._objects.exists(content_id))

    def get(self, content_id: str) -> bytes:
        with self._explained():
            return bytes(self._objects.read(content_id)[1])

    def pack(self, ids: Collection[str], into: Path | None = None) -> None:
        """Store these together, where the versions of a file take little more room than one."""
        with self._explained():
            (repository := libgit().Repository()).set_odb(self._objects)
            builder = libgit().PackBuilder(repository)
            for content_id in filter(self._objects.exists, ids):
                builder.add(libgit().Oid(hex=content_id))
            builder.write(into or self._packs)
        for content_id in () if into else ids:
            self._loose(content_id).unlink(missing_ok=True)

    def keep_only(self, ids: Collection[str]) -> None:
        """Nobody else may be using the store."""
        for file in self._folder.glob("??/*"):
            if file.parent.name + file.name not in ids:
                file.unlink()
        if not (old := list(self._packs.glob("*"))):
            return
        packed = [content_id for content_id in ids if not self._loose(content_id).exists()]
        # With no room for a new pack, the old ones stay.
        with (
            contextlib.suppress(JournalError, OSError),
            TemporaryDirectory(dir=self._folder) as new,
        ):
            self.pack(packed, into=Path(new))
            moved = {file.replace(self._packs / file.name) for file in Path(new).iterdir()}
            for file in {*old} - moved:
                file.unlink()

    def _loose(self, content_id: str) -> Path:
        return self._folder / content_id[:2] / content_id[2:]

    @functools.cached_property
    def _objects(self) -> Any:
        return libgit().Odb(str(self._folder))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, libgit().GitError) as error:
            raise JournalError(
                f"The snapshots in {self._folder} can't be used ({error!r}): make room, or restore"
                " them from a backup."
            ) from error
