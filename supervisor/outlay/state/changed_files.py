"""What a run has changed in its workspace: that part of the fold over its events."""

import re
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import msgspec

from outlay import events
from outlay.events import Change, Version
from outlay_protocol.blobs import blob_id
from outlay_protocol.envelope import OUTCOME_UNKNOWN, decode_envelope

PLAIN_FILE, PLAIN_FOLDER = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755


@dataclass(slots=True)
class Span:
    """The run's changes to one path, as far as nobody else's came between them."""

    before: Version | None
    after: Version | None
    perhaps: list[Version | None] = field(default_factory=list)
    """What may be there in place of `after`, since a write was interrupted."""

    def left(self, found: Version | None) -> bool:
        return any(same_substance(found, each) for each in (self.after, *self.perhaps))

    @property
    def changes_mode(self) -> bool:
        return not (self.before and self.after and self.before.mode == self.after.mode)


Spans = dict[str, list[Span]]


@dataclass(slots=True, eq=False)
class _Deed:
    seq: int
    workers: list[str]
    changes: list[Change]
    sure: bool


class ChangedFiles:
    """Paths here are as Python's `os` takes them."""

    def __init__(self) -> None:
        self._deeds: list[_Deed] = []
        self._under_way: dict[tuple[str, str], _Deed] = {}
        self.undone: set[str] = set()
        """These are still among the spans, so that `diff` can redo them, until a resume."""
        self.beyond_undo: set[str] = set()
        self.contents: dict[str, bytes] = {}
        """By id, those that format 1 kept in its events."""

    @property
    def names(self) -> list[str]:
        return names_in({path: s for path, s in self.spans().items() if path not in self.undone})

    def spans(self, workers: Collection[str] | None = None) -> Spans:
        spans: Spans = {}
        for deed in self._deeds:
            if workers is None or any(worker in workers for worker in deed.workers):
                for change in deed.changes:
                    _extend(spans.setdefault(change.path, []), change, deed.sure)
        real = ((path, [s for s in spans[path] if s.before != s.after]) for path in sorted(spans))
        return {path: each for path, each in real if each}

    def since(self, seq: int) -> dict[str, Version | None]:
        """What the changes after that event have left at each path."""
        return {change.path: change.after for change in self.made_since(seq)}

    def made_since(self, seq: int) -> list[Change]:
        return [change for deed in self._deeds if deed.seq > seq for change in deed.changes]

    @property
    def whose_work_is_undone(self) -> set[str]:
        deeds = (d for d in self._deeds if any(c.path in self.undone for c in d.changes))
        return {worker for deed in deeds for worker in deed.workers}

    def apply(self, event: events.AnyEvent) -> None:
        match event:
            case events.ToolStarted() if event.planned or event.change:
                planned = self._planned_in(event)
                deed = self._add(event.seq, [event.worker], planned, sure=False)
                self._under_way[event.worker, event.call_id] = deed
            case events.ToolEnded() if (event.worker, event.call_id) in self._under_way:
                deed = self._under_way.pop((event.worker, event.call_id))
                result = decode_envelope(event.result)
                deed.sure = result.status == "success"
                if not deed.sure and result.error_type != OUTCOME_UNKNOWN:
                    self._deeds.remove(deed)
            case events.Changed():
                self._add(event.seq, event.workers, event.changes, sure=True)
            case events.ChangedForGood():
                self.beyond_undo.update(map(native, event.paths))
            case events.Undone():
                self.undone.update(map(native, event.paths))
            case events.RunResumed() if self.undone:
                for deed in self._deeds:
                    deed.changes = [c for c in deed.changes if c.path not in self.undone]
                self.undone.clear()

    def _add(self, seq: int, workers: list[str], changes: list[Change], *, sure: bool) -> _Deed:
        changes = [Change(native(each.path), each.before, each.after) for each in changes]
        self._deeds.append(deed := _Deed(seq, workers, changes, sure))
        return deed

    def _planned_in(self, event: events.ToolStarted) -> list[Change]:
        if not event.change:
            return event.planned
        sides = event.change.before, event.change.after
        self.contents |= {blob_id(side): side for side in sides if side is not None}
        return [Change(event.change.path, *map(version_of, sides))]


def changed(changes: Iterable[Change], workers: list[str]) -> events.Changed:
    return events.Changed([Change(storable(c.path), c.before, c.after) for c in changes], workers)


def names_in(spans: Spans) -> list[str]:
    """For people: the files and links, with a new repository's as one."""
    files = (path for path, each in spans.items() if _has_a_file(each))
    return sorted(set(map(name_for, files)))


def name_for(path: str) -> str:
    return shown(re.sub(r"(?s)(^|/)(\.git)/.*", r"\1\2", path))


def version_of(content: bytes | None, mode: int = PLAIN_FILE) -> Version | None:
    return None if content is None else Version(mode, blob_id(content), len(content))


def same_substance(one: Version | None, other: Version | None) -> bool:
    return (one and one.substance) == (other and other.substance)


def is_folder(version: Version | None) -> bool:
    return bool(version and stat.S_ISDIR(version.mode))


def is_opaque(version: Version | None) -> bool:
    """A virtual environment or the like, which is on record as a whole."""
    return bool(version and is_folder(version) and not version.kept)


def storable(path: str) -> str:
    """JSON can't hold the lone surrogates that stand for bytes that aren't UTF-8."""
    return re.sub("[\udc80-\udcff]", lambda found: f"\0{ord(found[0]) & 0xFF:02x}", path)


def native(path: str) -> str:
    return re.sub("\0(..)", lambda found: chr(0xDC00 + int(found[1], 16)), path)


def shown(path: str) -> str:
    return storable(path).replace("\0", "\\x")


def _extend(spans: list[Span], change: Change, sure: bool) -> None:
    if not (spans and spans[-1].left(change.before)):
        spans.append(Span(change.before, change.before))
    span = spans[-1]
    if span.before and change.before and not span.changes_mode:  # Another's chmod stays.
        span.before = msgspec.structs.replace(span.before, mode=change.before.mode)
    span.after, span.perhaps = change.after, [] if sure else [change.before]


def _has_a_file(spans: Iterable[Span]) -> bool:
    sides = (side for span in spans for side in (span.before, span.after) if side)
    return any(is_opaque(side) or not is_folder(side) for side in sides)
