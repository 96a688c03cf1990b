"""The tool that reads a file, a page at a time."""

import dataclasses
import io
from collections.abc import Iterable
from typing import Annotated, BinaryIO

from msgspec import Meta

from outlay_workers.builtins.lines import is_utf8, require_text, shown_lines
from outlay_workers.builtins.storage import LARGEST_FILE, open_file
from outlay_workers.builtins.workspace import Workspace, explained, preview_path, version
from outlay_workers.contract import InvalidArguments, ToolContext, ToolResult
from outlay_workers.replies import LARGEST_DATA, to_json
from outlay_workers.tools import tool

PAGE_BYTES = LARGEST_DATA * 3 // 4
_NOT_UTF8 = "This file is not UTF-8, so some of it is shown wrongly, and it can't be edited."

Positive = Annotated[int, Meta(ge=1)]


@tool(effect="read", preview=preview_path)
def read_file(
    context: ToolContext, path: str, start_line: Positive = 1, max_lines: Positive = 1000
) -> ToolResult:
    """Read a text file."""
    with explained(path):
        workspace = Workspace(context)
        place = workspace.locate(path)
        with open_file(workspace, place) as file:
            content = file.read(LARGEST_FILE + 1)
            require_text(path, content)
            if whole := len(content) <= LARGEST_FILE:
                total = content.count(b"\n") + (not content.endswith(b"\n"))
                result = _page(io.BytesIO(content), start_line, max_lines, total)
                context.seen[workspace.name(place)] = version(content)
            else:
                file.seek(0)
                result = _page(file, start_line, max_lines, total=None)
    if is_utf8(content, whole=whole):
        return result
    return dataclasses.replace(result, next_action_hint=f"{_NOT_UTF8} {result.next_action_hint}")


def _page(file: BinaryIO, start: int, most: int, total: int | None) -> ToolResult:
    lines = shown_lines(file)
    skipped = sum(1 for _ in zip(range(start - 1), lines, strict=False))
    shown, more = _fill(lines, most)
    if not shown and start > 1:
        raise InvalidArguments(start_line=f"is past the end: the file has {skipped:,} lines")
    if not shown:
        return ToolResult("", next_action_hint="The file is empty.")
    last = start + len(shown) - 1
    hint = f"Lines {start}-{last}" + (f" of {total}." if total else ".")
    if more:
        hint += f" Read on with start_line={last + 1}."
    return ToolResult("".join(shown), is_complete=not more, next_action_hint=hint)


def _fill(lines: Iterable[str], most: int) -> tuple[list[str], bool]:
    """The lines that fit a page, and whether there are more."""
    shown: list[str] = []
    room = PAGE_BYTES
    for line in lines:
        room -= len(to_json(line)) - len('""')
        # One line that is longer than a page goes whole, and is cut as any large result is.
        if len(shown) == most or (room < 0 and shown):
            return shown, True
        shown.append(line)
    return shown, False
