"""The folders that a run's sandboxes share, for as long as the run lasts."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from outlay_workers.files.credentials import outlay_home

_FORGOTTEN_AFTER = 7 * 86_400


def scratch_for(run: str) -> Path:
    everyone = outlay_home().resolve() / "scratch"
    if not (folder := everyone / (run or "none")).exists():
        everyone.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        everyone.mkdir(mode=0o700, exist_ok=True)
        # Nobody tells a host that a run has ended, and a crashed run may never be resumed.
        for other in everyone.iterdir():
            with contextlib.suppress(OSError):
                if other.stat().st_mtime < time.time() - _FORGOTTEN_AFTER:
                    remove_tree(other)
        folder.mkdir(exist_ok=True)
    os.utime(folder)
    return folder


def discard_scratch(run: str) -> None:
    remove_tree(outlay_home() / "scratch" / run)


def remove_tree(top: Path) -> None:
    """Even the folders in it that a command has made read-only."""
    for parent, folders, _ in os.walk(top):
        for folder in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(top, ignore_errors=True)
