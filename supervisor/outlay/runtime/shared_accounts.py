"""The accounts on which a server pays for its tenants' own programs, within each one's cap.

A tenant's requests share a run until they pause, so that `outlay runs` stays readable.
"""

import functools
from collections import defaultdict

import anyio

from outlay.engine.outside.passage import Client
from outlay.engine.outside.program import Ended
from outlay.engine.outside.request import OutsideRequest
from outlay.engine.outside.tab import Tab
from outlay.money.caps import SHARED_ACCOUNT, today
from outlay.runtime.account import Visit
from outlay.runtime.dispatcher import Dispatcher
from outlay.runtime.intake import NewAccount
from outlay_protocol.budget import Budget

_IDLE_SECONDS, _LONGEST_SECONDS, _LOOK_SECONDS = 120.0, 3_600.0, 0.25
_NAME = "Calls of the Messages API"


class _SharedVisit(Visit):
    def __init__(self, cap: float, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._cap, self._day, self._dispatcher = cap, today(), dispatcher
        self._began = self._last_busy = anyio.current_time()
        self.is_over = False

    def serves(self, cap: float) -> bool:
        """Its budget is the cap, which may since have been raised, or have started afresh."""
        now = anyio.current_time()
        is_old = now > min(self._began + _LONGEST_SECONDS, self._last_busy + _IDLE_SECONDS)
        is_stale = (cap, today()) != (self._cap, self._day)
        self.is_over |= is_old or is_stale or self._dispatcher.closing
        return not self.is_over

    async def take(self, request: OutsideRequest, client: Client) -> None:
        assert self.tab
        try:
            await self.tab.take(request, client)
        finally:
            self._last_busy = anyio.current_time()

    async def _stay(self, tab: Tab) -> Ended:
        tab.stopping.is_shared = True
        try:
            while not tab.is_idle or self.serves(self._cap):
                await anyio.sleep(_LOOK_SECONDS)
        finally:
            self.is_over = True
        return Ended(0)


class SharedAccounts:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._visits: dict[str, _SharedVisit] = {}
        new_lock = functools.partial(anyio.Lock, fast_acquire=True)
        self._opening: defaultdict[str, anyio.Lock] = defaultdict(new_lock)

    async def pay(self, tenant: str, cap: float, request: OutsideRequest, client: Client) -> None:
        async with self._opening[tenant]:
            visit = self._visits.get(tenant)
            if not (visit and visit.serves(cap)):
                visit = _SharedVisit(cap, self._dispatcher)
                asked = NewAccount(_NAME, Budget(usd=cap), tenant, {}, SHARED_ACCOUNT)
                await visit.tab_in(await self._dispatcher.host(asked, visit))
                self._visits[tenant] = visit
        await visit.take(request, client)
