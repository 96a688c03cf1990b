"""The files that decide whether checks pass. No check can vouch for a change to those."""

import re
from collections.abc import Iterable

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
    r"(?:^|[;&|]|\b(?:python[\d.]*|(?:ba)?sh|node|ruby|perl)(?: -\w)* ) *(?=([\w./+-]+))"
)


def tests_among(paths: Iterable[str], checks: Iterable[str]) -> list[str]:
    """With their settings, and any script that a check command runs."""
    run = {name.removeprefix("./") for check in checks for name in _PROGRAM.findall(check)}
    run |= {f"{name.replace('.', '/')}.py" for name in run}  # As in `python -m checker`.
    return [path for path in paths if _TESTS.search(path) or _SETTINGS.search(path) or path in run]
