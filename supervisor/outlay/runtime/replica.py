"""What a supervisor does for its runs because other machines share its journal."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping

import anyio

from outlay.concurrency import task_group
from outlay.engine.books.draft import Withdrawn
from outlay.engine.books.stops import Stop
from outlay.errors import JournalError, RunLost
from outlay.runtime.run import Run
from outlay.store.following import wish_for
from outlay.store.journal import Journal
from outlay_protocol.pulse import Pulse

_LOOK_SECONDS = 0.5
_GATHERING_SECONDS = 0.05


_Share = Callable[[Run], Awaitable[None]]


class Replica:
    def __init__(self, journal: Journal, runs: Mapping[str, Run]) -> None:
        self._journal, self._runs = journal, runs
        self._wished: list[tuple[_Share, Run]] = []
        self._heard = Pulse()

    async def keep_watch(self) -> None:
        async with task_group() as sharing:
            sharing.start_soon(self._heed_journal)
            while True:
                await self._heard.until(lambda: self._wished)
                sharing.start_soon(_unless_it_fails, *self._wished.pop())

    def open_to_followers(self, run: Run) -> contextlib.AbstractContextManager[None]:
        return self._hearing_wishes(run) if self._journal.is_shared else contextlib.nullcontext()

    @contextlib.contextmanager
    def _hearing_wishes(self, run: Run) -> Iterator[None]:
        granted: set[_Share] = set()

        def grant(*wishes: _Share) -> None:
            self._wished += [(wish, run) for wish in wishes if wish not in granted]
            granted.update(wishes)
            self._heard.send()

        hearing = self._journal.signals.hearing
        with (
            hearing(wish_for(run.id, text=False), lambda: grant(_share_news)),
            hearing(wish_for(run.id, text=True), lambda: grant(_share_news, _share_text)),
        ):
            yield

    async def _heed_journal(self) -> None:
        """Stop the runs' clocks while it is away, and halt those that have been taken away."""
        absence = self._journal.absence
        while True:
            for run in self._runs.values():
                run._recorder.clock.set_stopped("journal", bool(absence.cause))
                if run._recorder.log.is_lost:
                    run._controls.halt(Stop("error", str(RunLost(run.id))))
            with anyio.move_on_after(_LOOK_SECONDS):
                await absence.began_or_ended.next().wait()


async def _unless_it_fails(share: _Share, run: Run) -> None:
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
