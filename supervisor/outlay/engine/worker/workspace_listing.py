"""The names at the top of the workspace, so that nobody spends a turn on finding them out."""

import contextlib
import itertools
import json
from collections.abc import Collection
from pathlib import Path

import anyio.to_thread

from outlay.guards.permissions import Permissions
from outlay_protocol.messages import ToolSpec
from outlay_protocol.text import well_formed
from outlay_workers.builtins import list_files, read_file
from outlay_workers.builtins.walking import top_level
from outlay_workers.contract import ToolError

_MOST_NAMES, _MOST_BYTES = 100, 2_000


async def listing(folder: str, tools: Collection[ToolSpec], permissions: Permissions) -> str | None:
    """None for a worker whose tools couldn't look there."""
    looking = [
        tool.name
        for tool in tools
        if tool.name in (list_files.name, read_file.name)
        # A user's own tool of the same name may be about something else.
        and tool.description in (list_files.spec.description, read_file.spec.description)
    ]

    def allowed(name: str) -> bool:
        return all(permissions.judge(tool, "read", name) != "deny" for tool in looking)

    if looking and allowed("."):
        with contextlib.suppress(OSError, ToolError):
            found = await anyio.to_thread.run_sync(top_level, Path(folder))
            names = [well_formed(n) for n in found if allowed(n) and allowed(n.removesuffix("/"))]
            sizes = itertools.accumulate(len(name.encode()) for name in names[:_MOST_NAMES])
            shown = sum(size <= _MOST_BYTES for size in sizes)
            more = f" and {len(names) - shown:,} more" * (len(names) > shown)
            return json.dumps(names[:shown], ensure_ascii=False) + more
    return None
