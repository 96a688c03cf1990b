"""What a sandbox lets in to read: the system, and the programs on PATH with what they need."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

SYSTEM = [
    Path("/", name)
    for name in ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "nix/store"]
]
_SETTINGS = re.compile(
    r"""passwd | group | hosts | (host|resolv|nsswitch|gai)\.conf | ld[.-].* | alternatives
    | localtime | timezone | locale\..* | (os|lsb)-release | debian_version | protocols | services
    | mime\.types | magic | terminfo | fonts | crypto-policies | ca-certificates | gitattributes
    | python[\d.]* | perl | java.* | maven | php | R | texmf | ImageMagick.* | chromium.*""",
    re.VERBOSE,
)
_OTHERS = (
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/pki/ca-trust"),
    *("/etc/pki/tls/certs", "/etc/pki/tls/cert.pem", "/sys/devices/system/cpu"),
)
# A folder with one of these holds programs and nothing else. Any other may be someone's project.
_INSTALLATION_MARKS = ("pyvenv.cfg", "conda-meta", "shims", "pkg/tool", "jmods", "Cellar", ".bin")
_LIBRARIES = ("lib", "lib64", "libexec", "include")
_BESIDE_THEM = ("share", "boot", "conf/logging")
_ALSO_NEEDS = {
    "cargo": ("$RUSTUP_HOME", "~/.rustup", "~/.cargo/registry", "~/.cargo/git"),
    "go": ("$GOMODCACHE", "$GOPATH/pkg/mod", "~/go/pkg/mod"),
    "mvn": ("~/.m2/repository",),
    "volta": ("~/.volta/tools",),
    "uv": ("$UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python"),
}
_PYTHON_HOME = re.compile(r"^home *= *(/.*?) *$", re.MULTILINE)
_INTERPRETER = re.compile(rb"#! *(/\S+)")


def find_outside(program: str, workspace: Path) -> str | None:
    """Not in the workspace, where one command could leave a program of its own for the next."""
    folders = [folder for folder in _path_folders() if not real(folder).is_relative_to(workspace)]
    return shutil.which(program, path=os.pathsep.join([*map(str, folders), os.defpath]))


def places_needed(workspace: Path) -> set[Path]:
    """Beside `SYSTEM`. Some may not exist."""
    pythons = {place for name in (".venv", "venv") for place in _python_of(workspace / name)}
    found = places_on_path(workspace) | {p for p in pythons if _may_let_in(p, workspace)}
    return found | system_settings()


def system_settings() -> set[Path]:
    named = {place for place in Path("/etc").iterdir() if _SETTINGS.fullmatch(place.name)}
    return named | set(map(Path, _OTHERS))


def places_on_path(workspace: Path) -> set[Path]:
    """The programs on PATH, and what they need."""
    folders, seen = {*_path_folders(), Path(sys.executable).parent}, set[Path]()
    places = {place for folder in folders for place in _python_of(folder.parent)}
    while folders:
        seen.add(folder := folders.pop())
        # What is in the workspace is a command's to change, so it may not choose what is let in.
        if real(folder).is_relative_to(workspace):
            continue
        places.update((folder, real(folder), *_installation(real(folder), workspace)))
        places |= (programs := set(_programs_behind(folder)))
        for home in {program.parent for program in programs}:
            folders |= {home} - seen if home.name == "bin" else set()
            places.update(_python_of(home.parent))
    for name, needs in _ALSO_NEEDS.items():
        if find_outside(name, workspace):
            places.update(Path(os.path.expandvars(need)).expanduser() for need in needs)
    return {place for place in places if _may_let_in(place, workspace)}


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _path_folders() -> list[Path]:
    return [Path(os.path.normpath(f)) for f in os.get_exec_path() if f.startswith("/")]


def _installation(folder: Path, workspace: Path) -> list[Path]:
    prefix = folder.parent
    if _holds_more(prefix, workspace):
        return [prefix / name for name in _LIBRARIES]
    if any(os.path.lexists(prefix / mark) for mark in _INSTALLATION_MARKS):
        return [prefix]
    return [prefix / name for name in (*_LIBRARIES, *_BESIDE_THEM)]


def _may_let_in(place: Path, workspace: Path) -> bool:
    # By way of the workspace, a command's own link could lead anywhere.
    through_workspace = real(place.parent).is_relative_to(workspace)
    return place.is_absolute() and not (through_workspace or _holds_more(real(place), workspace))


def _holds_more(folder: Path, workspace: Path) -> bool:
    """Whether it is one that has a person's files in it, whatever programs it has too."""
    shared = real(Path.home() / ".local/share")
    return shared.is_relative_to(folder) or workspace.is_relative_to(folder)


def _programs_behind(folder: Path) -> Iterator[Path]:
    """Where its links lead, step by step, and what runs its scripts."""
    is_own = not any(map(folder.is_relative_to, SYSTEM))
    if not (is_own or folder.is_relative_to("/usr/local")):
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_symlink() and entry.is_file():
                    yield Path(os.path.normpath(folder / Path(entry.path).readlink()))
                    yield real(entry.path)
                elif entry.is_file():
                    with Path(entry.path).open("rb", buffering=0) as file:
                        if script := _INTERPRETER.match(file.read(256)):
                            yield Path(os.fsdecode(script[1]))


def _python_of(environment: Path) -> Iterator[Path]:
    """The Python that a virtual environment was made from, if that is really what it names."""
    with contextlib.suppress(OSError, ValueError):
        settings = environment / "pyvenv.cfg"
        if settings.is_file() and (home := _PYTHON_HOME.search(settings.read_text())):
            for prefix in (Path(home[1]).parent, real(environment / "bin/python").parent.parent):
                if any(prefix.glob("lib/py*/os.py")):
                    yield from (prefix / name for name in ("bin", *_LIBRARIES))
