"""The tool that reads a file, a page at a time."""

import dataclasses
import io
import os
from collections.abc import Iterable
from typing import Annotated, BinaryIO

from msgspec import Meta

from outlay_protocol.errors import UsageError
from outlay_workers.builtins.lines import is_utf8, require_text, shown_lines
from outlay_workers.builtins.storage import LARGEST_FILE, Unsupported, open_file
from outlay_workers.builtins.workspace import Workspace, explained, preview_path, version
from outlay_workers.contract import InvalidArguments, ToolContext, ToolResult
from outlay_workers.media.kinds import kind_of
from outlay_workers.media.limits import LARGEST_SOURCE, MB
from outlay_workers.media.reading import read_all, read_pages
from outlay_workers.replies import LARGEST_DATA, to_json
from outlay_workers.tools import tool

PAGE_BYTES = LARGEST_DATA * 3 // 4
PDF_PAGES = 5
_PDF_SECONDS = 45
"""Less than the tool's own limit, past which its whole process would be killed."""
_NOT_UTF8 = "This file is not UTF-8, so some of it is shown wrongly, and it can't be edited."

Positive = Annotated[int, Meta(ge=1)]


@tool(effect="read", preview=preview_path)
def read_file(
    context: ToolContext, path: str, start_line: Positive = 1, max_lines: Positive = 1000
) -> ToolResult:
    """Read a text file, picture or PDF. In a PDF, start_line and max_lines count pages."""
    with explained(path):
        workspace = Workspace(context)
        place = workspace.locate(path)
        with open_file(workspace, place) as file:
            content = file.read(LARGEST_FILE + 1)
            if kind := kind_of(content):
                return _shown(path, kind, file, start_line, max_lines)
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


def _shown(path: str, kind: str, file: BinaryIO, start: int, most: int) -> ToolResult:
    if (size := file.seek(0, os.SEEK_END)) > LARGEST_SOURCE:
        raise Unsupported(f"{path} passes {LARGEST_SOURCE // MB} MB, the limit for a {kind} file.")
    file.seek(0)
    content = file.read(size)
    try:
        if kind == "PDF":
            return _pdf_pages(path, content, start, min(most, PDF_PAGES))
        return ToolResult(f"{path} is attached.", attachments=read_all([(path, content)]))
    except UsageError as error:
        raise Unsupported(str(error)) from error


def _pdf_pages(path: str, content: bytes, start: int, most: int) -> ToolResult:
    pages, total = read_pages(path, content, start, most, _PDF_SECONDS)
    if start > total:
        raise InvalidArguments(start_line=f"is past the end: the PDF has {total:,} pages")
    last = min(total, start + most - 1)
    hint = f"Read on with start_line={last + 1}." if last < total else None
    return ToolResult(
        f"Pages {start}-{last} of {total} of {path} are attached.",
        is_complete=last == total,
        next_action_hint=hint,
        attachments=[pages],
    )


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
