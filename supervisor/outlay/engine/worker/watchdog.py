"""Runs a batch of cleared calls under their time limits, and kills a process that passes one."""

import math
from collections.abc import Callable

import anyio
import anyio.lowlevel
import msgspec

from outlay import events
from outlay.concurrency import task_group
from outlay.engine.books.interruptions import cut_short
from outlay.engine.books.recorder import Recorder
from outlay.engine.worker.history import Cover
from outlay.engine.worker.process_slot import ProcessSlot, WorkerLost
from outlay.engine.worker.tool_gate import Cleared
from outlay_protocol.envelope import Envelope, decode_envelope
from outlay_protocol.messages import Endpoint, Finished, Proceed, Warrant
from outlay_protocol.text import well_formed
from outlay_workers.toolbox import Toolbox

Report = Callable[[Cleared, Envelope, Finished | None], None]


class Watchdog:
    def __init__(
        self, worker: str, slot: ProcessSlot, hosted: Toolbox, report: Report, recorder: Recorder
    ) -> None:
        self._worker, self._slot, self._hosted, self._report = worker, slot, hosted, report
        self._emit, self._log = recorder.emit, recorder.log
        self._clock, self._suspended = recorder.clock, recorder.clock.suspended
        self._on_other_machines = bool(recorder.state.settings.nats)

    async def run(self, batch: list[Cleared], cover: Cover, endpoints: dict[str, Endpoint]) -> bool:
        """Returns whether the process lived through it."""
        remote = {each.call.id: each for each in batch if not each.tool.host}
        await self._log.confirm()
        proceed = Proceed(list(remote), cover.shields)
        if not self._on_other_machines:  # Hosts have leases of their own, and other clocks.
            until = self._log.tenure.until
            warrant = None if until == math.inf else Warrant(until, cover.mark)
            proceed = Proceed(list(remote), cover.shields, endpoints, warrant)
        if len(remote) == len(batch):
            return await self._watch(remote, proceed)
        async with task_group() as hosting:
            for each in batch:
                if each.tool.host:
                    hosting.start_soon(self._run_here, each, endpoints.get(each.call.id))
            survived = await self._watch(remote, proceed)
        for each in batch:
            if each.tool.host and each.call.result is None:  # It raised a cancellation of its own.
                self._report(each, cut_short(each.call, "exception", "It cancelled itself."), None)
        return survived

    async def kill(self, reason: str, preparing: str | None = None) -> str:
        ending = await self._slot.kill()
        reason = well_formed(reason or ending or "it went away")
        self._emit(events.WorkerKilled(self._worker, reason, self._slot.lapsed, preparing))
        return reason

    async def _watch(self, running: dict[str, Cleared], proceed: Proceed) -> bool:
        began = anyio.current_time() - self._suspended()
        try:
            await self._slot.proceed(proceed)
            while running:
                first = min(running.values(), key=lambda each: each.tool.timeout)
                asleep = self._suspended()
                with anyio.CancelScope(deadline=began + asleep + first.tool.timeout) as limit:
                    await self._take_result(running)
                # If it was this process that stood still, the result may be waiting.
                if limit.cancelled_caught and self._suspended() == asleep:
                    # Reads that ran beside it stay unanswered, and so run again on a fresh process.
                    await self.kill(
                        f"{first.tool.name} ran past its {first.tool.timeout:g} s limit"
                    )
                    self._report(first, _timed_out(first), None)
                    return False
        except WorkerLost as lost:
            message = f"The process running this call was lost: {await self.kill(str(lost))}."
            for each in running.values():
                self._report(each, cut_short(each.call, "crash", message, retryable=True), None)
            return False
        return True

    async def _take_result(self, running: dict[str, Cleared]) -> None:
        message = await self._slot.receive()
        if not isinstance(message, Finished) or message.call_id not in running:
            raise WorkerLost(f"it sent {type(message).__name__} out of turn")
        try:
            result = decode_envelope(message.result)
        except (msgspec.DecodeError, RecursionError) as error:
            raise WorkerLost(f"it sent a malformed result: {error}") from error
        self._report(running.pop(message.call_id), result, message)

    async def _run_here(self, each: Cleared, endpoint: Endpoint | None) -> None:
        await self._log.confirm()
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self._clock.move_on_at(self._clock.now() + each.tool.timeout):
            finished = await self._hosted.run(each.call.id, endpoint=endpoint)
            return self._report(each, decode_envelope(finished.result), finished)
        return self._report(each, _timed_out(each), None)


def _timed_out(each: Cleared) -> Envelope:
    message = f"It ran past its limit of {each.tool.timeout:g} s, and was stopped."
    return cut_short(each.call, "timeout", message, retryable=True)
