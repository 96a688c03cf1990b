"""Runs an agent's command for a worker: its brief goes in, and what it prints is its result."""

import signal
import tempfile
from collections.abc import Iterator

import anyio
from anyio.abc import ByteReceiveStream

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.outside.program import Ended, running
from outlay.engine.outside.tab import Tab
from outlay.engine.outside.tabs import Proxy
from outlay.engine.worker import prompts
from outlay.engine.worker.toolkit import why_withheld
from outlay.spec.agents import GOAL
from outlay.state.digest import digest
from outlay.state.worker import WorkerState
from outlay_workers.output import Output

_LONGEST_ARGUMENT = 30_000
"""In characters. Linux takes 128 kB."""
_GOES_ON = "\n[It goes on in standard input.]"
_NO_PICTURE = "[A picture, which can't be shown to you.]"
_TERMINATED = 128 + signal.SIGTERM
_KEPT_OUTPUT, _KEPT_ERRORS = 50_000, 1_000
"""In bytes, at each end."""


async def run_command(worker: WorkerState, recorder: Recorder, proxy: Proxy, tab: Tab) -> Ended:
    state = recorder.state
    agent = state.settings.agents[worker.job.agent or ""]
    assert agent.command
    if why := why_withheld(agent, state.settings, state.tenant):  # A resume may have changed that.
        raise Stop("error", f"Its command was not run, because {why}.")
    told = state.settings.instructions, agent.instructions
    texts = *prompts.opening(worker, digest(state, worker)), *filter(None, told), *_attached(worker)
    brief, argument = "\n\n".join(texts).replace("\0", ""), ""
    if any(GOAL in word for word in agent.command):
        argument, brief = brief[:_LONGEST_ARGUMENT], brief[_LONGEST_ARGUMENT:]
    command = [word.replace(GOAL, argument + _GOES_ON * bool(brief)) for word in agent.command]
    output, errors = Output(_KEPT_OUTPUT, _KEPT_OUTPUT), Output(_KEPT_ERRORS, _KEPT_ERRORS)
    with tempfile.TemporaryFile(buffering=0) as given:
        given.write(brief.encode())
        given.seek(0)
        how = {"stdin": given, "start_new_session": True}
        async with running(command, state.settings.dir, tab, proxy, **how) as process:
            try:
                async with task_group() as reading:
                    reading.start_soon(_read, process.stdout, output)
                    reading.start_soon(_read, process.stderr, errors)
                status = await process.wait()
            except anyio.get_cancelled_exc_class():  # What it printed may be all that it found.
                printed = output.text().strip()
                recorder.emit(events.ProgramEnded(worker.id, _TERMINATED, printed, False, []))
                raise
    return Ended.exited(status, output.text().strip(), errors.text().strip())


def _attached(worker: WorkerState) -> Iterator[str]:
    for each in worker.attachments:
        yield f"Attached: {each.name}"
        yield from (part if isinstance(part, str) else _NO_PICTURE for part in each.parts)


async def _read(stream: ByteReceiveStream | None, output: Output) -> None:
    assert stream
    async for chunk in stream:
        output.add(chunk)
