"""File changes as a patch that `git apply` takes."""

import difflib
import io
from collections.abc import Iterable

from outlay_protocol.messages import FileChange

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def patch(changes: Iterable[FileChange]) -> bytes:
    return b"".join(_patch(change) for change in changes if change.before != change.after)


def patch_text(changes: Iterable[FileChange]) -> str:
    return patch(changes).decode(errors="backslashreplace")


def _patch(change: FileChange) -> bytes:
    old, new = _quoted(f"a/{change.path}"), _quoted(f"b/{change.path}")
    header = b"diff --git %s %s\n" % (old, new)
    if change.before is None:
        header, old = header + b"new file mode 100644\n", b"/dev/null"
    if change.after is None:
        header, new = header + b"deleted file mode 100644\n", b"/dev/null"
    sides = [io.BytesIO(side or b"").readlines() for side in (change.before, change.after)]
    lines = difflib.diff_bytes(difflib.unified_diff, sides[0], sides[1], old, new)
    return header + b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)


def _quoted(path: str) -> bytes:
    if path.isprintable() and not {*path} & {*' "\\'}:
        return path.encode()
    escaped = (b"\\%03o" % b if b < 32 or b in b'"\\\x7f' else bytes([b]) for b in path.encode())
    return b'"' + b"".join(escaped) + b'"'
