"""Changes as a patch that `git apply` takes."""

import os
import re
import stat
from collections.abc import Callable, Iterator

from outlay.events import Change, Version
from outlay.state.changed_files import Span, Spans, version_of
from outlay_protocol.blobs import blob_id
from outlay_protocol.messages import FileChange
from outlay_workers.files.git import libgit

Reader = Callable[[str], bytes]
"""Gives a content by its id."""

_NOTHING = b"0" * 40
_BODY = re.compile(rb"^(@@ |GIT binary patch$|Binary files )", re.MULTILINE)


def patches(spans: Spans, read: Reader, *, binary: bool = True) -> Iterator[bytes]:
    """File by file. Git knows nothing of folders, nor of any permission but to execute."""
    changes = [
        Change(path, _as_git_sees(span.before), _as_git_sees(span.after))
        for path, each in spans.items()
        for span in each
        if ".git" not in path.split("/")
    ]
    moved = _renames([change for change in changes if len(spans[change.path]) == 1])
    sources = {*moved.values()}
    for path, before, after in ((c.path, c.before, c.after) for c in changes):
        if before == after or path in sources:
            continue
        if path in moved:
            names = _quoted(moved[path]), _quoted(path)
            yield (
                _heading(moved[path], path)
                + b"similarity index 100%%\nrename from %s\nrename to %s\n" % names
            )
        elif any(side and not side.kept for side in (before, after)):
            yield b"# %s is left out: it is secret, or too large to store.\n" % _quoted(path)
        elif before and after and stat.S_IFMT(before.mode) != stat.S_IFMT(after.mode):
            yield _patch(path, before, None, read, binary) + _patch(path, None, after, read, binary)
        else:
            yield _patch(path, before, after, read, binary)


def patch_text(spans: Spans, read: Reader, most: int | None = None) -> str:
    """To be read rather than applied. It stops once it has passed `most` characters."""
    text = ""
    for each in patches(spans, read, binary=False):
        text += each.decode(errors="backslashreplace")
        if most and len(text) > most:
            break
    return text


def edit_text(change: FileChange) -> str:
    contents = {blob_id(side): side for side in (change.before, change.after) if side is not None}
    span = Span(version_of(change.before), version_of(change.after))
    return patch_text({change.path: [span]}, contents.__getitem__)


def _renames(changes: list[Change]) -> dict[str, str]:
    """Each new name, with the old."""
    gone = {(c.before.mode, c.before.id): c.path for c in changes if c.before and not c.after}
    made = ((c.path, c.after) for c in changes if c.after and c.after.size and not c.before)
    return {path: gone.pop(key) for path, new in made if (key := (new.mode, new.id)) in gone}


def _as_git_sees(version: Version | None) -> Version | None:
    if not (version and version.id):
        return None
    file = stat.S_IFREG | (0o755 if version.mode & stat.S_IXUSR else 0o644)
    mode = stat.S_IFLNK if stat.S_ISLNK(version.mode) else file
    return Version(mode, version.id, version.size, version.kept)


def _patch(
    path: str, before: Version | None, after: Version | None, read: Reader, binary: bool
) -> bytes:
    lines = _heading(path, path)
    if before and after and before.mode != after.mode:
        lines += b"old mode %o\nnew mode %o\n" % (before.mode, after.mode)
    elif only := (None if before and after else before or after):
        lines += b"%s file mode %o\n" % (b"new" if after else b"deleted", only.mode)
    if before and after and before.id == after.id:
        return lines
    old, new = (read(side.id) if side else b"" for side in (before, after))
    flag = libgit().enums.DiffOption.SHOW_BINARY * binary
    made: bytes = libgit().Patch.create_from(old, new, flag=flag).data
    if not (body := _BODY.search(made)):  # An empty file has none.
        return lines
    names = (
        _quoted(f"{s}/{path}") if v else b"/dev/null" for s, v in (("a", before), ("b", after))
    )
    if body[0] == b"@@ ":
        return lines + b"--- %s\n+++ %s\n" % (*names,) + made[body.start() :]
    if not binary:
        return lines + b"Binary files %s and %s differ\n" % (*names,)
    ids = (side.id.encode() if side else _NOTHING for side in (before, after))
    return lines + b"index %s..%s\n" % (*ids,) + made[body.start() :]


def _heading(old: str, new: str) -> bytes:
    return b"diff --git %s %s\n" % (_quoted(f"a/{old}"), _quoted(f"b/{new}"))


def _quoted(path: str) -> bytes:
    if path.isprintable() and not {*path} & {*' "\\'}:
        return path.encode()
    escaped = (
        b"\\%03o" % b if not 32 <= b < 127 or b in b'"\\' else bytes([b]) for b in os.fsencode(path)
    )
    return b'"' + b"".join(escaped) + b'"'
