"""What a run's file tools have changed: their part of the fold over its events."""

from outlay import events
from outlay_protocol.envelope import OUTCOME_UNKNOWN, decode_envelope
from outlay_protocol.messages import FileChange


class ChangedFiles:
    def __init__(self) -> None:
        self._first: dict[str, bytes | None] = {}
        self._versions: dict[str, list[bytes | None]] = {}
        """What the run left in each file: one version, or more if a write was interrupted."""
        self._under_way: dict[tuple[str, str], FileChange] = {}
        self.edited_between: set[str] = set()
        """Files that something else changed between two of the run's writes."""

    @property
    def changes(self) -> list[FileChange]:
        """Each file, from before the run's first change to after its last."""
        first = {c.path: c.before for c in self._under_way.values()} | self._first
        spans = (
            FileChange(path, first[path], self.versions_left(path)[-1]) for path in sorted(first)
        )
        return [change for change in spans if change.before != change.after]

    def versions_left(self, path: str) -> list[bytes | None]:
        unsure = [change.after for change in self._under_way.values() if change.path == path]
        return self._versions.get(path, []) + unsure

    def apply(self, event: events.ToolStarted | events.ToolEnded) -> None:
        key = event.worker, event.call_id
        if isinstance(event, events.ToolStarted):
            if event.change:
                self._under_way[key] = event.change
        elif change := self._under_way.pop(key, None):
            result = decode_envelope(event.result)
            if result.status == "success":
                self._record(change, [change.after])
            elif result.error_type == OUTCOME_UNKNOWN:
                self._record(change, [change.before, change.after])

    def _record(self, change: FileChange, versions: list[bytes | None]) -> None:
        self._first.setdefault(change.path, change.before)
        if change.path in self._versions and change.before not in self.versions_left(change.path):
            self.edited_between.add(change.path)
        self._versions[change.path] = versions
