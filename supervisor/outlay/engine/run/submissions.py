"""Reads what a planner or a verifier handed in."""

import contextlib
from typing import Any

import msgspec

from outlay.engine.run.typed_answer import typed_output
from outlay.state.worker import WorkerState
from outlay_workers.contract import InvalidArguments
from outlay_workers.tools import AnyTool


def submitted(tool: AnyTool, claim: str) -> dict[str, Any]:
    """The arguments of an accepted call, as the tool read them."""
    return tool.parameters.parse(msgspec.json.decode(claim))


def submission(tool: AnyTool, worker: WorkerState) -> dict[str, Any] | None:
    """What a worker that has ended submitted. A weak model may only write its call out as text.

    That counts once it has been told to make the call and has not, since text can be a quotation.
    """
    assert worker.outcome
    if worker.outcome.status == "completed":
        return submitted(tool, worker.outcome.answer)
    with contextlib.suppress(msgspec.DecodeError, InvalidArguments):
        if worker.outcome.stop_reason == "stuck" and not worker.calls:
            call = typed_output(worker.last_said, dict[str, Any])
            arguments = call.get("arguments") or call.get("input") or call.get("parameters")
            if call.get("name") == tool.name and isinstance(arguments, dict):
                return tool.parameters.parse(arguments)
    return None
