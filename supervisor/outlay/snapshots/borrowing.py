"""What git holds already is out of a sandbox's reach, and needs copying only if it changes."""

import msgspec

from outlay.events import Change
from outlay.snapshots.contents import Contents
from outlay_workers.files.git import Repository


def can_borrow(repository: Repository | None, content_id: str) -> bool:
    return bool(repository and repository.has_content(content_id))


def secured(change: Change, repository: Repository | None, contents: Contents) -> Change:
    """Copies what it replaced, or says that git no longer has that."""
    old = change.before
    if not (old and old.id and old.kept) or contents.has(old.id):
        return change
    if repository and (content := repository.content(old.id)) is not None:
        contents.put(content)
        return change
    return Change(change.path, msgspec.structs.replace(old, kept=False), change.after)
