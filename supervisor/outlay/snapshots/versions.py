"""Reads what is at a path now."""

import errno
import os
import stat
from pathlib import Path

from outlay.events import Version
from outlay.snapshots.care import LARGEST_FILE
from outlay_protocol.blobs import blob_id
from outlay_workers.files.beneath import FILE, folder_at

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def version_at(root: Path, path: str) -> Version | None:
    """A path that leads through a link has nothing at it."""
    parent, _, name = path.rpartition("/")
    try:
        with folder_at(root, parent) as folder:
            return read(folder, name)[0]
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise


def read(folder: int, name: str) -> tuple[Version, bytes | None]:
    """With its content, if it has any that can be stored."""
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    mode, size = status.st_mode, status.st_size
    if stat.S_ISLNK(mode):
        content = os.readlink(os.fsencode(name), dir_fd=folder)
    elif not stat.S_ISREG(mode):
        return Version(mode), None
    elif size > LARGEST_FILE or not os.access(name, os.R_OK, dir_fd=folder):
        return Version(mode, f"{size} bytes at {status.st_mtime_ns}", size, kept=False), None
    else:
        with os.fdopen(os.open(name, FILE, dir_fd=folder), "rb", buffering=0) as file:
            content = file.read() or b""
    return Version(mode, blob_id(content), len(content)), content
