"""The tools that find files, by name and by content."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from outlay_protocol.paths import Paths
from outlay_workers.builtins.lines import require_text, shown_lines, shown_text
from outlay_workers.builtins.storage import open_file
from outlay_workers.builtins.walking import OutOfTime, walk
from outlay_workers.builtins.workspace import Workspace, explained, preview_path
from outlay_workers.contract import InvalidArguments, ToolContext, ToolError, ToolResult
from outlay_workers.files.beneath import FILE
from outlay_workers.replies import LARGEST_DATA, to_json
from outlay_workers.tools import tool

PAGE_BYTES = LARGEST_DATA // 2
_EXCERPT = 200
_QUICK_LOOK = 100_000
_NOTHING = "Nothing matches, ignored and secret files aside."

Offset = Annotated[int, Meta(ge=0)]


@tool(effect="read", preview=preview_path)
def list_files(
    context: ToolContext, path: str = ".", glob: str = "", offset: Offset = 0
) -> ToolResult:
    """List the files under a folder, at any depth. A glob is like *.py."""
    with explained(path):
        workspace = Workspace(context)
        unseen = Paths(context.access.unseen.get("list_files", ()))
        names = _names(workspace, workspace.locate(path), glob, unseen)
        return _page(names, offset, f"{_NOTHING} Don't retry: change the request.")


def _names(workspace: Workspace, start: Path, glob: str, unseen: Paths) -> Iterator[str]:
    if not stat.S_ISDIR(start.stat().st_mode):
        yield workspace.name(start)
        return
    for folder in walk(workspace, start, glob, unseen):
        yield from (folder.prefix + name for name in filter(folder.shows, folder.files))


def _check_pattern(call: Any) -> None:
    try:
        re.compile(call.pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidArguments(pattern=f"is not a regular expression: {error}") from error


@tool(effect="read", preview=preview_path, validate=_check_pattern)
def search_files(
    context: ToolContext, pattern: str, path: str = ".", glob: str = "", offset: Offset = 0
) -> ToolResult:
    """Find lines in files by regular expression. Start it with (?i) to ignore case."""
    with explained(path):
        workspace = Workspace(context)
        start = workspace.locate(path)
        unseen = Paths(context.access.unseen.get("search_files", ()))
        lines = _search(workspace, start, glob, re.compile(pattern), unseen)
        return _page(lines, offset, _after_empty_search(workspace, start))


def _after_empty_search(workspace: Workspace, start: Path) -> str:
    # Told only that nothing matches, a weak model concludes that the answer isn't there.
    if start.is_file():
        look = f"Read {workspace.name(start)} with read_file"
    else:
        look = "Find the likely files with list_files and then read them with read_file"
    return f"{_NOTHING} It may be worded differently. {look}, or try fewer or other words."


def _search(
    workspace: Workspace, start: Path, glob: str, pattern: re.Pattern[str], unseen: Paths
) -> Iterator[str]:
    if not start.is_dir():
        yield from _matches(workspace, workspace.name(start), pattern)
        return
    # These can match a line alone and not match it in its file.
    is_sound = not re.search(r"\\[AZz]|\(\?(?:<?[!=]|>|[a-z]*-)|[*+?}]\+", pattern.pattern)
    anywhere = re.compile(pattern.pattern if is_sound else "", re.MULTILINE)
    for folder in walk(workspace, start, glob, unseen):
        for name in folder.files:
            if _may_match(folder.descriptor, name, anywhere) and folder.shows(name):
                with contextlib.suppress(ToolError, OSError):
                    yield from _matches(workspace, folder.prefix + name, pattern)


def _may_match(folder: int, name: str, anywhere: re.Pattern[str]) -> bool:
    """A quick look at the whole file, which is all that most need."""
    try:
        file = os.open(name, FILE, dir_fd=folder)
        try:
            content = os.read(file, _QUICK_LOOK)
        finally:
            os.close(file)
    except OSError:
        return True  # It may be a link.
    return len(content) == _QUICK_LOOK or bool(anywhere.search(shown_text(content)))


def _matches(workspace: Workspace, name: str, pattern: re.Pattern[str]) -> Iterator[str]:
    place = workspace.root / name
    with open_file(workspace, workspace.locate(name) if place.is_symlink() else place) as file:
        require_text(name, file.peek())
        for number, line in enumerate(shown_lines(file), 1):
            if found := pattern.search(line.removesuffix("\n")):
                yield f"{name}:{number}: {_excerpt(found)}"


def _excerpt(found: re.Match[str]) -> str:
    line = found.string
    start = max(0, min(found.start() - _EXCERPT // 4, len(line) - _EXCERPT))
    end = start + _EXCERPT
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def _page(found: Iterator[str], offset: int, hint_if_empty: str) -> ToolResult:
    shown: list[str] = []
    total, room = 0, PAGE_BYTES
    try:
        for total, item in enumerate(found, 1):
            if total > offset and room > 0:
                shown.append(item)
                room -= len(to_json(item)) + 1
    except OutOfTime:
        hint = "There were too many files to go through. Narrow `path` or `glob`."
        return ToolResult(shown, total_matches=total, is_complete=False, next_action_hint=hint)
    if total and not shown:
        raise InvalidArguments(offset=f"must be less than {total}, the number found")
    if not total:
        return ToolResult([], next_action_hint=hint_if_empty)
    if (end := offset + len(shown)) < total:
        hint = f"Narrow the request, or read on with offset={end}."
        return ToolResult(shown, total_matches=total, is_complete=False, next_action_hint=hint)
    return ToolResult(shown, total_matches=total)
