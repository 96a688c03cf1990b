"""A folder for each tenant, marked so that the sandbox hides the others' and the server's."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from outlay.money.caps import PLAIN_NAME
from outlay_protocol.errors import OutlayError
from outlay_workers.builtins.storage import write_bytes
from outlay_workers.files.credentials import TENANTS_MARK, places_of_this_process
from outlay_workers.sandbox.tenants import secrets_in_toolchains


class Workspaces:
    def __init__(self, root: Path, private: Iterable[Path] = ()) -> None:
        """`private` are files of the server's that tenants must not see, wherever they are."""
        self.root = root.expanduser().resolve()
        self._private = places_of_this_process() | {p.expanduser().resolve() for p in private}
        self._private |= secrets_in_toolchains(self.root, self._private)

    def prepare(self, journal: Path | None) -> None:
        """The journal holds every tenant's work, so it is hidden too, wherever it is."""
        suffixes = ("", "-wal", "-shm", "-snapshots")
        files = [f"{journal}{suffix}" for suffix in suffixes] if journal else []
        mark = self.root / TENANTS_MARK
        wanted = {*map(os.fsencode, files), *map(os.fsencode, self._private)}
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            # What an earlier start listed stays, since its log may hold a token that still works.
            listed = set(mark.read_bytes().splitlines() if mark.exists() else ())
            if not wanted <= listed:
                write_bytes(mark, b"".join(line + b"\n" for line in sorted(listed | wanted)))
        except OSError as error:
            raise OutlayError(f"Can't keep workspaces in {self.root} ({error}).") from error

    def of(self, tenant: str, journal: Path | None) -> Path:
        self.prepare(journal)
        folder = self.root / _folder_name(tenant)
        if folder.is_symlink():
            raise OutlayError(f"{folder} is a link, which would show its tenant the others' work.")
        servers = (*self._private, Path(sys.prefix).resolve(), journal or self.root)
        if any(place.is_relative_to(folder) for place in servers):
            raise OutlayError(f"{folder} holds the server's own files: keep workspaces elsewhere.")
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise OutlayError(f"Can't make the workspace {folder} ({error}).") from error
        return folder


def _folder_name(tenant: str) -> str:
    """In lower-case ASCII, since a disk may ignore case or normalise accents."""
    if PLAIN_NAME.fullmatch(tenant):
        return tenant
    hint = "-".join(re.findall("[a-z0-9]+", tenant.lower()))[:40] or "tenant"
    # No plain name has a plus.
    return f"{hint}+{hashlib.sha256(tenant.encode()).hexdigest()[:32]}"
