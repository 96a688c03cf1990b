"""Events as a tenant gets them: without the server's paths and rules, or whole files."""

from typing import Any

import msgspec

from outlay import events

_SETTINGS = ("model", "worker_model", "effort", "workers", "autonomy", "verify", "delegate")


def public_json(event: events.AnyEvent) -> bytes:
    replaced: dict[str, Any]
    match event:
        case events.RunStarted() | events.RunResumed():
            replaced = {
                "settings": {name: getattr(event.settings, name) for name in _SETTINGS},
                "tools": [{"name": tool.name, "effect": tool.effect} for tool in event.tools],
            }
        case events.ToolStarted(change=change) if change:
            sizes = {"bytes_before": _size(change.before), "bytes_after": _size(change.after)}
            replaced = {"change": {"path": change.path, **sizes}}
        case events.ToolStarted(planned=[*_, file]):
            before, after = (side and side.size for side in (file.before, file.after))
            replaced = {"change": {"path": file.path, "bytes_before": before, "bytes_after": after}}
        case _:
            return events.encode(event)
    return events.encode({"type": event.type, **msgspec.structs.asdict(event), **replaced})


def _size(content: bytes | None) -> int | None:
    return None if content is None else len(content)
