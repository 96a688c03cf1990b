"""Puts back the files that a run's built-in tools changed."""

from pathlib import Path
from typing import NamedTuple

from outlay.state.run import RunState
from outlay_protocol.messages import FileChange
from outlay_workers.builtins import apply_change, confine
from outlay_workers.contract import ToolError


class Undone(NamedTuple):
    restored: list[str]
    refused: dict[str, str]
    """The files that were left alone, each with the reason."""


def undo(state: RunState) -> Undone:
    workspace, undone = Path(state.settings.dir), Undone([], {})
    # New files go first, which on a full disk makes room for the rest.
    for change in sorted(state.files.changes, key=lambda change: change.before is not None):
        try:
            place = confine(workspace, change.path, writing=True)
            now = place.read_bytes() if place.is_file() else None
            if now == change.before:
                continue
            if change.path in state.files.edited_between:
                undone.refused[change.path] = "something else also changed it during the run"
            elif now not in state.files.versions_left(change.path):
                undone.refused[change.path] = "it has been edited since"
            else:
                apply_change(workspace, FileChange(change.path, now, change.before))
                undone.restored.append(change.path)
        except (ToolError, OSError) as error:
            undone.refused[change.path] = str(error)
    return undone
