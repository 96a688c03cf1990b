"""What a tenant's sandbox has of the machine: the system, and the toolchains installed on it.

A person's own commands get every program on PATH. A server's PATH may also lead to its own folder
and scripts, and that folder may lie among the system's, so a tenant's get less.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outlay_workers.files.credentials import (
    hidden_from_tenants,
    is_secret_file,
    places_of_this_process,
)
from outlay_workers.sandbox.programs import SYSTEM, places_on_path, real, system_settings

_PREFIXES = (Path("/usr"), Path("/usr/local"))
_IN_A_PREFIX = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share", "local"),
    *("man", "*-linux-gnu*"),
)
_TOOLCHAIN_MARKS = (
    *("pyvenv.cfg", "conda-meta", "lib/py*/os.py", "shims", "pkg/tool", "jmods", "Cellar"),
    *("include/node", "lib/rustlib"),
)
_IN_A_TOOLCHAIN = ("bin", "shims", "libexec", "include", "pyvenv.cfg")
_LIBRARIES_OF_PYTHON = ("lib*/python[23]*", "lib*/pypy*", "lib*/lib*.so*")
# People export their keys from these.
_RUN_ON_ACTIVATION = ("bin/[Aa]ctivate*", "bin/p*activate", "etc/conda", "conda-meta/state")
_SETTINGS_WITH_LOGINS = (".*rc", "condarc*", "pip.conf", "uv.toml", "etc/*rc", "lib/*/npm/npmrc")


class TenantsView(NamedTuple):
    let_in: set[Path]
    """Beside `SYSTEM`, and even from within what is hidden."""
    hidden: set[Path]


def view_from(workspace: Path) -> TenantsView:
    # Whoever resumes a run from a terminal may well be in its workspace.
    ours = {place for place in places_of_this_process() if not place.is_relative_to(workspace)}
    private = {*hidden_from_tenants(workspace), *ours}
    on_path = places_on_path(workspace)
    let_in, hidden = system_settings(), {p for p in private if not _is_the_systems(p)}
    for toolchain in set(_toolchains_among(on_path, workspace)):
        hidden.update(_matching(toolchain, *_RUN_ON_ACTIVATION, *_SETTINGS_WITH_LOGINS))
        is_mixed = (toolchain / "pyvenv.cfg").exists() or real(toolchain) in private
        parts = _matching(toolchain, *_IN_A_TOOLCHAIN, *_LIBRARIES_OF_PYTHON)
        let_in.update(parts if is_mixed else [toolchain])
    for prefix in _PREFIXES:  # Whatever else is there is someone's application.
        hidden.update({*_matching(prefix, "*")} - {*_matching(prefix, *_IN_A_PREFIX)} - let_in)
    # Another name for something that it sees anyway, as on NixOS.
    seen = [*SYSTEM, *map(real, let_in)]
    let_in.update(
        place
        for place in on_path
        if real(place) != place
        and any(map(real(place).is_relative_to, seen))
        and not any(map(real(place).is_relative_to, hidden))
    )
    return TenantsView(let_in, hidden)


def secrets_in_toolchains(workspaces: Path, private: set[Path]) -> set[Path]:
    """In those that lie among the server's `private` places. Too slow to do for each command."""
    workspace = workspaces / "any"
    toolchains = set(map(real, _toolchains_among(places_on_path(workspace), workspace)))
    own = {each for each in toolchains if any(map(each.is_relative_to, private))}
    return {file for each in own if own.isdisjoint(each.parents) for file in _secret_files(each)}


@functools.cache
def _secret_files(top: Path) -> list[Path]:
    found: list[Path] = []
    for folder, inner, names in os.walk(top):
        # Python's own tests have dozens of keys, and each would slow every command's start.
        passed_over = ("__pycache__", "test") if "os.py" in names else ("__pycache__",)
        inner[:] = [name for name in inner if name not in passed_over]
        found += map(real, filter(is_secret_file, (f"{folder}/{name}" for name in names)))
    return [file for file in found if "\n" not in str(file)]


def _toolchains_among(places: set[Path], workspace: Path) -> Iterator[Path]:
    own = real(sys.prefix)
    for folder in {each for place in places for each in (place, place.parent)}:
        itself = real(folder)
        is_a_tenants = itself != own and _is_in_a_workspace(itself, workspace.parent)
        if not (is_a_tenants or _is_the_systems(itself)):
            yield from (folder, itself) if any(_matching(folder, *_TOOLCHAIN_MARKS)) else ()


def _is_in_a_workspace(place: Path, workspaces: Path) -> bool:
    """No tenant's name starts with a dot."""
    return place.is_relative_to(workspaces) and not str(place).startswith(f"{workspaces}/.")


def _is_the_systems(place: Path) -> bool:
    """Such a folder can't be hidden, even if the server was started in it."""
    is_usual = place.parent in _PREFIXES and any(map(place.match, _IN_A_PREFIX))
    return is_usual or any(folder.is_relative_to(place) for folder in (*SYSTEM, Path("/etc")))


def _matching(folder: Path, *patterns: str) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from (place for pattern in patterns for place in folder.glob(pattern))
