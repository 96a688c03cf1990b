"""Shows what a run changed in its workspace, or takes that back. Any process may."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import anyio.to_thread

from outlay import events
from outlay.engine.books.clock import Clock
from outlay.engine.books.recorder import Recorder
from outlay.errors import JournalError
from outlay.snapshots import crashes, turns
from outlay.snapshots.archive import Archive
from outlay.snapshots.diffs import patches
from outlay.snapshots.reach import scanner_for
from outlay.snapshots.undo import undo as restore
from outlay.state.changed_files import Spans, changed, names_in, shown, storable
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay.store.records import UNDER_WAY
from outlay_protocol.errors import OutlayError, UsageError
from outlay_protocol.paths import Paths
from outlay_workers.builtins.workspace import spellings
from outlay_workers.files.git import Repository


async def changes_of(journal: Journal, run_id: str) -> tuple[RunState, Archive]:
    """The state's `files` include what a crash kept from the events."""
    under_way = (await journal.record(run_id)).status in UNDER_WAY
    state = await journal.state(run_id)
    archive = journal.snapshots.of(state.settings.dir, run_id)
    if not under_way and (lost := await _lost_in_a_crash(journal, state, archive)):
        state.files.apply(lost)
    return state, archive


async def diff(journal: Journal, run_id: str, *, binary: bool = True) -> Iterator[bytes]:
    """A patch for each file. In a repository, `git apply` takes paths as from its top."""
    state, archive = await changes_of(journal, run_id)
    repository = Repository.around(root := Path(state.settings.dir))
    lead = root.relative_to(repository.top if repository else root)
    spans = {str(lead / path): each for path, each in state.files.spans().items()}
    return patches(spans, archive.reader(state), binary=binary)


async def undo(
    journal: Journal,
    run_id: str,
    keep: Collection[str] = (),
    waiting: Callable[[], None] = lambda: None,
) -> list[str]:
    """Returns the files that it restored. Those that match `keep` stay as they are.

    `waiting` is called if another run is changing the workspace.
    """
    async with journal.kept_still(run_id) as tenure, contextlib.AsyncExitStack() as stack:
        state = await journal.state(run_id)
        root, archive = Path(state.settings.dir), journal.snapshots.of(state.settings.dir, run_id)
        log = journal.log_of(state, tenure)
        recorder = Recorder(state, log, journal.redactor, Clock(state.elapsed))
        turns.forfeit(archive)
        with contextlib.suppress(OSError):  # On a full disk, no other run can be at work either.
            stack.enter_context(archive.in_use())
            await stack.enter_async_context(turns.turn(archive, waiting, alone=True))
        if lost := await _lost_in_a_crash(journal, state, archive):
            archive.keep(lost.changes)
            recorder.emit(lost)
            await recorder.commit()
        await log.confirm()
        archive.busy.unlink(missing_ok=True)
        spans = _less(state.files.spans(), keep, root)
        restored = await anyio.to_thread.run_sync(restore, root, spans, archive.reader(state))
        if restored:
            recorder.emit(events.Undone(list(map(storable, restored))))
        with contextlib.suppress(JournalError):  # A resume also looks at the files.
            await recorder.commit()
        return names_in({path: spans[path] for path in restored})


def _less(spans: Spans, patterns: Collection[str], root: Path) -> Spans:
    left = dict(spans)
    for pattern in patterns:
        paths = Paths(spellings(root, pattern))
        if not (
            kept := [path for path in spans if paths.covers(path) or paths.covers(shown(path))]
        ):
            raise UsageError(f"Nothing was undone, since the run changed no {pattern} to keep.")
        for path in kept:
            left.pop(path, None)
    return left


async def _lost_in_a_crash(
    journal: Journal, state: RunState, archive: Archive
) -> events.Changed | None:
    def look() -> list[events.Change]:
        return crashes.unrecorded(
            archive, scanner_for(state.settings, archive, journal.redactor), state
        )

    try:
        changes = await anyio.to_thread.run_sync(look) if archive.busy.exists() else []
    except OSError as error:
        raise OutlayError(f"Can't tell what the run was doing as it crashed ({error}).") from error
    return changed(changes, []) if changes else None
