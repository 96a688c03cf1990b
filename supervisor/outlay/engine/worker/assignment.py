"""The terms on which one worker works: its model, tools, deadline, and claim on the budget."""

from outlay import events
from outlay.engine.worker import own_tools, prompts
from outlay.engine.worker.session import Session
from outlay.model.request import Preamble
from outlay.money import policy
from outlay.money.prices import Tariff
from outlay.state.worker import SUBMIT_TOOLS, WorkerState
from outlay_protocol.budget import NOTHING, Amount
from outlay_workers.tools import AnyTool


class Assignment:
    def __init__(self, session: Session, worker: WorkerState) -> None:
        self.session, self.worker = session, worker
        job, settings = worker.job, session.settings
        self.account = session.state.ledger[worker.id]
        self.depth = sum(1 for _ in self.account.lineage()) - 2
        self.submit_tool = SUBMIT_TOOLS.get(job.role)
        works = job.role in ("worker", "repair")

        own = self._own_tools()
        self.host_tools = {**session.services.host_tools, **{tool.name: tool for tool in own}}
        given = [
            tool
            for tool in sorted(session.tools, key=lambda tool: tool.name)
            if (job.tools is None or tool.name in job.tools)
            and (works or (self.submit_tool and tool.effect == "read"))
        ]
        self.tools = {spec.name: spec for spec in [*given, *(tool.spec for tool in own)]}

        model = (works and settings.worker_model) or settings.model
        system = prompts.system(job.role, session.state)
        self.preamble = Preamble(model, system, list(self.tools.values()))
        self.context_window = settings.context_window or self.tariff.context_window

        # The reserve is for those who write or judge the run's answer.
        self.closes = job.role in ("closer", "verifier") and not job.parent
        self._alone = (
            works and not job.parent and (job.role == "repair" or len(session.state.plan) == 1)
        )
        self.set_times()

    @property
    def tariff(self) -> Tariff:
        return self.session.tariff(self.preamble.model)

    def reserve(self, purpose: events.Purpose) -> Amount:
        """What it must leave for those who come after."""
        reserve = self.session.treasury.reserve
        if self.worker.job.role == "planner":
            return policy.kept_from_planner(self.session.state.ledger.run.unspent + self._used)
        if self.closes or (purpose == "wrap_up" and self._alone):
            return NOTHING
        if purpose == "wrap_up":  # The closing call is the shorter for it.
            return Amount(reserve.nano_usd // 2, reserve.tokens // 2, reserve.steps)
        return reserve

    def purse(self, purpose: events.Purpose = "work") -> policy.Purse:
        return self.session.treasury.purse(self.worker.id, self.reserve(purpose))

    def available(self) -> Amount:
        """What it has, and could borrow. A planner should do with its share."""
        if self.worker.job.role == "planner":
            return self.account.allocated.beyond(self._used)
        return self.purse().spendable

    def seconds_left(self) -> float:
        return self.deadline - self.session.clock.now()

    @property
    def _used(self) -> Amount:
        """What was lost to an outage is the whole run's loss, and doesn't count against it."""
        return self.account.spent - Amount(self.account.unconfirmed)

    def _own_tools(self) -> list[AnyTool]:
        session, role = self.session, self.worker.job.role
        if role == "planner":
            usable = [
                w.id for w in session.state.plan if w.outcome and w.outcome.status != "failed"
            ]
            return [own_tools.plan_submission(session.tool_names, usable)]
        if role == "verifier":
            return [own_tools.submit_verdict]
        return [own_tools.delegate] if role != "closer" and session.may_delegate else []

    def set_times(self) -> None:
        """Each level stops a little before the one above it, which needs its last words."""
        end, reserve, now = (
            self.session.deadline,
            self.session.reserve_time,
            self.session.clock.now(),
        )
        self.deadline = end if self.closes else end - reserve * (1 + self.depth / 4)
        self.wrap_up_by = end if self._alone else self.deadline + reserve / (4 if self.depth else 2)
        self.latest = self.deadline
        """A planner's deadline is sooner, unless an outage holds it up."""
        self.submit_by = now + 0.75 * (self.deadline - now)
        if self.worker.job.role == "planner":
            # Cutting a call short costs its worst case, so it is asked well before it is stopped.
            self.submit_by = now + policy.PLANNER_SHARE * (end - now)
            self.deadline = min(self.deadline, now + 2 * (self.submit_by - now))
