"""Opens and replaces files whose paths have been resolved, even as others change them."""

import contextlib
import errno
import fcntl
import fnmatch
import os
import stat
import time
from io import BufferedReader
from pathlib import Path

from outlay_protocol.messages import FileChange
from outlay_workers.builtins.workspace import Workspace, explained
from outlay_workers.contract import Forbidden, Stale, ToolError
from outlay_workers.files.beneath import FILE, folder_at
from outlay_workers.files.credentials import starts_as_a_key

LARGEST_FILE = 4 * 2**20
"""The most bytes in a file that is changed. Both of its versions go to the supervisor."""
_DRAFT, _LONGEST_WAIT = ".outlay-{}.tmp", 5.0


class Unsupported(ToolError):
    error_type = "unsupported_file"


def check_size(name: str, size: int) -> None:
    if size > LARGEST_FILE:
        raise Unsupported(f"{name} passes {LARGEST_FILE >> 20} MB, the limit for changing a file.")


def open_file(workspace: Workspace, place: Path) -> BufferedReader:
    name = workspace.name(place)
    with _parent(workspace.root, place) as folder:
        # Before opening, which a FIFO would block and a device might act on.
        mode = os.stat(place.name, dir_fd=folder, follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode):
            raise Unsupported(f"{name} is a folder.", hint="Name a file in it.")
        if not stat.S_ISREG(mode):
            raise Unsupported(f"{name} is not a regular file.")
        file = os.fdopen(os.open(place.name, FILE, dir_fd=folder), "rb")
    if starts_as_a_key(file.peek()) and not workspace.is_committed(place):
        file.close()
        raise Forbidden(f"{name} is a private key, so tools don't read or change it.")
    return file


def current_bytes(workspace: Workspace, place: Path) -> bytes | None:
    """None if there is no such file."""
    try:
        with open_file(workspace, place) as file:
            content = file.read(LARGEST_FILE + 1)
    except FileNotFoundError:
        return None
    check_size(workspace.name(place), len(content))
    return content


def apply_change(workspace: Workspace, change: FileChange) -> None:
    """Make exactly this change, or raise a `ToolError` and make none."""
    assert change.after is not None
    with explained(change.path):
        place = workspace.locate(change.path, writing=True)
        stale = Stale(f"{change.path} was changed by someone else in the meantime.")
        if workspace.name(place) != change.path:
            raise stale
        if current_bytes(workspace, place) != change.before:
            raise stale
        with _parent(workspace.root, place, create=True) as parent:
            # The folder is locked, since the file may not exist yet and is about to be replaced.
            _lock(parent)
            if current_bytes(workspace, place) != change.before:
                raise stale
            if change.after != change.before:
                _replace(parent, place.name, change.after)


def write_bytes(place: Path, content: bytes) -> None:
    """Create or replace a file atomically, keeping its mode."""
    place.parent.mkdir(parents=True, exist_ok=True)
    with _parent(place.parent, place) as parent:
        _lock(parent)
        _replace(parent, place.name, content)


def _lock(folder: int) -> None:
    """A holder that takes this long is frozen. Without its draft, it can't write when it wakes."""
    give_up = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < give_up:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    for name in fnmatch.filter(os.listdir(folder), _DRAFT.format("*")):
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=folder)
    return None


def _parent(
    root: Path, place: Path, *, create: bool = False
) -> contextlib.AbstractContextManager[int]:
    if place == root:
        raise Unsupported("That is the workspace's folder.", hint="Name a file in it.")
    return folder_at(root, "/".join(place.relative_to(root).parts[:-1]), create=create)


def _replace(folder: int, name: str, content: bytes) -> None:
    try:
        old = os.stat(name, dir_fd=folder)
    except FileNotFoundError:
        old = None
    # Renaming asks only the folder's permission.
    if old and not (old.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
        raise PermissionError(errno.EACCES, "the file is read-only")
    draft = _DRAFT.format(os.urandom(6).hex())
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(draft, flags, 0o600 if old else 0o666, dir_fd=folder), "wb") as file:
            file.write(content)
            file.flush()
            if old:
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            os.fsync(file.fileno())
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
