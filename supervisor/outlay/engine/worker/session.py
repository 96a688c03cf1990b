"""One stretch of a run, from its start or resume to its end: what all its workers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import anyio

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Stop
from outlay.engine.books.treasury import Treasury
from outlay.engine.worker.own_tools import delegate
from outlay.guards.permissions import Permissions
from outlay.guards.repeats import Changes
from outlay.money import policy
from outlay.money.prices import Tariff, Usage
from outlay.pool.fair_share import Holder
from outlay.pool.pool import Workers
from outlay.spec.approvals import Approver, PlanReviewer
from outlay.spec.commands import Cancel, Command, Decide, Steer
from outlay.spec.settings import Check
from outlay.store.journal import Journal
from outlay_protocol.result import Result
from outlay_workers.tools import AnyTool

if TYPE_CHECKING:
    from outlay.cluster.shared_tenants import SharedTenants
    from outlay.model.gateway import Gateway

_USUAL_TOKENS_A_SECOND = 50


@dataclass(frozen=True)
class Services:
    """What a supervisor lends to each of its runs."""

    gateway: "Gateway"
    pool: Workers
    journal: Journal
    host_tools: Mapping[str, AnyTool]
    approver: Approver | None
    plan_reviewer: PlanReviewer | None
    shared_tenants: "SharedTenants | None" = None


class Session:
    def __init__(
        self,
        recorder: Recorder,
        services: Services,
        checks: Sequence[Check],
        output: Any,
        start_after: float = 0.0,
        stopped_before: Result | None = None,
    ) -> None:
        """`stopped_before` is the result that it resumes from, if a limit ended that."""
        self.recorder, self.services, self.checks, self.output = recorder, services, checks, output
        self.state, self.clock = recorder.state, recorder.clock
        self.emit, self.commit = recorder.emit, recorder.commit
        self.settings, self.start_after = self.state.settings, start_after
        self.permissions = Permissions(self.settings)
        self.tools = self.permissions.offered(self.state.tools)
        self.may_delegate = self.settings.delegate and bool(
            self.permissions.offered([delegate.spec])
        )
        self.tool_names = [tool.name for tool in self.tools] + [delegate.name] * self.may_delegate
        self.treasury = Treasury(recorder, self._on_stall)
        self.holder = Holder(self.state.tenant, self.state.id)
        self.slots = anyio.Semaphore(self.settings.workers, fast_acquire=True)
        self.changes = Changes()
        self.stopped_before = stopped_before

        self.deadline = self.state.limits.seconds
        self.reserve_time = policy.reserve_time(max(self.deadline - self.clock.now(), 0))

        self.scope = anyio.CancelScope()
        self.halted: Stop | None = None
        self.parked = self.paused = False
        self.cancelled_workers: set[str] = set()
        self.worker_scopes: dict[str, anyio.CancelScope] = {}
        self.tool_scopes: dict[str, anyio.CancelScope] = {}

    @property
    def stands_still(self) -> bool:
        """It was resumed after meeting a limit, and has got no further since."""
        before, spent = (
            self.stopped_before and self.stopped_before.spent,
            self.state.ledger.run.spent,
        )
        return bool(before and (before.steps, before.tool_calls) == (spent.steps, spent.tool_calls))

    @property
    def short_of_time(self) -> bool:
        """A stated deadline would come before the money ran out, if workers took turns."""
        if not self.state.budget.deadline:
            return False
        run, now = self.state.ledger.run, self.clock.now()
        writing = Usage(output=int(_USUAL_TOKENS_A_SECOND * (self.deadline - now)))
        tariff = self.tariff(self.settings.worker_model or self.settings.model)
        too_slow_so_far = now / self.deadline > run.spent.nano_usd / run.limit.nano_usd
        return too_slow_so_far or tariff.cost(writing) < run.unspent.nano_usd

    def tariff(self, model: str) -> Tariff:
        return self.services.gateway.tariff(model, self.settings.price_of(model))

    def redact(self, text: str) -> str:
        return self.services.gateway.redact(text)

    def holds_key(self, content: bytes) -> bool:
        text = content.decode("latin-1")
        return self.redact(text) != text

    def halt(self, stop: Stop, *, parked: bool = False) -> None:
        """End the run now, with no more model calls."""
        # A person's cancel also ends a run that was only about to park.
        if not self.halted or (stop.reason == "cancelled" and not parked):
            self.halted, self.parked = stop, parked
            self.scope.cancel()

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.clock.set_stopped("paused", paused)
        self.recorder.changed.send()

    async def until_unpaused(self) -> None:
        await self.recorder.changed.until(lambda: not self.paused)

    def hears(self, command: Command) -> bool:
        """If not, the command stays in the journal for the run's next session."""
        return not self.state.ended and (not self.halted or command == Cancel())

    def obey(self, command: Command) -> None:
        match command:
            case Cancel(None):
                self.halt(Stop("cancelled"))
            case Cancel(str(worker)):
                self.cancelled_workers.add(worker)
                if scope := self.worker_scopes.get(worker):
                    scope.cancel()
                self.recorder.changed.send()
            case Steer(text, worker, interrupt):
                self.emit(events.Steered(self.redact(text), worker))
                for name, scope in self.tool_scopes.items():
                    if interrupt and worker in (None, name):
                        scope.cancel()
            case Decide(approval, decision) if approval in self.state.approvals:
                asker = self.state.approvals[approval].worker
                self.emit(events.ApprovalDecided(asker, approval, decision))
                self.clock.set_stopped("person", False)

    def _on_stall(self, stalled: bool) -> None:
        self.clock.set_stopped("person", stalled)
        if stalled and not self.services.approver:
            self.halt(Stop("approval"))
