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


def tests_among(paths: Iterable[str], checks: Iterable[str]) -> list[str]:
    """With their settings, and any file that a check command names."""
    named = {
        word.removeprefix("./") for check in checks for word in re.findall(r"[\w./@+-]+", check)
    }
    named |= {f"{word.replace('.', '/')}.py" for word in named}  # As in `python -m checker`.
    return [
        path for path in paths if _TESTS.search(path) or _SETTINGS.search(path) or path in named
    ]
