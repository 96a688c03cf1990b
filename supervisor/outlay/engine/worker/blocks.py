"""A worker's report that the sandbox keeps it from its goal."""

import shlex

import msgspec

from outlay.engine.books.stops import Stop
from outlay.engine.worker.own_tools import report_blocked
from outlay.spec.settings import exposure
from outlay.state.run import RunState
from outlay_protocol.text import one_line


def stop_for(report: str) -> Stop:
    reason, flags = _read(report)
    return Stop("blocked", f"{reason} This may help: {' '.join(flags)}" if flags else reason)


def flags_that_would_help(state: RunState) -> list[str]:
    reports = filter(None, (worker.blocked_by for worker in state.workers.values()))
    return list(dict.fromkeys(flag for report in reports for flag in _read(report)[1]))


def _read(report: str) -> tuple[str, list[str]]:
    said = report_blocked.parameters.parse(msgspec.json.decode(report))
    flags = [f"--expose {shlex.quote(exposure(entry))}" for entry in said["expose"]]
    return one_line(said["reason"], 1_000), flags
