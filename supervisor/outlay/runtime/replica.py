"""What a supervisor does for its runs because other machines share its journal."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping

import anyio
from anyio.abc import TaskGroup

from outlay.engine.books.draft import Withdrawn
from outlay.engine.books.stops import Stop
from outlay.errors import JournalError, RunLost
from outlay.runtime.run import Run
from outlay.store.following import wish_for
from outlay.store.journal import Journal

_LOOK_SECONDS = 0.25
_GATHERING_SECONDS = 0.05


async def heed_journal(journal: Journal, runs: Mapping[str, Run]) -> None:
    """Stop the runs' clocks while it is away, and halt those that have been taken away."""
    while True:
        for run in runs.values():
            run._recorder.clock.set_stopped("journal", bool(journal.absence.cause))
            if run._recorder.log.is_lost:
                run._controls.halt(Stop("error", str(RunLost(run.id))))
        with anyio.move_on_after(_LOOK_SECONDS if runs else 4 * _LOOK_SECONDS):
            await journal.absence.began_or_ended.next().wait()


@contextlib.contextmanager
def open_to_followers(journal: Journal, run: Run, group: TaskGroup) -> Iterator[None]:
    granted: set[object] = set()

    def grant(*wishes: Callable[[Run], Awaitable[None]]) -> None:
        for wish in {*wishes} - granted:
            granted.add(wish)
            group.start_soon(_unless_it_fails, wish, run)

    hearing = journal.signals.hearing
    with (
        hearing(wish_for(run.id, text=False), lambda: grant(_share_news)),
        hearing(wish_for(run.id, text=True), lambda: grant(_share_news, _share_text)),
    ):
        yield


async def _unless_it_fails(share: Callable[[Run], Awaitable[None]], run: Run) -> None:
    with contextlib.suppress(JournalError):  # The run hears of it before it next spends or acts.
        if not run.state.ended:
            await share(run)


async def _share_news(run: Run) -> None:
    await run._recorder.log.share_news()


async def _share_text(run: Run) -> None:
    """Once the run has ended, its followers have its result."""
    log = run._recorder.log
    await log.share_text("", "replaced")  # They may have some from an earlier owner.
    async for piece in run.text():
        if run.state.ended:
            return
        await log.share_text(piece, piece.reason if isinstance(piece, Withdrawn) else None)
        await anyio.sleep(_GATHERING_SECONDS)
