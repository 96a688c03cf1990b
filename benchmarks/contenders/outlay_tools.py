"""Outlay's tools, apart from the supervisor so that a worker imports only these."""

import re

from benchmarks import tools
from outlay import tool

HANG_LIMIT = 1.0

lookup = tool(tools.lookup, effect="read")


@tool(timeout=HANG_LIMIT)
def hang() -> bool:
    """Backtrack for years, holding the GIL."""
    return bool(re.fullmatch(r"(x+x+)+y", "x" * 100))
