"""A run's state: a fold over its events, with no I/O. A resume is the same fold, replayed."""

from collections.abc import Iterable

import msgspec

from outlay import events
from outlay.guards.repeats import Changes, Repeats
from outlay.money.ledger import RUN, Ledger, LedgerError
from outlay.spec import format_1
from outlay.spec.roles import WORKER_INSTRUCTIONS, CastAgent, Role, agents_for, cast
from outlay.state import moves, phases
from outlay.state.changed_files import ChangedFiles
from outlay.state.phases import IllegalEvent
from outlay.state.worker import WorkerState
from outlay_protocol.budget import PARTS, Amount
from outlay_protocol.result import LIMITS, Result

INSTRUCTION = "An instruction from the person who set the task: "
_ONE_TOOL_CALL = Amount(tool_calls=1)


class RunState:
    def __init__(self, started: events.RunStarted) -> None:
        self.started = started
        self.id, self.task, self.tenant = started.run_id, started.task, started.tenant
        self.budget, self.settings, self.tools = started.budget, started.settings, started.tools
        self.earlier = started.earlier
        self.attachments = [
            *(self.earlier.attachments if self.earlier else ()),
            *started.attachments,
        ]
        self.recap = started.earlier.recap if started.earlier else ""
        self.limits = events.limits_in(started)
        self.ledger = Ledger(self.limits.amount)
        self.calls_in_flight: dict[int, events.ModelCalled] = {}
        """By the name of their holds."""
        self.fees_held: dict[int, events.FeeHeld] = {}
        self.fallbacks: list[events.FellBack] = []
        self.agents = self._agents()
        self.workers: dict[str, WorkerState] = {}
        self.subtasks: list[str] = []
        """Every subtask of every plan."""
        self.replaced: set[str] = set()
        self.plans = 0
        self.plan_notes = ""
        self.plan_dropped: str | None = None
        self.verdicts: dict[str | None, events.Checked] = {}
        """The verifier's latest, on each subtask and on the answer."""
        self.answer_rejected = False
        """By the last check or verifier to look at it."""
        self.round = 0
        self.instructions: list[str] = []
        self.unheard: dict[str, str | None] = {}
        """The instructions that have yet to reach a worker who could act on them, and for whom."""
        self.approvals: dict[str, events.ApprovalRequested] = {}
        """Those that await a decision."""
        self.approvals_asked = 0
        self.always_allowed: list[tuple[str, str]] = []
        """Each is a tool, and the subject of the call that was approved."""
        self.files = ChangedFiles()
        self.sandboxed: bool | None = None
        """Whether it has commands, and a sandbox for them. None if no survey was made."""
        self.conventions = ""
        self.tried: dict[str, events.Tried] = {}
        self.uncovered: str | None = None
        self._changes = Changes()
        self.warned = self.has_acted = False
        self.overran = False
        """A call has cost more than was held for it."""
        self.largest_loss: events.ModelReplied | None = None
        """Of the calls that were charged a worst case."""
        self.stopped_before: Result | None = None
        """The result that it was last resumed from, if a limit had ended it."""
        self.ended: events.RunEnded | None = None
        self.seq, self.elapsed = started.seq, 0.0

    @classmethod
    def replay(cls, history: Iterable[events.AnyEvent]) -> "RunState":
        stream = iter(history)
        if not isinstance(first := next(stream, None), events.RunStarted):
            raise IllegalEvent("a run begins with its start")
        state = cls(first)
        for event in stream:
            state.apply(event)
        return state

    @property
    def plan(self) -> list[WorkerState]:
        """The subtasks that the answer rests on."""
        return [self.workers[name] for name in self.subtasks if name not in self.replaced]

    @property
    def verifiers(self) -> list[WorkerState]:
        return [w for w in self.workers.values() if w.agent.ends_by == "submit_verdict"]

    @property
    def unfinished(self) -> list[str]:
        """The workers that are at work, or that a resume could set to work again."""
        workers = self.workers.values()
        return [w.id for w in workers if not (w.outcome and w.outcome.status == "completed")]

    @property
    def has_unheard_instruction(self) -> bool:
        """One that was for the whole run."""
        return None in self.unheard.values()

    @property
    def wants_a_verdict(self) -> bool:
        """A follow-up that only talks or reads is not worth one, unless that was asked for."""
        only_talk = self.earlier and len(self.plan) == 1 and not self.has_acted
        return self.settings.verify and ("verify" in self.settings.stated or not only_talk)

    @property
    def stands_still(self) -> bool:
        """It was resumed after meeting a limit, and has got no further since."""
        if not self.stopped_before:
            return False
        before, spent = self.stopped_before.spent, self.ledger.run.spent
        return (before.steps, before.tool_calls) == (spent.steps, spent.tool_calls)

    def lacks_only_a_slice(self, reason: str) -> bool:
        return self.limits.is_slice and reason in PARTS

    def children(self, parent: str | None) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.job.parent == parent]

    def apply(self, event: events.AnyEvent) -> None:
        """Raises `IllegalEvent`, and changes nothing, if the event can't happen now."""
        call = moves.call_in(self, event)
        try:
            next_phases = [
                (worker, phases.after(worker.id, worker.phase, move))
                for worker, move in moves.made_by(self, event, call)
            ]
            self._account(event)
        except KeyError as unknown:
            raise IllegalEvent(f"{event.type} names {unknown}, which the run lacks") from None
        except (LedgerError, msgspec.DecodeError) as error:
            raise IllegalEvent(str(error)) from error
        self.seq, self.elapsed = event.seq, event.elapsed
        for worker, phase in next_phases:
            worker.phase = phase
        if isinstance(event, events.WorkerEvent) and event.worker in self.workers:
            self.workers[event.worker].apply(event, call)
        self._take_note(event)

    def _take_note(self, event: events.AnyEvent) -> None:
        match event:  # Those of every turn come first.
            case events.ModelCalled():
                self.calls_in_flight[event.seq] = event
            case events.ModelReplied():
                self._replied(event)
            case events.ToolStarted() | events.ToolEnded() | events.Changed() | events.Undone():
                self.files.apply(event)
                self.has_acted |= isinstance(event, events.ToolStarted) and event.effect != "read"
            case events.ChangedForGood():
                self.files.apply(event)
            case events.ProgramEnded():
                self.has_acted = True
                self._heard(event)
            case events.Surveyed():
                self.sandboxed, self.conventions = event.sandboxed, event.conventions
            case events.Tried():
                self.tried[event.command] = event
            case events.Uncovered():
                self.uncovered = event.reason
            case events.Planned():
                self.plans += 1
                self.plan_notes = event.notes or self.plan_notes
                self.plan_dropped = event.dropped
                self.replaced.update(event.replaces)
                for job in event.subtasks:
                    self.subtasks.append(job.id)
                    self._hire(job)
            case events.FeeHeld():
                self.fees_held[event.seq] = event
            case events.FeePaid():
                self.overran |= bool(self.fees_held.pop(event.hold).held.lacks(event.cost))
            case events.FellBack():
                self.fallbacks.append(event)
            case events.CarriedOn() if self.earlier and self.earlier.thread:
                self.workers[event.worker].carry_on(self.earlier, event)
            case events.Reopened():
                for name in event.workers:
                    self.workers[name].reopen()
            case events.Checked():
                if event.by == "verifier":
                    self.verdicts[event.subject] = event
                if event.subject is None:
                    self.answer_rejected = event.passed is False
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
            case events.ModelCalled() | events.FeeHeld():
                self.ledger.hold(event.worker, event.seq, event.held)
            case events.ModelReplied() | events.FeePaid():
                self.ledger.settle(event.hold, event.cost, event.unconfirmed)
            case events.ToolStarted(counted=True) | events.ToolSeen(counted=True):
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
        agent, told, repeats = self._agent_for(job), self.instructions, Repeats(self._changes)
        shown = self.attachments if agent.sees_attachments else ()
        self.workers[job.id] = WorkerState(job, agent, repeats, [*told], [*told], shown)

    def _agent_for(self, job: events.Job) -> CastAgent:
        usual = self.agents[job.role]
        return cast(self.settings.agents[job.agent], usual) if job.agent else usual

    def _agents(self) -> dict[Role, CastAgent]:
        instructions = WORKER_INSTRUCTIONS if self.started.limits else format_1.WORKER_INSTRUCTIONS
        return agents_for(self.settings, instructions)

    def _replied(self, event: events.ModelReplied) -> None:
        self.overran |= bool(self.calls_in_flight.pop(event.hold).held.lacks(event.cost))
        if event.unconfirmed > (self.largest_loss.unconfirmed if self.largest_loss else 0):
            self.largest_loss = event
        self._heard(event)

    def _heard(self, event: events.ModelReplied | events.ProgramEnded) -> None:
        for text in self.unheard.keys() & event.sent:
            # A planner or a verifier writes no part of the answer.
            if self.unheard[text] or not self.workers[event.worker].agent.ends_by:
                del self.unheard[text]

    def addressed(self, event: events.Steered) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if event.worker in (None, worker.id)]

    def _steer(self, event: events.Steered) -> None:
        instruction = INSTRUCTION + event.text
        self.unheard[instruction] = event.worker
        if event.worker is None:
            self.instructions.append(instruction)
        for worker in self.addressed(event):
            worker.tell(instruction)

    def _decide(self, event: events.ApprovalDecided) -> None:
        asked, decision = self.approvals.pop(event.approval), event.decision
        if not (call := self.workers[event.worker].calls.get(asked.call_id)):
            return  # Format 1 could leave a request open after its call had run.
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
        self.agents = self._agents()
        ended = self.ended
        had_finished = ended and not ended.parked and ended.result.status != "waiting"
        for worker in self.workers.values():
            worker.agent, worker.fallback = self._agent_for(worker.job), None
            if had_finished:  # A person has seen its result, and may have changed anything.
                worker.repeats.forget()
        before = self.ended.result if self.ended else None
        self.stopped_before = before if before and before.stop_reason in LIMITS else None
        self.round += event.new_round
        self.ended = self.uncovered = None
        self.overran = False
        self.files.apply(event)
        for name in event.reopened:
            self.workers[name].reopen()
