"""Turns a run's settings into what its tools may reach."""

import functools
from pathlib import Path

from outlay.guards.permissions import Permissions
from outlay.model.redaction import Redactor
from outlay.snapshots.archive import Archive
from outlay.snapshots.care import Carer
from outlay.snapshots.scanner import Scanner
from outlay.spec.settings import Settings
from outlay_protocol.paths import Paths
from outlay_workers.builtins.workspace import spellings
from outlay_workers.files.credentials import private_places
from outlay_workers.sandbox.mounts import exposed_paths


def permissions_of(settings: Settings) -> Permissions:
    return Permissions(settings, functools.partial(spellings, Path(settings.dir)))


def scanner_for(
    settings: Settings, archive: Archive, redactor: Redactor, *, frozen: bool = False
) -> Scanner:
    """If the workspace is `frozen`, nothing in it may change, and so nothing is stored."""
    root, permissions = Path(settings.dir), permissions_of(settings)
    carer = Carer(
        root,
        unreadable=Paths(permissions.denied_paths("read_file")),
        unwritable=Paths(["."] if frozen else permissions.paths_denied_to_commands),
        exposed=exposed_paths(settings.expose, root),
        private=[*private_places(), *archive.state_files],
        holds_key=redactor.finds_key_in,
        for_programs=settings.account or settings.has_commands,
    )
    return Scanner(carer, archive.contents, limited=not frozen)
