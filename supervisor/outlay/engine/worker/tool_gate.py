"""Decides which of the calls that a worker is ready to make may run."""

from collections.abc import Collection

import msgspec

from outlay import events
from outlay.engine.books.interruptions import cut_short, summary_of
from outlay.engine.books.recorder import Recorder
from outlay.engine.worker.approval import Approvals
from outlay.engine.worker.assignment import Assignment
from outlay.engine.worker.toolkit import Toolkit
from outlay.money import policy
from outlay.money.quote import Need
from outlay.spec.approvals import Decision
from outlay.state.worker import OpenCall
from outlay_protocol.budget import NOTHING, Amount, nano_dollars
from outlay_protocol.envelope import Envelope, decode_envelope, failure
from outlay_protocol.messages import Effect, Intent, ToolSpec
from outlay_workers.contract import Forbidden


class Cleared(msgspec.Struct, frozen=True):
    call: OpenCall
    tool: ToolSpec
    intent: Intent
    counted: bool

    @property
    def effect(self) -> Effect:
        if self.intent.reads_on:
            return "read"
        return "write" if self.intent.confinement == "sandboxed" else self.tool.effect

    @property
    def fee(self) -> Amount:
        """The most that it may cost."""
        return Amount(nano_dollars(self.tool.max_usd)) if self.tool.max_usd else NOTHING

    @property
    def need(self) -> Amount:
        return self.fee + Amount(tool_calls=self.counted)

    def start(self, worker: str, planned: Collection[events.Change]) -> events.ToolStarted:
        return events.ToolStarted(
            worker,
            self.call.id,
            self.call.tool,
            self.effect,
            self.counted,
            fingerprint=self.intent.fingerprint,
            polls=bool(self.tool.max_polls),
            planned=list(planned),
        )


class Ruling(msgspec.Struct):
    """A call that is in none of these waits for a later ruling."""

    cleared: list[Cleared] = []
    refused: list[tuple[OpenCall, Envelope]] = []
    delay: float = 0.0
    needs_person: OpenCall | None = None
    needs_budget: Amount | None = None


class ToolGate:
    def __init__(
        self,
        assignment: Assignment,
        toolkit: Toolkit,
        approvals: Approvals,
        recorder: Recorder,
    ) -> None:
        self._assignment, self._worker = assignment, assignment.worker
        self._permissions, self._for_tenant = toolkit.permissions, toolkit.for_tenant
        self._approvals, self._redactor = approvals, recorder.redactor
        self._state, self._clock = recorder.state, recorder.clock

    def rule_on(self, intents: list[Intent]) -> Ruling:
        ruling = Ruling()
        for intent in intents:
            call = self._worker.calls[intent.call_id]
            if refusal := self._refusal(call, intent) or self._admit(call, intent, ruling):
                ruling.refused.append((call, refusal))
            if ruling.needs_person or ruling.needs_budget:
                break
            self._approvals.withdraw(self._worker, call, approved=not refusal)
        return ruling

    def _refusal(self, call: OpenCall, intent: Intent) -> Envelope | None:
        if call.tool not in self._assignment.tools:
            names = ", ".join(self._assignment.tools)
            message = f"There is no such tool. The tools are: {names}."
            return failure(summary_of(call), "unknown_tool", message, "Use one of those tools.")
        if call.started_as not in (None, "read"):  # However it came back here, it never runs twice.
            return cut_short(call, "interrupted", "This call was interrupted.")
        if call.decision and not call.decision.approved:
            return _unapproved(call, call.decision)
        if intent.change and self._redactor.finds_key_in(intent.change.before or b""):
            # A snapshot would have to keep the key, for undo.
            message = "This file holds the API key, so it can't be changed."
            return failure(summary_of(call), "forbidden", message, Forbidden.hint)
        if intent.confinement == "unsandboxed" and self._for_tenant:
            message = "Commands here run only in the sandbox."
            return failure(summary_of(call), "forbidden", message, Forbidden.hint)
        return decode_envelope(intent.refusal) if intent.refusal else None

    def _admit(self, call: OpenCall, intent: Intent, ruling: Ruling) -> Envelope | None:
        assignment, tool = self._assignment, self._assignment.tools[call.tool]
        submit_tool = self._worker.agent.ends_by
        if tool.name == submit_tool:
            ruling.cleared.append(Cleared(call, tool, intent, counted=False))
            return None
        # A read that is run again after an interruption has been counted already.
        cleared = Cleared(call, tool, intent, counted=call.started_as is None)
        asked = tool.name, cleared.effect, intent.subject, self._state.always_allowed
        unsandboxed = intent.confinement == "unsandboxed"
        verdict = self._permissions.judge(*asked, unsandboxed=unsandboxed, ask=intent.ask)
        overwrites = intent.change and intent.change.before is not None
        if verdict == "deny" or (
            overwrites and self._permissions.denies("edit_file", intent.subject)
        ):
            return failure(summary_of(call), "denied", "A rule forbids this call.", Forbidden.hint)

        terms = tool.name, intent.fingerprint, tool.max_polls, self._clock.now()
        wait = 0.0 if call.started_as else self._worker.repeats.wait_for(*terms)
        if wait is None or any(c.intent.fingerprint == intent.fingerprint for c in ruling.cleared):
            return _duplicate(call, tool)
        if wait > assignment.seconds_left():
            message = f"This must wait {wait:.0f} s, which is longer than the time left."
            return failure(summary_of(call), "rate_limit", message, "Carry on without it.")

        wanted = sum((each.need for each in ruling.cleared), cleared.need)
        if not policy.may_go(Need(wanted, wanted), assignment.purse()):
            if submit_tool:
                hint = f"Call {submit_tool} now."
                return failure(summary_of(call), "budget", "The budget has no room for it.", hint)
            ruling.needs_budget = cleared.need
        elif verdict == "ask" and not call.decision:
            if not call.approval:
                self._approvals.request(self._worker, call, tool, intent)
            ruling.needs_person = call
        else:
            ruling.cleared.append(cleared)
            ruling.delay = max(ruling.delay, wait)
        return None


def _unapproved(call: OpenCall, decision: Decision) -> Envelope:
    match decision.outcome:
        case "expired":
            message = "The request to approve this call expired with no answer, so it was not run."
            hint = "Carry on without it, and say that it is still to be done."
        case "withdrawn":
            message = f"It was not run: the request to approve it was withdrawn. {decision.reason}"
            hint = "Nobody refused it. Make the call again if it is still needed."
        case _:
            message, hint = f"A person denied this call. {decision.reason}", Forbidden.hint
    return failure(summary_of(call), decision.outcome, message.strip(), hint)


def _duplicate(call: OpenCall, tool: ToolSpec) -> Envelope:
    message = "You have just made this call, and nothing has changed since. It was not run."
    if tool.max_polls:
        message = f"This call may be repeated {tool.max_polls} times at most. It was not run."
    hint = "Use the result that you have, do something different, or give your result."
    return failure(summary_of(call), "duplicate", message, hint, "duplicate_call_blocked")
