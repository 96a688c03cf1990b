"""What tools can rebuild, and so needs no snapshot."""

import os
import re
from fnmatch import fnmatchcase

from outlay_workers.files.ignores import Ignores

_ALWAYS = re.compile(r"__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|\.tox|\.nox|\.coverage")
_IF_IGNORED = re.compile(
    r"""htmlcov | coverage\.xml | \.coverage\..* | \.gradle | \.next | \.nuxt | \.turbo
    | \.svelte-kit | \.nyc_output | \.[\w-]*cache | .*\.(egg-info|py[co]|o|class|tsbuildinfo)""",
    re.VERBOSE,
)
_PACKAGES = ("pyproject.toml", "setup.py", "package.json")
_BUILT_BY = {
    "build": (*_PACKAGES, "CMakeLists.txt", "meson.build", "Makefile", "build.gradle*"),
    "_build": ("conf.py", "mix.exs", "dune-project"),
    "dist": _PACKAGES,
    "target": ("Cargo.toml", "pom.xml", "build.sbt"),
    "obj": ("*.csproj", "*.fsproj", "Makefile"),
    "coverage": ("package.json", "Gemfile"),
}
"""People use these names for their own folders too, so what builds one must lie beside it."""


def is_plainly_a_cache(name: str) -> bool:
    return bool(_ALWAYS.fullmatch(name))


def is_named_like_output(place: str) -> bool:
    return place.rpartition("/")[2] in _BUILT_BY


def is_cache(place: str, ignores: Ignores, *, is_folder: bool) -> bool:
    parent, _, name = place.rpartition("/")
    if is_plainly_a_cache(name) or (is_folder and os.path.lexists(f"{place}/CACHEDIR.TAG")):
        return True
    beside = os.listdir(parent or "/") if is_folder and name in _BUILT_BY else ()  # noqa: PTH208
    built = any(fnmatchcase(file, maker) for file in beside for maker in _BUILT_BY[name])
    likely = built or bool(_IF_IGNORED.fullmatch(name))
    return likely and ignores.matches(place, is_folder=is_folder)


def is_environment(place: str) -> bool:
    marks = (f"{place}/{mark}" for mark in ("pyvenv.cfg", "conda-meta"))
    return place.endswith("/node_modules") or any(map(os.path.lexists, marks))
