"""Walks a folder as git would, leaving out what is ignored, secret or denied."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from outlay_protocol.paths import Paths, alternatives
from outlay_workers.builtins.workspace import Workspace
from outlay_workers.contract import ToolError
from outlay_workers.files.beneath import folder_at
from outlay_workers.files.ignores import Ignores, compile_globs

WALK_SECONDS = 20


class OutOfTime(Exception):
    pass


@dataclass
class Folder:
    workspace: Workspace
    unseen: Paths
    prefix: str
    """Its name in the workspace, ending in a slash unless it is the top."""
    descriptor: int
    ignores: Ignores
    folders: list[str]
    files: list[str]
    """Regular files and links. Whether each `shows` is slow to tell, so that is left to ask."""

    def shows(self, name: str, *, is_folder: bool = False) -> bool:
        workspace, path = self.workspace, self.prefix + name
        place = workspace.root / path
        if name == ".git" or self.ignores.leaves_out(str(place), is_folder=is_folder):
            return False
        try:
            target = workspace.name(workspace.locate(path)) if place.is_symlink() else path
            is_folder |= target != path and place.is_dir()
            denied = any(self.unseen.covers(each, is_folder=is_folder) for each in {path, target})
            return not (denied or workspace.is_secret(place))
        except (ToolError, OSError):
            return False


def walk(workspace: Workspace, start: Path, glob: str, unseen: Paths) -> Iterator[Folder]:
    """The folders under `start`, shallowest first. Links to folders are not followed."""
    give_up, wanted = time.monotonic() + WALK_SECONDS, _matcher(glob)
    top = "" if start == workspace.root else f"{workspace.name(start)}/"
    waiting = deque([(top, Ignores.above(start, workspace.root))])
    while waiting:
        prefix, inherited = waiting.popleft()
        with contextlib.ExitStack() as opened:
            try:
                descriptor = opened.enter_context(folder_at(workspace.root, prefix))
                folders, files = _entries(descriptor)
            except OSError:
                if prefix == top:
                    raise
                continue
            if time.monotonic() > give_up:
                raise OutOfTime
            ignores = inherited.inside(str(workspace.root / prefix), {*folders, *files})
            if wanted:
                starts = {prefix, prefix.removeprefix(top)}
                files = [name for name in files if any(wanted(each + name) for each in starts)]
            yield (folder := Folder(workspace, unseen, prefix, descriptor, ignores, folders, files))
            shown = (name for name in folders if folder.shows(name, is_folder=True))
            waiting.extend((f"{prefix}{name}/", ignores) for name in shown)


def top_level(workspace: Workspace, unseen: Paths) -> list[str]:
    """The names in a workspace's own folder. Those of folders end in a slash."""
    top = next(walk(workspace, workspace.root, "", unseen))
    folders = [f"{name}/" for name in top.folders if top.shows(name, is_folder=True)]
    return sorted([*folders, *filter(top.shows, top.files)], key=lambda name: name.rstrip("/"))


def _entries(descriptor: int) -> tuple[list[str], list[str]]:
    folders, files = [], []
    with os.scandir(descriptor) as entries:
        for entry in entries:
            if entry.is_symlink() or entry.is_file():
                files.append(entry.name)
            elif entry.is_dir():
                folders.append(entry.name)
    return sorted(folders), sorted(files)


def _matcher(glob: str) -> Callable[[str], bool] | None:
    try:
        return compile_globs(alternatives(glob.removeprefix("./"))).match_file if glob else None
    except ValueError as error:
        raise ToolError(f"The glob can't be used: {error}.") from error
