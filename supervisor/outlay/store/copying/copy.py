"""The course of a copy: tenants, then spend, then one run to a transaction."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import anyio.to_thread

from outlay.errors import JournalError
from outlay.store.backend import Backend
from outlay.store.copying import runs, spend, tenants
from outlay.store.copying.source import duplicate_of
from outlay_protocol.errors import UsageError

_LOOK_AGAIN_SECONDS = 0.2
_TWICE = "Pruned runs' spend was added in full. Any of it that was copied before now counts twice."


@dataclass
class Copied:
    runs: int = 0
    """Those that were added, or brought up to date."""
    there_already: int = 0
    damaged: list[str] = field(default_factory=list)
    """The runs that could not be read, and so were left out."""
    notes: list[str] = field(default_factory=list)
    """What was not copied as it was."""


async def copy(path: Path, target: Backend) -> Copied:
    if not target.is_shared:
        raise UsageError("Name the Postgres to copy into with --journal URL, or OUTLAY_JOURNAL.")
    async with duplicate_of(path) as source, _alone(target):
        job = _Copy(source, target)
        # First, so that no run is carried on under a cap that lacks its spend.
        await job.add_books()
        versions = await target.database.read(runs.read_copied)
        for run in await source.database.read(runs.read_ids):
            await job.add_run(run, versions.get(run))
    return job.copied


@asynccontextmanager
async def _alone(target: Backend) -> AsyncIterator[None]:
    while True:
        async with target.owners.claim_on("copying") as claimed:
            if claimed:
                yield
                return
        await anyio.sleep(_LOOK_AGAIN_SECONDS)


class _Copy:
    def __init__(self, source: Backend, target: Backend) -> None:
        self._source, self._target, self.copied = source, target, Copied()
        self._workspaces: set[str] = set()

    async def add_books(self) -> None:
        source, target = self._source, self._target.database
        rows = await source.database.read(tenants.read)
        self.copied.notes += await target.write(lambda connection: tenants.add(connection, *rows))
        its_spend = await source.owners.after_burying(spend.read)
        addition = spend.addition(its_spend, await target.read(spend.read_copied))
        await target.write(addition.make)
        self.copied.notes += [_TWICE] * addition.may_count_twice

    async def add_run(self, run_id: str, version: str | None) -> None:
        try:
            run = await self._source.database.read(lambda c: runs.read(c, run_id, version))
        except JournalError:
            self.copied.damaged.append(run_id)
            return
        if not run:
            self.copied.there_already += 1
            return
        if workspace := run.workspace:
            await self._add_snapshots(workspace, run_id)
        added, note = await self._target.database.write(lambda c: runs.add(c, run, version))
        if added and version and workspace:
            await self._add_snapshots(workspace, run_id, afresh=True)
        self.copied.runs += added
        self.copied.notes += [note] if note else []

    async def _add_snapshots(self, workspace: str, run_id: str, *, afresh: bool = False) -> None:
        target = self._target
        if is_first := workspace not in self._workspaces:
            await target.database.write(lambda c: target.note_workspace(c, workspace))
            self._workspaces.add(workspace)
        old, new = (each.snapshots.of(workspace, run_id) for each in (self._source, target))
        try:
            for stale in (new.busy, new.seen) if afresh else ():  # Of a crash that is now past.
                stale.unlink(missing_ok=True)
            await anyio.to_thread.run_sync(new.copy_from, old, is_first)
        except OSError as error:
            raise JournalError(f"Run {run_id}'s snapshots can't be copied ({error}).") from error
