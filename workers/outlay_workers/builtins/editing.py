"""The tools that change files. Each works out its change, which is shown first and then made."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from outlay_protocol.messages import FileChange
from outlay_workers.builtins import lines, near_miss
from outlay_workers.builtins.storage import (
    Unsupported,
    apply_change,
    check_size,
    current_bytes,
)
from outlay_workers.builtins.workspace import Workspace, explained, version
from outlay_workers.contract import (
    InvalidArguments,
    NotFound,
    Preview,
    Stale,
    ToolContext,
    ToolResult,
)
from outlay_workers.tools import tool


def _plan_write(context: ToolContext, path: str, content: str) -> FileChange:
    name, before = _read_before(context, path)
    after = content.encode()
    if before is not None:
        _require_as_read(context, name, before)
        old, after = before.removeprefix(BOM_UTF8), after.removeprefix(BOM_UTF8)
        # Whoever spells out CRLF means it.
        if b"\r\n" not in after:
            after = lines.with_line_ends_of(old, after, lines.line_end_at(old, 0))
        if before.startswith(BOM_UTF8):
            after = BOM_UTF8 + after
    check_size(name, len(after))
    return FileChange(name, before, after)


def _plan_edit(
    context: ToolContext, path: str, old: str, new: str, replace_all: bool
) -> FileChange:
    name, before = _read_before(context, path)
    if before is None:
        raise NotFound(f"{path} does not exist.")
    sought, replacement = lines.plain(old.encode()), lines.plain(new.encode())
    if sought == replacement:
        raise InvalidArguments(new="is the same as `old`")
    pattern = re.compile(lines.LINE_END.join(map(re.escape, sought.split(b"\n"))))
    if not (first := pattern.search(before)):
        changed = ", which has changed since you read it" * (context.seen[name] != version(before))
        nearest = near_miss.describe(lines.shown_text(before), sought.decode())
        raise InvalidArguments(old=f"is not in {name}{changed}. {nearest}")
    if pattern.search(before, first.start() + 1):
        _require_as_read(context, name, before)
        if not replace_all:
            raise InvalidArguments(
                old="occurs more than once; add text around it, or set replace_all"
            )
    check_size(name, lines.plain(before).count(sought) * len(replacement))

    def replace(found: re.Match[bytes]) -> bytes:
        usual = lines.line_end_at(before, found.start()) if b"\n" in replacement else b"\n"
        return lines.with_line_ends_of(found[0], replacement, usual)

    after = pattern.sub(replace, before)
    check_size(name, len(after))
    return FileChange(name, before, after)


def _read_before(context: ToolContext, path: str) -> tuple[str, bytes | None]:
    if path.endswith("/"):
        raise InvalidArguments(path="must name a file; its folders are made for it")
    with explained(path):
        workspace = Workspace(context)
        place = workspace.locate(path, writing=True)
        name, before = workspace.name(place), current_bytes(workspace, place)
    if before is not None:
        lines.require_text(name, before)
        if not lines.is_utf8(before):
            raise Unsupported(f"{name} is not UTF-8, so changing it as text could corrupt it.")
        if name not in context.seen:
            raise Stale(f"{name} exists, and you have not read it.", hint="Read it first.")
    return name, before


def _require_as_read(context: ToolContext, name: str, content: bytes) -> None:
    if context.seen[name] != version(content):
        raise Stale(f"{name} has changed since you read it.")


def _previewer(plan: Callable[..., FileChange]) -> Callable[[ToolContext, Any], Preview]:
    def preview(context: ToolContext, call: Any) -> Preview:
        change = plan(context, **vars(call))
        return Preview(change.path, change)

    return preview


def _make(context: ToolContext, plan: Callable[[], FileChange]) -> ToolResult:
    # What was shown is what is on record, and perhaps what a person approved.
    change = (context.preview and context.preview.change) or plan()
    apply_change(Workspace(context), change)
    assert change.after is not None
    # Or a later write_file would replace what another has put there, unread.
    if change.before is None or context.seen[change.path] == version(change.before):
        context.seen[change.path] = version(change.after)
    data = {"path": change.path, "created": change.before is None, "bytes": len(change.after)}
    return ToolResult(data, next_action_hint="Saved. There is no need to read it back.")


@tool(preview=_previewer(_plan_write))
def write_file(context: ToolContext, path: str, content: str) -> ToolResult:
    """Create a file, or replace one that you have read."""
    return _make(context, lambda: _plan_write(context, path, content))


@tool(preview=_previewer(_plan_edit))
def edit_file(
    context: ToolContext,
    path: str,
    old: Annotated[str, Meta(min_length=1)],
    new: str,
    replace_all: bool = False,
) -> ToolResult:
    """In a file that you have read, replace the exact, unique text `old` with `new`."""
    return _make(context, lambda: _plan_edit(context, path, old, new, replace_all))
