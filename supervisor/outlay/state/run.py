"""A run's state: a fold over its events, with no I/O. A resume is the same fold, replayed."""

from collections.abc import Iterable

import msgspec

from outlay import events
from outlay.money.ledger import RUN, Ledger
from outlay.state.changed_files import ChangedFiles
from outlay.state.worker import WorkerState
from outlay_protocol.budget import Amount

_ONE_TOOL_CALL = Amount(tool_calls=1)


class RunState:
    def __init__(self, started: events.RunStarted) -> None:
        self.started = started
        self.id, self.task, self.tenant = started.run_id, started.task, started.tenant
        self.budget, self.settings, self.tools = started.budget, started.settings, started.tools
        self.limits = events.limits_in(started)
        self.ledger = Ledger(self.limits.amount)
        self.workers: dict[str, WorkerState] = {}
        self.subtasks: list[str] = []
        """Every subtask of every plan."""
        self.replaced: set[str] = set()
        self.plans = 0
        self.plan_notes = ""
        self.plan_dropped: str | None = None
        self.verdicts: dict[str | None, events.Checked] = {}
        """The verifier's latest, on each subtask and on the answer."""
        self.round = 0
        self.instructions: list[str] = []
        self.approvals: dict[str, events.ApprovalRequested] = {}
        """Those that await a decision."""
        self.approvals_asked = 0
        self.always_allowed: list[tuple[str, str]] = []
        """Each is a tool, and the subject of the call that was approved."""
        self.files = ChangedFiles()
        self.warned = False
        self.largest_loss: events.ModelReplied | None = None
        """Of the calls that were charged a worst case."""
        self.ended: events.RunEnded | None = None
        self.seq, self.elapsed = started.seq, 0.0

    @classmethod
    def replay(cls, history: Iterable[events.AnyEvent]) -> "RunState":
        stream = iter(history)
        first = next(stream)
        assert isinstance(first, events.RunStarted)
        state = cls(first)
        for event in stream:
            state.apply(event)
        return state

    @property
    def plan(self) -> list[WorkerState]:
        """The subtasks that the answer rests on."""
        return [self.workers[name] for name in self.subtasks if name not in self.replaced]

    @property
    def unfinished(self) -> list[str]:
        """The workers that are at work, or that a resume could set to work again."""
        workers = self.workers.values()
        return [w.id for w in workers if not (w.outcome and w.outcome.status == "completed")]

    def children(self, parent: str | None) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.job.parent == parent]

    def apply(self, event: events.AnyEvent) -> None:
        self._account(event)
        self.seq, self.elapsed = event.seq, event.elapsed
        if isinstance(event, events.WorkerEvent):
            self.workers[event.worker].apply(event)
        match event:
            case events.ToolStarted() | events.ToolEnded():
                self.files.apply(event)
            case events.Planned():
                self.plans += 1
                self.plan_notes = event.notes or self.plan_notes
                self.plan_dropped = event.dropped
                self.replaced.update(event.replaces)
                for job in event.subtasks:
                    self.subtasks.append(job.id)
                    self._hire(job)
            case events.ModelReplied() if event.unconfirmed:
                losses = event, self.largest_loss or event
                self.largest_loss = max(losses, key=lambda loss: loss.unconfirmed)
            case events.Reopened():
                for name in event.workers:
                    self.workers[name].reopen()
            case events.Checked(by="verifier"):
                self.verdicts[event.subject] = event
            case events.Hired():
                self._hire(event.job)
            case events.Steered():
                self._steer(event)
            case events.ApprovalRequested():
                self.approvals[event.request.id] = event
                self.approvals_asked += 1
                self.workers[event.worker].calls[event.call_id].approval = event.request.id
            case events.ApprovalDecided():
                self._decide(event)
            case events.Alert(scope="run", level="warning"):
                self.warned = True
            case events.RunResumed():
                self._resume(event)
            case events.RunEnded():
                self.ended = event

    def _account(self, event: events.AnyEvent) -> None:
        match event:
            case events.ModelCalled():
                self.ledger.hold(event.worker, event.seq, event.held)
            case events.ModelReplied():
                self.ledger.settle(event.hold, event.cost, event.unconfirmed)
            case events.ToolStarted(counted=True):
                self.ledger.spend(event.worker, _ONE_TOOL_CALL)
            case events.Allocated():
                self.ledger.allocate(event.worker, event.amount)
            case events.Borrowed():
                self.ledger.borrow(event.worker, event.amount)
            case events.Reclaimed():
                self.ledger.reclaim(event.worker, event.amount, to_pool=event.to_pool)
            case events.RunResumed():
                self.ledger.set_limit(events.limits_in(event).amount)

    def _hire(self, job: events.Job) -> None:
        self.ledger.open(job.id, job.parent or RUN)
        self.workers[job.id] = WorkerState(job, list(self.instructions), list(self.instructions))

    def _steer(self, event: events.Steered) -> None:
        instruction = f"An instruction from the person who set the task: {event.text}"
        if event.worker is None:
            self.instructions.append(instruction)
        for worker in self.workers.values():
            if event.worker in (None, worker.id):
                worker.tell(instruction)

    def _decide(self, event: events.ApprovalDecided) -> None:
        asked, decision = self.approvals.pop(event.approval), event.decision
        call = self.workers[event.worker].calls[asked.call_id]
        call.decision = decision
        if decision.approved and decision.arguments is not None:
            call.arguments = msgspec.json.encode(decision.arguments).decode()
            self.workers[event.worker].notes.append(
                f"A person changed the arguments of your {call.tool} call to {call.arguments}"
            )
        elif decision.approved and decision.always:
            self.always_allowed.append((call.tool, asked.subject))

    def _resume(self, event: events.RunResumed) -> None:
        if event.budget != self.budget:
            self.warned = False
            for worker in self.workers.values():
                worker.budget_told = None
        self.limits = events.limits_in(event)
        self.budget, self.settings, self.tools = event.budget, event.settings, event.tools
        self.round += event.new_round
        self.ended = None
        for name in event.reopened:
            self.workers[name].reopen()
