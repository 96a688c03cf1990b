"""Caps that hold across supervisors. Each call is reserved in the store before it leaves."""

import builtins
import contextlib
import shlex
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

import anyio

from outlay.cluster.account import Account
from outlay.cluster.accounts import Accounts
from outlay.cluster.connection import RETRY_SECONDS, Connection, Unreachable
from outlay.concurrency import task_group
from outlay.engine.books.stops import Fatal
from outlay.errors import Busy
from outlay.money.caps import Grant, Period, Tenant, check_cap
from outlay.spec.settings import DEFAULT_TENANT
from outlay.store.journal import Journal
from outlay_protocol.budget import NANO, nano_dollars
from outlay_protocol.errors import UsageError
from outlay_protocol.pulse import Pulse

_FAREWELL_SECONDS = 3.0
_LEASES_A_HOLD = 2


@dataclass
class _Dealings:
    """This supervisor's business with one account. Each write carries all that is waiting."""

    turn: anyio.Lock = field(default_factory=anyio.Lock)
    wanted: dict[str, tuple[int, int]] = field(default_factory=dict)
    granted: dict[str, Grant] = field(default_factory=dict)
    costs: dict[str, int] = field(default_factory=dict)
    was_capped: bool = False


class SharedTenants(anyio.AsyncContextManagerMixin):
    def __init__(self, connection: Connection, journal: Journal) -> None:
        self._accounts, self._local = Accounts(connection), journal.tenants
        self._journal_is_shared = journal.is_shared
        self._settings = connection.settings
        self._dealings: defaultdict[str, _Dealings] = defaultdict(_Dealings)
        self._settled = Pulse()
        self._adopted: set[str] = set()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with task_group() as group:
            group.start_soon(self._keep_up)
            yield self
            with anyio.move_on_after(_FAREWELL_SECONDS):
                await self._settled.until(lambda: not self._owing())
            group.cancel_scope.cancel()

    async def set(
        self, name: str, *, usd: float | None = None, per: Period | None = None
    ) -> Tenant:
        """Create a tenant, or change what is given and keep the rest."""
        check_cap(name, usd, per)

        def edit(account: Account | None) -> Account:
            account = account or Account()
            account.cap = account.cap if usd is None else nano_dollars(usd)
            account.per = per or account.per
            return account

        async with self._asking():
            await self._accounts.change(name, edit)
        await self._local.adopt(name, None)
        await self.admit(name)
        return await self.get(name)

    async def get(self, name: str) -> Tenant:
        """The cap and spend are as in NATS. The limits on runs are the journal's."""
        account = await self._account(name)
        if account.cap is None and self._journal_is_shared:
            return await self._local.get(name)
        spent, held = account.totals()
        here = next((each for each in await self._local.list() if each.name == name), None)
        return Tenant(
            name=name,
            usd=None if account.cap is None else account.cap / NANO,
            per=account.per,
            runs_per_minute=here.runs_per_minute if here else None,
            runs_at_once=here.runs_at_once if here else None,
            spent_usd=spent / NANO,
            held_usd=held / NANO,
        )

    async def list(self) -> builtins.list[Tenant]:
        async with self._asking():
            names = await self._accounts.names()
        if self._journal_is_shared:
            names += [tenant.name for tenant in await self._local.list()]
        tenants = []
        for name in sorted({*names, DEFAULT_TENANT}):
            with contextlib.suppress(UsageError):  # Its key was deleted.
                tenants.append(await self.get(name))
        return tenants

    async def admit(self, name: str) -> None:
        """Refuse a tenant that the store lacks, and have the journal remember a cap's place."""
        capped = (await self._account(name)).cap is not None
        if capped or not self._journal_is_shared:
            await self._local.adopt(name, self._settings.address if capped else None)

    async def reserve(
        self, tenant: str, hold: str, least: int, most: int, waiting: Callable[[], None]
    ) -> Grant:
        """However this ends, the hold must then be settled."""
        dealings, problem = self._dealings[tenant], None
        dealings.wanted[hold] = least, most
        with anyio.move_on_after(self._settings.patience):
            while hold not in dealings.granted:
                try:
                    await self._sync(tenant, unless=lambda: hold in dealings.granted)
                    if hold not in dealings.granted:
                        raise Fatal(self._unknown(tenant))
                except Unreachable as error:
                    if not problem:
                        waiting()
                    problem = error
                    await anyio.sleep(RETRY_SECONDS)
            if dealings.was_capped and tenant not in self._adopted:  # It was capped in mid-run.
                await self._local.adopt(tenant, self._settings.address)
                self._adopted.add(tenant)
            return dealings.granted[hold]
        raise Fatal(
            f"The shared caps at {self._settings.address} were out of reach for"
            f" {self._settings.patience:g} s ({problem or 'no answer'}), so spending has stopped."
        )

    def settle(self, tenant: str, hold: str, cost: int) -> None:
        """It reaches the store as soon as it can. Until then the worst case stands."""
        dealings = self._dealings[tenant]
        dealings.wanted.pop(hold, None)
        dealings.granted.pop(hold, None)
        dealings.costs[hold] = cost
        self._settled.send()

    async def _account(self, name: str) -> Account:
        check_cap(name, None, None)
        if await self._local.is_shared(name):
            self._dealings[name].was_capped = True
        async with self._asking():
            account = await self._sync(name)
        if account is None:
            raise UsageError(self._unknown(name))
        return account

    async def _sync(
        self, tenant: str, unless: Callable[[], bool] = lambda: False
    ) -> Account | None:
        """Settle, renew and reserve in one write. None if the store has lost the tenant's cap."""
        dealings = self._dealings[tenant]
        found: Account | None = None
        costs: dict[str, int] = {}
        grants: dict[str, Grant] = {}

        def edit(account: Account | None) -> Account | None:
            nonlocal found, costs, grants
            # A shared journal holds every supervisor to its own caps, and knows its own tenants.
            may_be_missing = tenant == DEFAULT_TENANT or self._journal_is_shared
            found = account or (Account() if may_be_missing else None)
            costs, grants = dict(dealings.costs), {}
            if not found or (dealings.was_capped and found.cap is None):
                found = None
                return None
            dealings.was_capped = found.cap is not None
            until = time.time() + _LEASES_A_HOLD * self._settings.lease
            found.tidy()
            for hold, cost in costs.items():
                found.settle(hold, cost)
            for hold in dealings.granted.keys() & found.holds.keys():
                found.holds[hold].until = until
            for hold, (least, most) in dealings.wanted.items():
                grants[hold] = found.reserve(hold, least, most, until)
            # Even a write that changes nothing shuts out an earlier one that is still on its way.
            return found if costs or grants or dealings.granted else None

        async with dealings.turn:
            if not unless():
                await self._accounts.change(tenant, edit)
            for hold in costs:
                del dealings.costs[hold]
            for hold in grants.keys() & dealings.wanted.keys():
                del dealings.wanted[hold]
                dealings.granted[hold] = grants[hold]
        self._settled.send()
        return found

    async def _keep_up(self) -> None:
        while True:
            with anyio.move_on_after(self._settings.lease / 3):
                await self._settled.until(self._owing)
            for tenant, dealings in list(self._dealings.items()):
                try:
                    if dealings.costs or dealings.granted:
                        await self._sync(tenant)
                except Unreachable:
                    await anyio.sleep(RETRY_SECONDS)

    def _owing(self) -> bool:
        return any(dealings.costs for dealings in self._dealings.values())

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        try:
            with anyio.fail_after(self._settings.patience):
                yield
        except (Unreachable, TimeoutError) as error:
            cause = str(error) or "no answer"
            message = f"The shared caps at {self._settings.address} are out of reach ({cause})."
            raise Busy(message, 5) from error

    def _unknown(self, tenant: str) -> str:
        lack = "has lost the cap of" if self._dealings[tenant].was_capped else "has no"
        return (
            f"The store at {self._settings.address} {lack} tenant {tenant!r}:"
            f" run `outlay tenant set {shlex.quote(tenant)} --usd DOLLARS --nats URL`."
        )
