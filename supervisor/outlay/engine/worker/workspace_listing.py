"""The names at the top of the workspace, so that nobody spends a turn on finding them out."""

import contextlib
import itertools
import json
from collections.abc import Collection
from pathlib import Path

import anyio.to_thread

from outlay.guards.permissions import Permissions
from outlay_protocol.messages import ToolSpec
from outlay_protocol.paths import Paths
from outlay_protocol.text import well_formed
from outlay_workers.builtins import list_files, read_file
from outlay_workers.builtins.walking import top_level
from outlay_workers.builtins.workspace import Workspace
from outlay_workers.contract import ToolContext, ToolError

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

    def look() -> list[str]:
        unseen = Paths(pattern for tool in looking for pattern in permissions.denied_paths(tool))
        return list(map(well_formed, top_level(Workspace(ToolContext(Path(folder))), unseen)))

    if looking and not any(permissions.denies(tool, ".") for tool in looking):
        with contextlib.suppress(OSError, ToolError):
            names = await anyio.to_thread.run_sync(look)
            sizes = itertools.accumulate(len(name.encode()) for name in names[:_MOST_NAMES])
            shown = sum(size <= _MOST_BYTES for size in sizes)
            more = f" and {len(names) - shown:,} more" * (len(names) > shown)
            return json.dumps(names[:shown], ensure_ascii=False) + more
    return None
