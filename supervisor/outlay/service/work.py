"""What a run did to its workspace, for its tenant to collect.

All of it comes from the snapshots. A path in a request is only ever looked up among the run's
changes, so no link or `..` can lead anywhere.
"""

import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from starlette.exceptions import HTTPException

from outlay.errors import Conflict
from outlay.events import Change, Version
from outlay.runtime import review
from outlay.service.bodies import ChangedFile
from outlay.service.operations import Service
from outlay.snapshots.care import LARGEST_FILE
from outlay.snapshots.export import Export
from outlay.state.changed_files import Spans, shown


@dataclass(frozen=True)
class Work:
    spans: Spans
    objects: Path
    in_events: Mapping[str, bytes]

    def files(self) -> list[ChangedFile]:
        return [_listed(change) for change in self._changes()]

    def patch(self, *, binary: bool) -> Export:
        """Its paths are as from the workspace, whatever repository that may lie in."""
        return Export(self.objects, self.in_events, self.spans, binary)

    def file(self, path: str) -> Export:
        if not (change := next((each for each in self._changes() if each.path == path), None)):
            raise HTTPException(404, "The run has added or changed no such file.")
        if not change.after:
            raise HTTPException(404, "The run deleted that file.")
        if why := _why_unavailable(change.after):
            raise Conflict(f"That file can't be downloaded. {why}")
        return Export(self.objects, self.in_events, change.after)

    def _changes(self) -> Iterator[Change]:
        for path, spans in self.spans.items():
            before, after = _file_or_link(spans[0].before), _file_or_link(spans[-1].after)
            if (before or after) and ".git" not in path.split("/"):
                yield Change(shown(path), before, after)


async def of(service: Service, run_id: str) -> Work:
    async with service.downloads.replaying:
        state, archive = await review.changes_of(service.journal, run_id)
    service.check_in_workspace(state, "get its files")
    return Work(state.files.spans(), archive.folder / "objects", state.files.contents)


def _file_or_link(version: Version | None) -> Version | None:
    return version if version and version.id else None


def _listed(change: Change) -> ChangedFile:
    if not (after := change.after):
        return ChangedFile(change.path, "deleted", 0)
    kind: Literal["added", "changed"] = "changed" if change.before else "added"
    return ChangedFile(change.path, kind, after.size, _why_unavailable(after))


def _why_unavailable(version: Version) -> str | None:
    if stat.S_ISLNK(version.mode):
        return "It is a link, whose target is in the diff."
    if version.size > LARGEST_FILE:
        return f"It is over {LARGEST_FILE >> 20} MB, so no copy was stored."
    return None if version.kept else "It is secret or unreadable, so no copy was stored."
