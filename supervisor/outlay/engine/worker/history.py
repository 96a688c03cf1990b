"""Puts on record what each call changes in the workspace, so that it can be shown and undone.

A file tool says beforehand what it will do. Anything else gets a snapshot before and after.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from pathlib import Path
from typing import Self, TypeVar

import anyio
import anyio.to_thread
import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal
from outlay.engine.worker import prompts
from outlay.errors import JournalError
from outlay.events import Change
from outlay.snapshots import crashes, edits, turns, unguarded
from outlay.snapshots.archive import Archive, Snapshots
from outlay.snapshots.diffs import patch_text
from outlay.snapshots.reach import permissions_of, scanner_for
from outlay.snapshots.scanner import Scanner, TooLarge
from outlay.snapshots.undo import mode_kept, undo
from outlay.state.changed_files import Span, Spans, changed, shown, storable
from outlay_protocol.errors import OutlayError
from outlay_protocol.messages import FileChange, Intent, Shields
from outlay_protocol.paths import Paths
from outlay_workers.files.credentials import private_places

T = TypeVar("T")


class Cover(msgspec.Struct, frozen=True):
    """What a call needs from the history before it may start."""

    planned: Collection[Change] = ()
    shields: Shields | None = None
    outdated: bool = False
    """The file is no longer as it was when the edit was worked out."""
    mark: str | None = None
    """The file that stands for its turn in the workspace."""


class History(anyio.AsyncContextManagerMixin):
    def __init__(self, recorder: Recorder, snapshots: Snapshots, *, watching: bool) -> None:
        """Unless it is `watching`, only file tools' changes are recorded."""
        self._watching = watching
        self._recorder, self._state, self._snapshots = recorder, recorder.state, snapshots
        self._root = Path(self._state.settings.dir)
        self._closing = contextlib.ExitStack()
        self._in_use: Archive | None = None
        self._scanner: Scanner | None = None
        self._scanned_at = 0
        self._looking = anyio.Lock(fast_acquire=True)
        self._callers: list[str | None] = []
        """Of the calls that are under way. A check has no worker."""

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with self._closing:
            try:
                if self._watching:
                    await self._recover()
                yield self
            finally:
                if self._in_use and not self._recorder.log.is_lost:
                    with anyio.CancelScope(shield=True), contextlib.suppress(JournalError, OSError):
                        await anyio.to_thread.run_sync(self._in_use.tidy)

    def around(
        self, worker: str, intent: Intent | None
    ) -> contextlib.AbstractAsyncContextManager[Cover]:
        """The call must have stopped, with all that it started, by the end of the block."""
        if intent and intent.change:
            return self._around_edit(worker, intent.change)
        if intent:
            return self.around_call(worker, is_command=bool(intent.confinement))
        return contextlib.nullcontext(Cover())

    @contextlib.asynccontextmanager
    async def _around_edit(self, worker: str, edit: FileChange) -> AsyncIterator[Cover]:
        archive = await self._archive()
        async with self._turn(worker, alone=True), self._looking:
            if self._callers:
                await self._scan()
            planned, current = await self._off_loop(lambda: edits.plan(self._root, edit, archive))
            yield Cover(planned, outdated=not current)

    @contextlib.asynccontextmanager
    async def around_call(self, worker: str | None, *, is_command: bool) -> AsyncIterator[Cover]:
        if not self._watching:
            await self._recorder.log.confirm()
            yield Cover()
            return
        archive = await self._archive()
        async with self._turn(worker, alone=is_command) as mark, task_group() as beating:
            async with self._looking:
                shields = (await self._scan()).shields
                await self._recorder.log.confirm()
                self._callers.append(worker)
            try:
                beating.start_soon(crashes.keep_beating, archive)
                await self._off_loop(archive.busy.touch)
                with mode_kept(self._root):  # It is in no snapshot.
                    yield Cover(shields=shields, mark=str(mark))
            finally:
                beating.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await self._after_call(worker, enforce=is_command)

    @contextlib.asynccontextmanager
    async def around_program(self, worker: str, *, alone: bool) -> AsyncIterator[None]:
        """It has no sandbox, so it can also change what no snapshot has."""
        async with self.around_call(worker, is_command=alone) as cover:
            if not cover.shields:
                yield
                return
            own = [*map(str, (*private_places(), *(await self._archive()).state_files))]
            look = functools.partial(unguarded.fingerprints, cover.shields, str(self._root), own)
            before = await self._off_loop(look)
            try:
                yield
            finally:
                with anyio.CancelScope(shield=True):
                    after = await self._off_loop(look)
                if paths := sorted(path for path in before if before[path] != after.get(path)):
                    self._recorder.emit(events.ChangedForGood([*map(storable, paths)]))

    async def patch(self, spans: Spans, most: int) -> str:
        if not spans:
            return ""
        read = (await self._archive()).reader(self._state)
        return await self._off_loop(lambda: patch_text(spans, read, most))

    async def _after_call(self, worker: str | None, *, enforce: bool) -> None:
        async with self._looking:
            seq = self._state.seq
            await self._scan()
            if enforce:
                await self._take_back_denied(worker, seq)
            self._callers.remove(worker)
            if self._state.seq > seq:
                await self._recorder.commit()
            if not self._callers:
                (await self._archive()).busy.unlink(missing_ok=True)

    async def _scan(self) -> Scanner:
        """What has changed is the run's doing if it has a call under way, and else another's."""
        await self._recorder.log.confirm()
        state, archive, by_run = self._state, await self._archive(), bool(self._callers)
        known, seq = state.files.since(self._scanned_at), state.seq

        def scan() -> list[Change]:
            is_first, self._scanner = not self._scanner, self._scanner or self._new_scanner(archive)
            left = dict(self._scanner.left)
            self._scanner.assume(known)
            changes = self._scanner.scan(by_run=by_run)
            if not by_run and (is_first or changes or left != self._scanner.left):
                crashes.save(archive, self._scanner, seq)
            return changes if by_run else []

        try:
            await self._record(await self._off_loop(scan))
        except TooLarge as error:
            self._recorder.emit(events.Uncovered(str(error)))
            self._scanner = None
            return await self._scan()
        self._scanned_at = state.seq
        assert self._scanner
        return self._scanner

    async def _record(self, changes: list[Change]) -> None:
        if changes:
            archive, workers = await self._archive(), sorted({*filter(None, self._callers)})
            with _explained():
                archive.keep(changes)
            self._recorder.emit(changed(changes, workers))

    async def _take_back_denied(self, worker: str | None, seq: int) -> None:
        """No mount can keep a command from making a file, or from replacing a link."""
        denied = Paths(permissions_of(self._state.settings).paths_denied_to_commands)
        spans: Spans = {}
        for change in self._state.files.made_since(seq):
            if denied.covers(change.path):
                spans.setdefault(change.path, [Span(change.before, None)])[0].after = change.after
        # In a workspace that is read-only throughout, it was someone else's doing.
        if not spans or denied.covers("", is_folder=True):
            return
        read = (await self._archive()).reader(self._state)
        with contextlib.suppress(OutlayError):
            await self._off_loop(lambda: undo(self._root, spans, read))
            await self._scan()
            if worker:
                news = prompts.taken_back(map(shown, spans))
                self._recorder.emit(events.Noted(worker, news, "nudge"))

    async def _recover(self) -> None:
        """Catch up with what a crash kept from the events."""
        state = self._state
        if state.seq > 1 and self._snapshots.of(state.settings.dir, state.id).busy.exists():
            archive = await self._archive()
            scanner = self._new_scanner(archive)
            await self._record(
                await self._off_loop(lambda: crashes.unrecorded(archive, scanner, state))
            )
            await self._recorder.commit()
            archive.busy.unlink()

    def _new_scanner(self, archive: Archive) -> Scanner:
        frozen = bool(self._state.uncovered)
        return scanner_for(self._state.settings, archive, self._recorder.redactor, frozen=frozen)

    async def _archive(self) -> Archive:
        if not self._in_use:
            archive = self._snapshots.of(self._state.settings.dir, self._state.id)
            await self._off_loop(lambda: self._closing.enter_context(archive.in_use()))
            self._in_use = self._in_use or archive
        return self._in_use

    def _turn(
        self, worker: str | None, *, alone: bool
    ) -> contextlib.AbstractAsyncContextManager[Path]:
        def waiting() -> None:
            if worker:
                self._recorder.emit(events.Waiting(worker, "workspace"))

        assert self._in_use
        return turns.turn(self._in_use, waiting, alone=alone)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        with _explained():
            return await anyio.to_thread.run_sync(work)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Fatal(
            f"The workspace can't be snapshotted ({error}), so nothing more may change."
        ) from error
