"""Acts on a run by its id, from any process, whether or not one is running it."""

import anyio

from outlay import events
from outlay.engine.books.clock import Clock
from outlay.engine.books.recorder import Recorder
from outlay.engine.run import recovery
from outlay.errors import Conflict
from outlay.snapshots import turns
from outlay.spec.commands import Cancel, Steer, check_command
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay.store.owners import Tenure
from outlay.store.records import UNDER_WAY

_UNFINISHED = (*UNDER_WAY, "waiting", "parked", "interrupted")
_DELIVERY_SECONDS, _LOOK_AGAIN_SECONDS = 2.0, 0.02


async def cancel(journal: Journal, run_id: str, worker: str | None = None) -> None:
    """A running or queued run ends within a moment. One that is parked or interrupted ends now."""
    record = await journal.record(run_id)
    if record.status not in _UNFINISHED:
        raise Conflict(f"Run {run_id} has ended already ({record.status}).", run_id)
    if worker is not None:
        check_command(Cancel(worker), (await journal.state(run_id)).unfinished)
    while not await journal.mail.send_to_owner(run_id, Cancel(worker)):
        if await _cancel_if_idle(journal, run_id, worker):
            return


async def cancel_for_sure(journal: Journal, run_id: str, worker: str | None = None) -> None:
    """As `cancel`, but if the run's owner stops or turns out to be dead before it hears, act."""
    await cancel(journal, run_id, worker)
    with anyio.move_on_after(_DELIVERY_SECONDS + 2 * journal.lease):
        while letters := await journal.mail.copies_of(run_id, Cancel(worker)):
            if (status := (await journal.record(run_id)).status) not in UNDER_WAY:
                if status in _UNFINISHED and await _cancel_if_idle(journal, run_id, worker):
                    await anyio.amap(journal.mail.discard, letters)
                return
            await anyio.sleep(_LOOK_AGAIN_SECONDS)


async def _cancel_if_idle(journal: Journal, run_id: str, worker: str | None) -> bool:
    async with journal.new_owner() as owner:
        with anyio.CancelScope(shield=True):
            try:
                tenure = await journal.claim(run_id, owner, to_run=False)
            except Conflict:  # Another has just taken it up.
                return False
            await _cancel_idle(journal, await journal.state(run_id), tenure, worker)
            await journal.release(run_id, owner, tenure)
    return True


async def _cancel_idle(
    journal: Journal, state: RunState, tenure: Tenure, worker: str | None
) -> None:
    turns.forfeit(journal.snapshots.of(state.settings.dir, state.id))
    if not state.ended or state.ended.parked or state.ended.result.status == "waiting":
        log = journal.log_of(state, tenure)
        books = Recorder(state, log, journal.redactor, Clock(state.elapsed))
        await (recovery.cancel_worker(books, worker) if worker else recovery.abandon(books))


def check_steerable(started: events.AnyEvent) -> None:
    if isinstance(started, events.RunStarted) and started.settings.account:
        run_id = started.run_id
        raise Conflict(f"Run {run_id} is an outside program's, which can't be steered.", run_id)


async def steer(
    journal: Journal, run_id: str, text: str, *, worker: str | None = None, interrupt: bool = False
) -> None:
    """A run that isn't running gets the instruction when it is resumed."""
    if (await journal.record(run_id)).status == "completed":
        raise Conflict(f"Run {run_id} is complete.", run_id)
    for started in await journal.page(run_id, 0, most=1):
        check_steerable(started)
    workers = () if worker is None else (await journal.state(run_id)).unfinished
    letter = await journal.mail.send(run_id, check_command(Steer(text, worker, interrupt), workers))
    # The run may be ending just now, and the sender should not believe that it heard.
    with anyio.move_on_after(_DELIVERY_SECONDS):
        while (status := (await journal.record(run_id)).status) in (*UNDER_WAY, "completed"):
            if not await journal.mail.is_waiting(letter):
                return
            if status == "completed":
                await journal.mail.discard(letter)
                message = f"Run {run_id} was complete before the instruction reached it."
                raise Conflict(message, run_id)
            await anyio.sleep(_LOOK_AGAIN_SECONDS)
