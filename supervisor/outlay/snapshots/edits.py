"""Stores both sides of a file tool's change, before it is made."""

import contextlib
import os
import stat
from pathlib import Path

from outlay.events import Change, Version
from outlay.snapshots.archive import Archive
from outlay.snapshots.versions import version_at
from outlay.state.changed_files import PLAIN_FILE, PLAIN_FOLDER, same_substance, version_of
from outlay_protocol.messages import FileChange


def plan(root: Path, edit: FileChange, archive: Archive) -> tuple[list[Change], bool]:
    """The changes that it will make, and whether the file is still as it expects."""
    found = None
    with contextlib.suppress(OSError):  # The tool will say what is wrong.
        found = version_at(root, edit.path)
    mode = found.mode if found and stat.S_ISREG(found.mode) else PLAIN_FILE
    file = Change(edit.path, version_of(edit.before, mode), version_of(edit.after, mode))
    for content in (edit.before, edit.after):
        if content is not None:
            archive.contents.put(content, durable=content is edit.before)
    archive.keep([file])
    parents = (str(parent) for parent in reversed(Path(edit.path).parents[:-1]))
    folders = [
        Change(p, None, Version(PLAIN_FOLDER)) for p in parents if not os.path.lexists(root / p)
    ]
    return [*folders, file], same_substance(found, file.before)
