"""A budget that the application's own agents spend, through any client of the Messages API."""

import contextlib
from collections.abc import AsyncIterator
from functools import cached_property
from typing import TYPE_CHECKING

import anyio

from outlay.concurrency import task_group
from outlay.engine.outside.program import Ended
from outlay.engine.outside.tab import Tab
from outlay.engine.outside.tabs import Proxy
from outlay.engine.run.outcome import spent_from
from outlay.runtime.dispatcher import Dispatcher
from outlay.runtime.intake import NewAccount
from outlay.runtime.run import Run
from outlay_protocol.errors import OutlayError, UsageError
from outlay_protocol.messages import Endpoint
from outlay_protocol.result import Result, Spent, StopReason

if TYPE_CHECKING:
    import anthropic


class Account:
    def __init__(self, run: Run, tab: Tab, endpoint: Endpoint, proxy: Proxy) -> None:
        self._run, self._tab, self._endpoint, self._proxy = run, tab, endpoint, proxy
        self.run_id, self.url, self.token = run.id, endpoint.url, endpoint.token
        self._is_open = True

    @cached_property
    def client(self) -> "anthropic.AsyncAnthropic":
        from outlay_workers.clients import async_client

        return async_client(self._endpoint)

    @property
    def env(self) -> dict[str, str]:
        """A subprocess's whole environment: this one's, with the token in place of the key."""
        return self._proxy.environment(self._endpoint)

    @property
    def spent(self) -> Spent:
        return spent_from(self._run.state.ledger.run, self._run.elapsed)

    @property
    def stopped(self) -> StopReason | None:
        """Why Outlay has wrapped up, cut or refused its calls, if it has."""
        if ended := self._run.state.ended:
            return None if ended.result.stop_reason == "done" else ended.result.stop_reason
        return stop.reason if (stop := self._tab.stopping.why_short) else None

    async def result(self) -> Result:
        """The run's, once the block has ended."""
        if self._is_open and not self._run.done:
            raise UsageError("An account has a result only after its block: see `spent` for now.")
        return await self._run.result()

    async def _close(self) -> None:
        self._is_open = False
        if "client" in vars(self):
            with anyio.CancelScope(shield=True):
                await self.client.close()


class Visit:
    """An account's guest, which stays until it is told to leave."""

    def __init__(self) -> None:
        self.tab: Tab | None = None
        self._arrived, self._left = anyio.Event(), anyio.Event()
        self._ended = Ended(0)

    async def __call__(self, tab: Tab) -> Ended:
        self.tab = tab
        self._arrived.set()
        return await self._stay(tab)

    async def tab_in(self, run: Run) -> Tab:
        async def end_of_run() -> None:
            await run.result()
            self._arrived.set()

        async with task_group() as watching:
            watching.start_soon(end_of_run)
            await self._arrived.wait()
            watching.cancel_scope.cancel()
        if not self.tab:
            raise OutlayError(f"The account could not be opened: {(await run.result()).answer}")
        return self.tab

    def leave(self, error: BaseException | None = None) -> None:
        self._ended = Ended(1, failure=f"Its block raised {error!r:.500}.") if error else Ended(0)
        self._left.set()

    async def _stay(self, tab: Tab) -> Ended:
        await self._left.wait()
        return self._ended


@contextlib.asynccontextmanager
async def opened(dispatcher: Dispatcher, asked: NewAccount) -> AsyncIterator[Account]:
    proxy, visit = dispatcher.intake.services.proxy, Visit()
    run = await dispatcher.host(asked, visit)
    try:
        tab = await visit.tab_in(run)
        with proxy.endpoint_for(tab) as endpoint:
            account = Account(run, tab, endpoint, proxy)
            try:
                yield account
            finally:
                await account._close()
        visit.leave()
    except Exception as error:
        visit.leave(error)
        raise
    except BaseException:
        run.cancel()
        raise
    finally:
        with anyio.CancelScope(shield=True):
            await run.result()
