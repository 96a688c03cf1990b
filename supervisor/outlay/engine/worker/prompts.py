"""Everything that Outlay itself says to a model, after its agent's instructions."""

import hashlib
import json
from collections.abc import Iterable, Sequence

from outlay.engine.books.stops import EXPLANATIONS
from outlay.events import Job, Tried
from outlay.model.request import Preamble
from outlay.money.prices import Tariffs, Usage
from outlay.spec.roles import REPORT_BLOCKED, CastAgent, cast
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.budget import Amount, Budget
from outlay_protocol.messages import ToolSpec
from outlay_protocol.text import one_line, shorten

LONGEST_DIFF = 30_000
_MOST_NAMES = 100
_THOUSANDS = Usage(input=1_000), Usage(output=1_000)

EMPTY_REPLY = "Your last reply was empty. Call a tool, or give your result."
MALFORMED_REPLY = "A tool call in your last reply was malformed, so none was run. Try again."
REPLY_TOO_LONG = "Your last reply hit the output limit and was lost. Work in smaller pieces."
REPLY_REPEATS = (
    "Your last reply only repeated itself, and was cut off. Be brief: call a tool, or give your"
    " result."
)
_LATE_INSTRUCTION = (
    "Since then, the person who set the task has given the last of the instructions below. Act on"
    " it, then give your whole result."
)
SUMMARISE = (
    "This conversation is about to be replaced by your summary of it. Without tools, write down all"
    " that you need to carry on: decisions, findings with their exact values, files changed, what"
    " failed, and what is left to do."
)


def preamble(worker: WorkerState, tools: Iterable[ToolSpec], state: RunState) -> Preamble:
    agent, conventions = worker.agent, state.conventions * (worker.agent.reach != "none")
    system = _sections(
        agent.instructions, conventions and f"The project's own conventions:\n{conventions}"
    )
    shared = bool(state.settings.instructions or worker.job.agent)
    return Preamble(worker.model, system, list(tools), shared=shared)


def roster(state: RunState, tariffs: Tariffs, delegator: WorkerState | None = None) -> str | None:
    """The agents, for a planner or for one that may delegate."""

    def listed(name: str, description: str, agent: CastAgent) -> str:
        if agent.command:
            return (
                f"- {name}: {one_line(description, 1_000)} An outside program, with its own tools."
            )
        tariff = tariffs(agent.model)
        read, written = (tariff.cost(usage) / 10**6 for usage in _THOUSANDS)
        tools = "" if agent.tools is None else f" Tools: {', '.join(agent.tools) or 'none'}."
        return f"- {name}: {one_line(description, 1_000)}{tools} ${read:g} in, ${written:g} out."

    agents, usual = state.settings.agents, state.agents["worker"]
    if not agents or (delegator and not (state.settings.delegate and delegator.agent.may_delegate)):
        return None
    own = delegator.agent if delegator else usual
    lines = [listed(name, each.description, cast(each, usual)) for name, each in agents.items()]
    lines.append(listed("with no agent", "One like you." if delegator else "Any work.", own))
    return (
        f"{'If you delegate, you' if delegator else 'For each subtask, you'} may name an agent."
        " Take the cheapest that will do it well. Prices are for a million tokens.\n"
    ) + "\n".join(lines)


def sandbox(state: RunState) -> str | None:
    if not state.sandboxed:
        return None
    exposed = ", ".join(state.settings.expose)
    return (
        "Commands and checks run in a sandbox. It has the workspace, the system's programs and a"
        " /tmp that lasts. It withholds the network (localhost too), all other folders, most"
        " environment variables, secret files and denied paths, and .git if one of those is in it."
        " .git, installed packages and other ignored files, caches aside, are read-only."
        + f" These are let in after all: {exposed}." * bool(exposed)
        + f" If that makes the goal or a check impossible, call {REPORT_BLOCKED}: don't fake it."
    )


def _sandbox_for(agent: str | None, state: RunState) -> str | None:
    return None if agent and state.settings.agents[agent].command else sandbox(state)


def taken_back(paths: Iterable[str]) -> str:
    return f"A rule forbids writing these, so that has been undone: {_listed([*paths])}"


def undone(paths: Iterable[str]) -> str:
    return f"A person has undone the run's changes to these, so look again: {_listed([*paths])}"


def opening(worker: WorkerState, summary: str | None) -> list[str]:
    """The first message of a conversation."""
    gone = [each.name for each in worker.shown_earlier]
    in_the_brief = worker.carried_on and worker.carried_on.text
    texts = [
        worker.brief,
        summary and carry_on(summary),
        f"These files can no longer be shown, so ask if you need one: {_listed(gone)}" * bool(gone),
        *worker.instructions,
        *(note for note in worker.notes if note != in_the_brief),
    ]
    return list(dict.fromkeys(filter(None, texts)))


def unsent(worker: WorkerState) -> list[str]:
    """The text that is to follow the tool results, if any, in its next turn."""
    if not worker.conversation.messages:
        return opening(worker, worker.summary)
    tool = worker.agent.ends_by
    if tool and not (worker.calls or worker.notes):  # It only talked.
        return [submit_now(tool)]
    return list(worker.notes)


def budget_left(left: Amount, seconds: float, stated: Budget, *, shared: bool) -> str:
    """Counts that nobody stated last longer than the money, so they are left out."""
    counts = [name for name in ("tokens", "steps", "tool_calls") if getattr(stated, name)]
    parts = [
        f"${left.usd:.3f}",
        *(f"{getattr(left, name)} {name.replace('_', ' ')}" for name in counts),
        f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 0):.0f} s",
    ]
    return f"Budget left{', shared with other workers' * shared}: {', '.join(parts)}."


def submit_now(tool: str) -> str:
    return f"Call {tool} now, with what you know."


def stuck_warning(reason: str) -> str:
    return f"You seem stuck: {reason}. Change your approach or give your result, or be stopped."


def rejection(reason: str) -> str:
    return f"That was not accepted: {reason}\nPut it right, then give your whole result again."


def plan_comment(comment: str) -> str:
    return f"A person sent the plan back: {comment}\nSubmit a revised plan."


def carry_on(summary: str) -> str:
    return f"You have already worked on this. Carry on from your notes:\n{summary}"


def changed_inputs(inputs: Sequence[WorkerState]) -> str:
    return f"The results that you were given have changed. Update your work.\n\n{results(inputs)}"


def fingerprint(inputs: Sequence[WorkerState]) -> str:
    """Of the results that a worker is given."""
    return hashlib.blake2b(results(inputs).encode(), digest_size=8).hexdigest()


def results(workers: Sequence[WorkerState], longest_partial: int | None = None) -> str:
    reports = []
    for worker in workers:
        assert worker.outcome
        status: str = worker.outcome.status
        answer = worker.outcome.answer
        if status != "completed":
            status = f"{status.upper()}, because {EXPLANATIONS[worker.outcome.stop_reason]}"
            answer = shorten(answer, longest_partial or len(answer))
        reports.append(f"## Result of {worker.id} ({status})\n{answer}")
    return "\n\n".join(reports)


def worker_brief(job: Job, state: RunState, files: str | None, agents: str | None) -> str:
    others = [w.job for w in state.plan if w.id != job.id and w.id not in job.after]
    listed = "\n".join(f"- {other.id}: {one_line(other.goal, 200)}" for other in others)
    return _sections(
        f"Your goal: {job.goal}",
        job.done_when and f"It is done when: {job.done_when}",
        job.goal != state.task and f"It is part of this task; do only your part.\n{state.task}",
        listed and f"Other workers have these subtasks:\n{listed}",
        _notes(state),
        _files(files),
        _sandbox_for(job.agent, state),
        _checks(state),
        agents,
        results([state.workers[name] for name in job.after]),
        len(state.plan) == 1 and _output_format(state),
    )


def recapped(brief: str, state: RunState) -> str:
    return _sections(_earlier(state), brief)


def follow_up(job: Job, state: RunState) -> str:
    """For one that has the conversation so far, and so has had a brief."""
    return _sections(
        state.task,
        job.goal != state.task and f"Your goal: {job.goal}",
        job.done_when and f"It is done when: {job.done_when}",
        _notes(state),
        _checks(state),
        _output_format(state),
    )


def child_brief(job: Job, state: RunState, files: str | None, agents: str | None) -> str:
    goal = f"Your goal: {job.goal}"
    confined = _sandbox_for(job.agent, state)
    return _sections(goal, _notes(state), _files(files), confined, _checks(state), agents)


def planner_brief(
    state: RunState, tools: Sequence[ToolSpec], files: str | None, agents: str | None
) -> str:
    listed = "\n".join(f"- {tool.name}: {one_line(tool.description, 100)}" for tool in tools)
    attached = [each.name for each in state.attachments]
    return _sections(
        _earlier(state),
        f"The task: {state.task}",
        bool(attached) and f"Each worker is shown these attachments: {_listed(attached)}",
        f"The workers' tools:\n{listed}" if tools else "The workers have no tools.",
        agents,
        _files(files),
        _checks(state),
        bool(state.plan)
        and "An earlier plan partly failed. Plan only what remains, by another route. A new subtask"
        " may be `after` one of these that did not fail.",
        results(state.plan),
        _notes(state),
    )


def closer_brief(state: RunState, longest_partial: int | None) -> str:
    task, found = f"The task: {state.task}", results(state.plan, longest_partial)
    return _sections(_earlier(state), task, _notes(state), found, _output_format(state))


def repair_brief(
    job: Job, state: RunState, answer: str, reason: str | None, files: str | None
) -> str:
    """With no `reason`, the answer is sound but an instruction came too late for it."""
    return _sections(
        _earlier(state),
        f"Your goal: {state.task}",
        _notes(state),
        _files(files),
        _sandbox_for(job.agent, state),
        bool(state.tried)
        and f"These checks must pass: {', '.join(f'`{each}`' for each in state.tried)}",
        f"An earlier attempt answered:\n{answer}",
        _LATE_INSTRUCTION if reason is None else rejection(reason),
        _output_format(state),
    )


def claim_to_verify(
    asked: Job, claim: str, diff: str, changed: Sequence[str], tests: Sequence[str]
) -> str:
    is_cut = len(diff) > LONGEST_DIFF
    return _sections(
        f"What was asked{f' of {asked.id}' * bool(asked.id)}: {asked.goal}",
        asked.done_when and f"It is done when: {asked.done_when}",
        f"The claim:\n{claim}",
        f"What it changed:\n{shorten(diff, LONGEST_DIFF)}" if diff else "It changed no file.",
        is_cut and f"That is cut short. It changed these files: {_listed(changed)}",
        bool(tests)
        and f"Tests or their settings changed. See that they were not weakened: {_listed(tests)}",
    )


def verifier_brief(claims: Sequence[str], state: RunState, passed: Sequence[str]) -> str:
    return _sections(
        _earlier(state),
        len(claims) > 1 and "Judge each of these claims, and name in `failed` those that fail.",
        *claims,
        _notes(state),
        bool(passed) and f"These checks passed: {', '.join(passed)}",
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more


def _checks(state: RunState) -> str:
    def told(tried: Tried) -> str:
        said = f"`{tried.command}` must pass at the end. Before any work, it {tried.outcome}"
        return f"The check {said}:\n{tried.output}" if tried.output else f"The check {said}."

    return _sections(*map(told, state.tried.values()))


def _earlier(state: RunState) -> str | None:
    recap = state.recap[-(state.settings.context_window or 0) :]  # A third of the window at most.
    return recap and f"The conversation so far:\n{recap}\n\nNow it goes on."


def _notes(state: RunState) -> str:
    return state.plan_notes and f"The plan's notes, which bind all its workers:\n{state.plan_notes}"


def _files(names: str | None) -> str | None:
    return names and f'The top folder, whose path is ".", holds: {names}'


def _output_format(state: RunState) -> str | None:
    if schema := state.settings.output_schema:
        return f"Your result must be only JSON that fits this schema: {json.dumps(schema)}"
    return None


def _sections(*sections: str | bool | None) -> str:
    return "\n\n".join(section for section in sections if section and isinstance(section, str))
