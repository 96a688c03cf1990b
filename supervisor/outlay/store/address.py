"""Tells a server's address from a file's path, so that no password becomes a file's name."""

import os
import re
from pathlib import Path

from outlay_protocol.errors import UsageError

VARIABLE = "OUTLAY_JOURNAL"
MEMORY = ":memory:"

SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_SETTINGS = re.compile(
    r"""(^|[\s;'"])(host|hostaddr|port|dbname|user|password|pwd|service|server) *=""", re.IGNORECASE
)
# A Path drops one of the slashes.
_MISTAKEN = re.compile(r"://|^\W*postgres(ql)?(\+\w+)?:|^[^/]+:[^/]*@", re.IGNORECASE)
_A_FILE = re.compile(r"(?!.*(://|postgres(ql)?:/|password *=)).*\.(db|sqlite3?)", re.IGNORECASE)


def as_typed(text: str) -> str:
    """From a flag or a variable, where no shell may have expanded `~`."""
    return os.path.expanduser(text.strip())  # noqa: PTH111


def is_server(where: str | Path) -> bool:
    text = str(where).strip()
    if _A_FILE.fullmatch(text):
        return False
    if SCHEME.match(text) or _SETTINGS.search(text):
        return True
    if _MISTAKEN.search(text):
        raise UsageError(
            "A journal is a file's path, or text such as postgresql://USER:PASSWORD@HOST/DATABASE."
        )
    return False
