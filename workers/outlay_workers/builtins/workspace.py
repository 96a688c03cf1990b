"""Which paths the file tools may touch."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlay_protocol.blobs import blob_id
from outlay_protocol.paths import Paths
from outlay_protocol.text import well_formed
from outlay_workers.contract import (
    Forbidden,
    InvalidArguments,
    NotFound,
    Preview,
    ToolContext,
    ToolError,
)
from outlay_workers.files.credentials import SECRET_FOLDERS, is_secret_file, private_places
from outlay_workers.files.git import Repository

_LONGEST_PATH = 4096
_LARGEST_SECRET = 2**20
_HOW_TO_FIND = (
    'Use another path. Paths start at the top folder, which is ".", and list_files shows them all.'
)


class Workspace:
    def __init__(self, context: ToolContext) -> None:
        self.root, self._seen = context.workspace.resolve(), context.seen
        # In lower case, because on macOS any spelling opens the same file.
        self._private = tuple(
            f"{place}/".lower() for place in private_places() if place.is_relative_to(self.root)
        )
        names = (str(path) for path in self.root.iterdir())
        self._secret_files = {_identity(name) for name in names if is_secret_file(name)} - {None}

    def locate(self, path: str, *, writing: bool = False) -> Path:
        """The absolute path, with links resolved."""
        if "\0" in path or len(path) > _LONGEST_PATH:
            raise InvalidArguments(path="must be a file's path")
        named = self.root / path
        real = Path(os.path.realpath(named))
        if not real.is_relative_to(self.root) or path.startswith("~/"):
            raise Forbidden(f"{path} leads outside the workspace. Paths are relative to it.")
        if (name := self.name(real)) != well_formed(name):
            raise Forbidden(f"{path} leads to a name that is not UTF-8.")
        if self.is_secret(real) or (is_secret_file(str(named)) and not self._is_harmless(real)):
            raise Forbidden(f"{path} may hold secrets, so tools don't read or change it.")
        if writing and ".git" in f"{name}/{path}".lower().split("/"):
            raise Forbidden(f"{path} belongs to git, so tools don't change it.")
        return real

    def name(self, place: Path) -> str:
        return place.relative_to(self.root).as_posix()

    def is_secret(self, place: Path) -> bool:
        parts = self.name(place).lower().split("/")
        has_secret_name = is_secret_file(str(place)) or (
            self._secret_files and _identity(str(place)) in self._secret_files
        )
        return (
            f"{place}/".lower().startswith(self._private)
            or not SECRET_FOLDERS.isdisjoint(parts)
            # A remote's address may hold a token.
            or (".git" in parts and parts[-1] == "config")
            or bool(has_secret_name and not self._is_harmless(place))
        )

    def is_committed(self, place: Path) -> bool:
        """Then it is no secret, unless someone other than this worker has since changed it."""
        with contextlib.suppress(OSError):
            if place.is_file() and place.stat().st_size < _LARGEST_SECRET:
                content, repository = place.read_bytes(), Repository.around(place.parent)
                committed = repository and repository.committed_id(str(place))
                own = self._seen.get(self.name(place)) == version(content)
                return bool(committed) and (own or committed == blob_id(content))
        return False

    def _is_harmless(self, place: Path) -> bool:
        # A folder called .env is a virtualenv.
        return place.is_dir() or self.is_committed(place)


def version(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def spellings(root: Path, pattern: str) -> list[str]:
    """A path or a glob, however a person wrote it, as the tools would name it."""
    place = root / os.path.expanduser(pattern)  # noqa: PTH111
    places = [Path(os.path.normpath(place)), Path(os.path.realpath(place))]
    if names := [each.relative_to(root).as_posix() for each in places if each.is_relative_to(root)]:
        return names
    # As in a .gitignore, a slash may stand for the top of the project.
    return ["." if Paths(map(str, places)).covers(str(root)) else pattern.strip("/")]


def preview_path(context: ToolContext, call: Any) -> Preview:
    with explained(call.path):
        workspace = Workspace(context)
        return Preview(workspace.name(workspace.locate(call.path)))


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns the system's errors into ones that a model can act on."""
    try:
        yield
    except FileNotFoundError as error:
        raise NotFound(f"{path} does not exist.", hint=_HOW_TO_FIND) from error
    except PermissionError as error:
        raise Forbidden(f"{path}: {error.strerror}.") from error
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from error


def _identity(path: str) -> tuple[int, int] | None:
    """Equal for all the names of one file. None for a folder, or for nothing."""
    with contextlib.suppress(OSError):
        if (file := Path(path)).is_file():
            status = file.stat()
            return status.st_dev, status.st_ino
    return None
