"""A folder for each tenant, marked so that the sandbox hides the others'."""

import hashlib
import os
import re
from pathlib import Path

from outlay.money.caps import PLAIN_NAME
from outlay_protocol.errors import OutlayError
from outlay_workers.builtins.storage import write_bytes
from outlay_workers.files.credentials import TENANTS_MARK


class Workspaces:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()

    def prepare(self, journal: Path | None) -> None:
        """The journal holds every tenant's work, so it is hidden too, wherever it is."""
        suffixes = ("", "-wal", "-shm", "-snapshots")
        files = [f"{journal}{suffix}\n" for suffix in suffixes] if journal else []
        mark, listed = self.root / TENANTS_MARK, os.fsencode("".join(files))
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not mark.exists() or mark.read_bytes() != listed:
                write_bytes(mark, listed)
        except OSError as error:
            raise OutlayError(f"Can't keep workspaces in {self.root} ({error}).") from error

    def of(self, tenant: str, journal: Path | None) -> Path:
        self.prepare(journal)
        folder = self.root / _folder_name(tenant)
        if folder.is_symlink():
            raise OutlayError(f"{folder} is a link, which would show its tenant the others' work.")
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
