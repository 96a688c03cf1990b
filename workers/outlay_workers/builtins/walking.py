"""Walks a folder as git would, leaving out what is ignored or secret."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outlay_workers.builtins.storage import entries_of, open_file
from outlay_workers.builtins.workspace import Workspace
from outlay_workers.contract import ToolError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

WALK_SECONDS = 20

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MOST_GLOBS = 100

Rules = list[tuple[Path, "GitIgnoreSpec"]]
"""Each ignore file with the folder that it governs, the nearest first."""


class OutOfTime(Exception):
    pass


def walk(workspace: Workspace, start: Path, glob: str) -> Iterator[Path]:
    """The files under `start`, shallowest first. Links to folders are not followed."""
    if not start.is_dir():
        start.stat()
        yield start
        return
    give_up = time.monotonic() + WALK_SECONDS
    wanted = _compile(_expand(glob.removeprefix("./"))) if glob else None
    waiting = deque([(start, _inherited_rules(workspace, start))])
    while waiting:
        folder, rules = waiting.popleft()
        rules = _rules(workspace, folder) + rules
        for name, is_folder in _entries(workspace, folder, must_open=folder == start):
            if time.monotonic() > give_up:
                raise OutOfTime
            place = folder / name
            if name == ".git" or _ignores(rules, place, is_folder):
                continue
            if is_folder:
                if not workspace.is_secret(place):
                    waiting.append((place, rules))
                continue
            names = (place.relative_to(base) for base in (start, workspace.root))
            if (not wanted or any(map(wanted.match_file, names))) and _allowed(workspace, place):
                yield place


def top_level(folder: Path) -> list[str]:
    """The names in a workspace's own folder. Those of folders end in a slash."""
    workspace = Workspace(folder)
    root = workspace.root
    rules = _rules(workspace, root) + _inherited_rules(workspace, root)
    return [
        name + "/" * is_folder
        for name, is_folder in entries_of(workspace, root)
        if name != ".git"
        and not _ignores(rules, root / name, is_folder)
        and _allowed(workspace, root / name)
    ]


def _entries(workspace: Workspace, folder: Path, *, must_open: bool) -> list[tuple[str, bool]]:
    try:
        return entries_of(workspace, folder)
    except OSError:
        if must_open:
            raise
        return []


def _allowed(workspace: Workspace, place: Path) -> bool:
    try:
        if place.is_symlink():
            workspace.locate(str(place))
        return not workspace.is_secret(place)
    except (ToolError, OSError):
        return False


def _inherited_rules(workspace: Workspace, start: Path) -> Rules:
    folders = [start, *start.parents]
    top = next((f for f in folders if os.path.lexists(f / ".git")), workspace.root)
    rules = [
        rule for folder in folders[1 : folders.index(top) + 1] for rule in _rules(workspace, folder)
    ]
    # Whoever names an ignored folder wants to see into it.
    return [] if _ignores(rules, start, is_folder=True) else rules


def _rules(workspace: Workspace, folder: Path) -> Rules:
    rules = []
    for file in (folder / ".gitignore", folder / ".git/info/exclude"):
        with contextlib.suppress(OSError, ToolError):
            if file.is_file():
                # Never through a link in the workspace, which could lead to someone else's file.
                inside = file.is_relative_to(workspace.root)
                with open_file(workspace, file) if inside else file.open("rb") as opened:
                    text = opened.read().decode("utf-8-sig", errors="surrogateescape")
                rules.append((folder, _compile(text.split("\n"))))
    return rules


def _ignores(rules: Rules, place: Path, is_folder: bool) -> bool:
    for folder, spec in rules:
        name = str(place).removeprefix(str(folder)).lstrip("/") + "/" * is_folder
        if (ignored := spec.check_file(name).include) is not None:
            return ignored
    return False


def _compile(patterns: Iterable[str]) -> "GitIgnoreSpec":
    # Only now, so that a process that never lists a folder stays small.
    from pathspec import GitIgnoreSpec

    valid: list[Any] = []
    for pattern in patterns:
        # Git passes over a malformed pattern too.
        with contextlib.suppress(ValueError, re.error):
            valid += GitIgnoreSpec.from_lines([pattern], backend="simple").patterns
    return GitIgnoreSpec(valid, backend="simple")


def _expand(glob: str) -> list[str]:
    """`*.{c,h}` as `*.c` and `*.h`."""
    if not (braces := _BRACES.search(glob)):
        return [glob]
    endings = _expand(glob[braces.end() :])
    globs = [glob[: braces.start()] + one + end for one in braces[1].split(",") for end in endings]
    if len(globs) > _MOST_GLOBS:
        raise ToolError(f"The glob has more than {_MOST_GLOBS} alternatives.")
    return globs
