"""Everything that a sandboxed command can see, place by place. The rest of the disk isn't there."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from outlay_protocol.messages import Access, Shields
from outlay_workers.files.credentials import is_tenants, private_places
from outlay_workers.sandbox import tenants
from outlay_workers.sandbox.programs import SYSTEM, places_needed, real
from outlay_workers.sandbox.scratch import scratch_for

_EMPTY = ("--tmpfs",)
_STAND_IN = ("--ro-bind", str(Path(__file__).with_name("hidden.txt")))
_WHERE_APPLICATIONS_LIVE = (Path("/usr/src"), Path("/usr/local/etc"), Path("/usr/local/var"))
_PACKAGE_CACHES = (".cache", ".vite", ".vite-temp")
_GIT_CREDENTIAL = re.compile(
    rb"(?im)(?<=://)[^/\s]*@|^[ \t]*(extraheader|helper|\w*(token|pass\w*))[ \t]*=.*"
)


class Mounts:
    def __init__(self, workspace: Path, run: str, access: Access, shields: Shields) -> None:
        self._workspace, self._scratch = workspace, scratch_for(run)
        self._options: dict[Path, tuple[str, ...]] = {
            Path("/"): _EMPTY,
            Path("/dev"): ("--dev",),
            Path("/proc"): ("--proc",),
        }
        self._lasting: set[Path] = set()
        for place in (Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"), Path.home()):
            taken = place in self._options or any(map(place.is_relative_to, [*SYSTEM, workspace]))
            if place.is_absolute() and not taken:
                self._add_lasting(place)
        self._add_writable(workspace)
        exposed = exposed_paths(access.expose, workspace)
        private = {*private_places(), *_WHERE_APPLICATIONS_LIVE}
        if is_tenants(workspace):
            needed, hidden = tenants.view_from(workspace)
            private |= hidden
            self._let_in([*SYSTEM, *exposed])
            self._hide(private - {workspace, *exposed})
        else:
            needed = places_needed(workspace)
        self._let_in([*SYSTEM, *needed, *exposed])
        self._hide(private - {workspace, *exposed})
        self._let_in(exposed)  # Even from within what is private.
        self._protect(Path(os.fsdecode(place)) for place in shields.read_only)
        self._hide(Path(os.fsdecode(place)) for place in shields.hidden)
        self._pin_parents()

    def __len__(self) -> int:
        return len(self._options)

    def is_read_only(self, place: Path) -> bool:
        return self._options[self._nearest(place)][0] != "--bind"

    def arguments(self) -> list[str]:
        # Outermost first, since a mount covers whatever was mounted below it.
        line = [word for p in sorted(self._options)[1:] for word in (*self._options[p], str(p))]
        # Or a command could fill the memory with files there.
        in_memory = [place for place, how in self._options.items() if how in (_EMPTY, ("--dev",))]
        return line + [word for place in in_memory for word in ("--remount-ro", str(place))]

    def _add_lasting(self, place: Path) -> None:
        """An empty folder in its place, which the run's next command finds as this one left it."""
        own = self._scratch / hashlib.blake2b(bytes(place), digest_size=8).hexdigest()
        own.mkdir(mode=0o700, exist_ok=True)
        self._options[place] = ("--bind", str(own))
        self._lasting.add(place)

    def _add_writable(self, place: Path) -> None:
        self._options[place] = ("--bind", str(place))

    def _let_in(self, places: Iterable[Path]) -> None:
        for place in sorted(set(places)):
            if place not in self._options and not self._shows(place) and _exists(place):
                self._options[place] = ("--ro-bind", str(place))

    def _protect(self, places: Iterable[Path]) -> None:
        for place in filter(_is_itself, sorted(places)):
            self._options[place] = ("--ro-bind", str(place))
            if place.name == "node_modules":  # JavaScript's tools keep their caches in there.
                for cache in (place / name for name in _PACKAGE_CACHES):
                    with contextlib.suppress(OSError):
                        cache.mkdir(exist_ok=True)
                    if _is_itself(cache):
                        self._add_writable(cache)
            for settings in (place / "config", *place.glob("modules/*/config")):
                if _exists(place / "HEAD") and _is_itself(settings) and settings.is_file():
                    self._mask_credentials(settings)

    def _mask_credentials(self, settings: Path) -> None:
        """A remote's address may hold a token."""
        masked, count = _GIT_CREDENTIAL.subn(b"", settings.read_bytes())
        if count:
            with tempfile.NamedTemporaryFile(dir=self._scratch, delete=False) as copy:
                copy.write(masked)
            self._options[settings] = ("--ro-bind", copy.name)

    def _hide(self, places: Iterable[Path]) -> None:
        """Under each of its names: /lib, for one, is often a second mount of /usr/lib."""
        mounted = [place for place in self._options if self._shows(place)]
        aliases = {place: real(place) for place in mounted if real(place) != place}
        for place in filter(_is_itself, sorted(places)):
            others = [a / place.relative_to(to) for a, to in aliases.items() if to in place.parents]
            for name in filter(self._shows, (place, *others)):
                self._options[name] = _EMPTY if place.is_dir() else _STAND_IN

    def _pin_parents(self) -> None:
        """A mount point can't be renamed, so nothing can be carried off or swapped for a link."""
        for place in sorted(self._options)[1:]:
            holder = self._nearest(place.parent)
            between = [parent for parent in place.parents if holder in parent.parents]
            for parent in () if self.is_read_only(holder) else between:
                self._add_lasting(parent) if holder in self._lasting else self._add_writable(parent)

    def _shows(self, place: Path) -> bool:
        nearest = self._nearest(place)
        return self._options[nearest][1:] == (str(nearest),)

    def _nearest(self, place: Path) -> Path:
        return next(each for each in (place, *place.parents) if each in self._options)


def exposed_paths(expose: Iterable[str], workspace: Path) -> set[Path]:
    """Each `path:` as it was named and as it really is. A relative one starts at the workspace."""
    named = (os.path.expanduser(each[5:]) for each in expose if each[:5] == "path:")  # noqa: PTH111
    places = {Path(os.path.normpath(workspace / name)) for name in named}
    # A command could point a link in the workspace at anything.
    return places | {real(place) for place in places if not place.is_relative_to(workspace)}


def _exists(place: Path) -> bool:
    return os.path.exists(place)  # noqa: PTH110 (Which, unlike Path's, never raises.)


def _is_itself(place: Path) -> bool:
    """It is there, and no link on the way could make a mount of it show something else."""
    return _exists(place) and real(place) == place
