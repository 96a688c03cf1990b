"""A task split into weighted subtasks, and the rules that a plan must meet."""

import graphlib
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated

import msgspec

from outlay.spec.agents import KEEPS_TO_NO_LIST, Agent

MOST_SUBTASKS = 15
_LONGEST_ID = 64


class Subtask(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    id: str
    goal: str
    weight: Annotated[float, msgspec.Meta(description="Its relative share of the budget.")] = 1.0
    after: Annotated[list[str], msgspec.Meta(description="Ids whose results it needs.")] = []
    done_when: str | None = None
    tools: Annotated[list[str] | None, msgspec.Meta(description="Only these tools.")] = None
    agent: str | None = None


class Plan(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    subtasks: list[Subtask]
    notes: str = ""
    """Decisions that all its workers must share."""

    def fault(
        self,
        tools: Collection[str],
        finished: Collection[str] = (),
        agents: Mapping[str, Agent] = {},
    ) -> str | None:
        """Why it can't be run. `finished` are earlier subtasks that it may depend on."""
        ids = Counter(subtask.id for subtask in self.subtasks)
        if not 1 <= len(self.subtasks) <= MOST_SUBTASKS:
            return f"a plan has 1 to {MOST_SUBTASKS} subtasks, not {len(self.subtasks)}"
        for index, subtask in enumerate(self.subtasks):
            if ids[subtask.id] > 1:
                return f"subtasks[{index}].id: {subtask.id!r} is used twice"
            if fault := _fault(subtask, {*ids, *finished}, tools):
                return f"subtasks[{index}].{fault}"
            if fault := unknown_agent(subtask.agent, agents):
                return f"subtasks[{index}].agent: {fault}"
            if subtask.tools is not None and subtask.agent and agents[subtask.agent].command:
                return f"subtasks[{index}].tools: leave it out, because {KEEPS_TO_NO_LIST}"
        try:
            graphlib.TopologicalSorter({s.id: s.after for s in self.subtasks}).prepare()
        except graphlib.CycleError as cycle:
            return f"`after` makes a cycle: {' -> '.join(cycle.args[1])}"
        return None

    def renamed(self, taken: Collection[str]) -> "Plan":
        """The same plan, with new names for those of its ids that are taken."""
        own = {subtask.id for subtask in self.subtasks}
        names: dict[str, str] = {}
        for old in (subtask.id for subtask in self.subtasks if subtask.id in taken):
            unused = (f"{old}-{n}" for n in range(2, 1000))
            names[old] = next(n for n in unused if n not in {*taken, *own, *names.values()})
        return Plan(
            [
                msgspec.structs.replace(
                    s, id=names.get(s.id, s.id), after=[names.get(a, a) for a in s.after]
                )
                for s in self.subtasks
            ],
            self.notes,
        )


def notes_as_text(notes: str | list[str] | None) -> str:
    return "\n".join(f"- {note}" for note in notes) if isinstance(notes, list) else notes or ""


def unknown_agent(name: str | None, agents: Collection[str]) -> str | None:
    if name is None or name in agents:
        return None
    return f"there is no agent {name!r}; the agents are {', '.join(agents) or 'none'}"


def _fault(subtask: Subtask, ids: Collection[str], tools: Collection[str]) -> str | None:
    # Outlay's own workers are named with brackets, and children with slashes.
    name = subtask.id
    if not (0 < len(name.strip()) <= _LONGEST_ID and name.isprintable()) or {*name} & {*"/()"}:
        return f"id: must be 1 to {_LONGEST_ID} characters, with no slash or bracket"
    if not subtask.goal.strip():
        return "goal: is empty"
    if not 0 < subtask.weight < math.inf:
        return "weight: must be a positive number"
    for other in subtask.after:
        if other not in ids:
            return f"after: there is no subtask {other!r}"
    for tool in subtask.tools or ():
        if tool not in tools:
            return f"tools: there is no tool {tool!r}; the tools are {', '.join(tools) or 'none'}"
    return None
