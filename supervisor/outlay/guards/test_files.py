"""The files that decide whether checks pass. No check can vouch for a change to those."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from outlay.guards.permissions import commands_in

_TESTS = re.compile(
    r"(?i:(^|[/_.-])(tests?|testdata|specs?|conftest|snapshots?|snap)([/_.-]|$))|(Tests?|Spec)\."
)
_SETTINGS = re.compile(
    r"""(^|/) ( pyproject\.toml | setup\.(cfg|py) | noxfile\.py | (site|user)customize\.py
    | \.?(pytest|unittest|tox|mypy|ruff|flake8|coveragerc|pylintrc) ([./].*)?
    | package\.json | tsconfig.*\.json | \.?(jest|vite|mocha|karma|playwright|cypress|eslint)[.\w-]*
    | (GNU)?[Mm]akefile | [Jj]ustfile | CMakeLists\.txt | Cargo\.toml | build\.rs | go\.mod
    | pom\.xml | build\.gradle.* | Rakefile | \.rspec | phpunit\.xml.* )$""",
    re.VERBOSE,
)
_PROGRAM = re.compile(
    r"(?:^(?=\S*/)|^\. |(?<![\w.])(?:python[\d.]*|(?:ba|z)?sh|node|ruby|perl|source|run)"
    r"(?: -\S+)* )(?=([\w./+-]+))"
)


def tests_among(paths: Iterable[str], checks: Iterable[str]) -> list[str]:
    """With their settings, and any script that a check command runs."""
    commands = (command for check in checks for command in commands_in(check))
    run = {PurePath(name).name for command in commands for name in _PROGRAM.findall(command)}
    run |= {f"{name.rpartition('.')[2]}.py" for name in run}  # As in `python -m tools.checker`.
    return [
        path
        for path in paths
        if _TESTS.search(path) or _SETTINGS.search(path) or PurePath(path).name in run
    ]
