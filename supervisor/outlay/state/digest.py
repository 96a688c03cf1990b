"""What a worker has found, put together by code, for when no model call can do it."""

from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.text import shorten


def digest(state: RunState, worker: WorkerState, most: int = 8_000) -> str:
    """Its summary, if any, and as many of its latest findings as fit in `most` characters."""
    summary = shorten(worker.summary or "", most // 2)
    room, lines = most - len(summary), list[str]()
    for finding in reversed(_findings(state, worker)):
        if (room := room - len(finding) - 3) < 0 and lines:
            break
        lines.append(f"- {shorten(finding, most)}")
    return "\n".join(filter(None, [summary, *reversed(lines)]))


def notes_to_go_on_from(state: RunState, worker: WorkerState, most: int) -> str:
    """A digest to replace its conversation, which in a follow-up began before this run."""
    if not (worker.carried_on and worker.summary is None):
        return digest(state, worker, most)
    return f"{state.recap[-most // 2 :]}\n{digest(state, worker, most // 2)}".strip()


def unreported(state: RunState, worker: WorkerState) -> list[str]:
    """What its children have found but not yet handed over."""
    awaited = {worker.key_of(call) for call in worker.unanswered}
    children = [child for child in state.children(worker.id) if child.job.call_id in awaited]
    return [f"({child.id}) {found}" for child in children for found in _findings(state, child)]


def _findings(state: RunState, worker: WorkerState) -> list[str]:
    return [*worker.findings.lines(), *unreported(state, worker)]
