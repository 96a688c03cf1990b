"""Events as a tenant gets them: without the server's paths, rules, instructions and context, an
earlier run's conversation, or whole files.
"""

from typing import Any

import msgspec

from outlay import events
from outlay.service.public_text import public
from outlay_protocol.attachments import Attachment

_SETTINGS = ("model", "worker_model", "effort", "workers", "autonomy", "verify", "delegate")


def public_json(event: events.AnyEvent, earlier: events.Earlier | None) -> bytes:
    """`earlier` is what the event's run follows."""
    replaced: dict[str, Any]
    match event := public(event):
        case events.RunStarted():
            replaced = _setup(event) | {
                "attachments": _listed(event.attachments),
                "earlier": earlier and {"run_id": earlier.run_id},
            }
        case events.RunResumed():
            replaced = _setup(event)
        case events.Briefed() if earlier:
            replaced = {"text": _without_recap(event.text, earlier)}
        case events.ModelReplied() if earlier:
            news = earlier.thread.news if earlier.thread else ()
            replaced = {"sent": [_without_recap(t, earlier) for t in event.sent if t not in news]}
        case events.ToolStarted(change=change) if change:
            sizes = {"bytes_before": _size(change.before), "bytes_after": _size(change.after)}
            replaced = {"change": {"path": change.path, **sizes}}
        case events.ToolStarted(planned=[*_, file]):
            before, after = (side and side.size for side in (file.before, file.after))
            replaced = {"change": {"path": file.path, "bytes_before": before, "bytes_after": after}}
        case events.ToolEnded() if event.attachments or event.traceback:
            replaced = {"attachments": _listed(event.attachments), "traceback": None}
        case _:
            return events.encode(event)
    return events.encode({"type": event.type, **msgspec.structs.asdict(event), **replaced})


def _setup(event: events.RunStarted | events.RunResumed) -> dict[str, Any]:
    return {
        "settings": {name: getattr(event.settings, name) for name in _SETTINGS},
        "tools": [{"name": tool.name, "effect": tool.effect} for tool in event.tools],
    }


def _listed(attachments: list[Attachment]) -> list[dict[str, Any]]:
    def size(attachment: Attachment) -> int:
        return sum(len(p.encode() if isinstance(p, str) else p.data) for p in attachment.parts)

    return [{"name": each.name, "bytes": size(each)} for each in attachments]


def _without_recap(text: str, earlier: events.Earlier) -> str:
    return text.replace(earlier.recap, f"[See run {earlier.run_id}.]")


def _size(content: bytes | None) -> int | None:
    return None if content is None else len(content)
