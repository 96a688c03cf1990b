"""The bubblewrap command line that confines a program to a workspace."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from outlay_workers.credentials import (
    SECRET_FOLDERS,
    is_secret_file,
    places_of_other_tenants,
    private_places,
)

_TMP = Path("/tmp")
_EMPTIED = (_TMP, Path("/run"), Path("/var/run"))
_INSTALLATION_MARKS = ("pyvenv.cfg", "conda-meta", "lib")
_DEPENDENCIES = frozenset({"node_modules", "site-packages", "__pycache__"})

Mounts = dict[Path, tuple[str, ...]]
"""For each place in the sandbox, the option that fills it."""


def find_bubblewrap(workspace: Path) -> str | None:
    # Not in the workspace, where one command could leave a `bwrap` of its own for the next.
    folders = [f for f in _path_folders() if not _real(f).is_relative_to(workspace)]
    return shutil.which("bwrap", path=os.pathsep.join([*map(str, folders), os.defpath]))


def confinement(workspace: Path) -> list[str]:
    """What to put before a command. Nothing, where bubblewrap is not installed."""
    if not (bwrap := find_bubblewrap(workspace)):
        return []
    mounts = _mounts(workspace)
    line = [bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    # Outermost first, since a mount covers whatever was mounted below it.
    for place in sorted(mounts):
        line += [*mounts[place], str(place)]
    for place, how in mounts.items():
        if how == ("--tmpfs",) and place != _TMP:
            line += ["--remount-ro", str(place)]
    line += ["--setenv", "TMPDIR", "/tmp", "--setenv", "XDG_CACHE_HOME", "/tmp/.cache"]
    return [*line, "--chdir", str(workspace), "--"]


def _mounts(workspace: Path) -> Mounts:
    emptied = {_real(place) for place in _EMPTIED if place.is_dir()}
    mounts: Mounts = {
        Path("/"): ("--ro-bind", "/"),
        Path("/dev"): ("--dev",),
        Path("/proc"): ("--proc",),
    }
    mounts |= dict.fromkeys(emptied, ("--tmpfs",))
    mounts[workspace] = ("--bind", str(workspace))
    for folder in sorted(_program_folders()):
        if folder not in mounts and _is_emptied(folder, mounts):
            mounts[folder] = ("--ro-bind-try", str(folder))

    repositories, secrets = _survey(workspace)
    # Another of a tenant's commands could swap a link to a neighbour in for what is to be bound.
    if not (neighbours := places_of_other_tenants(workspace)):
        mounts |= {git: ("--ro-bind", str(git)) for git in repositories if _within(git, workspace)}
    for place in (*private_places(), *neighbours):
        if _is_present(place):
            secrets.add(place)
            # A mount point can't be renamed, so the place is still there for the next command.
            for parent in place.parents:
                if _within(parent, workspace):
                    mounts.setdefault(parent, ("--bind", str(parent)))
    for secret in sorted(secrets):
        if _is_present(secret) and not _is_emptied(secret, mounts):
            mounts[secret] = ("--tmpfs",) if secret.is_dir() else ("--ro-bind", os.devnull)
    return mounts


def _survey(workspace: Path) -> tuple[set[Path], set[Path]]:
    """The workspace's .git folders, and its secrets."""
    repositories, secrets = set(), set()
    for parent, folders, files in os.walk(workspace):
        if ".git" in folders or ".git" in files:
            repositories.add(_real(f"{parent}/.git"))
        secrets |= {f"{parent}/{name}" for name in SECRET_FOLDERS.intersection(folders)}
        secrets |= {path for name in files if is_secret_file(path := f"{parent}/{name}")}
        folders[:] = set(folders) - _DEPENDENCIES - SECRET_FOLDERS - {".git"}
    return repositories, set(map(_real, secrets))


def _program_folders() -> Iterator[Path]:
    """The folders that programs on PATH need: their own, and their installation's."""
    folders = {*_path_folders(), Path(sys.executable).parent}
    for folder in list(folders):
        folders.add(_real(folder))
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            folders |= {_real(entry.path).parent for entry in entries if entry.is_symlink()}
    for folder in folders:
        yield folder
        if any(os.path.lexists(folder.parent / mark) for mark in _INSTALLATION_MARKS):
            yield folder.parent


def _is_emptied(place: Path, mounts: Mounts) -> bool:
    nearest = next(p for p in (place, *place.parents) if p in mounts)
    return mounts[nearest] == ("--tmpfs",)


def _is_present(place: Path) -> bool:
    with contextlib.suppress(OSError):
        return place.is_file() or place.is_dir()
    return False


def _path_folders() -> list[Path]:
    return [Path(os.path.normpath(f)) for f in os.get_exec_path() if f.startswith("/")]


def _within(place: Path, folder: Path) -> bool:
    return folder in place.parents


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
