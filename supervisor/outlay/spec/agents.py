"""An agent: a kind of worker, as data."""

import re
from collections.abc import Collection, Sequence

import msgspec

from outlay.model.abilities import Effort
from outlay_protocol.errors import UsageError

GOAL = "{goal}"
KEEPS_TO_NO_LIST = "an outside program can't keep to a list of tools"
_ARGUMENT = re.compile(r"(--[\w-]+=)?\{goal\}")


class Agent(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is left out is as for any other worker."""

    description: str
    """What it is good for. The planner, and a worker that delegates, choose by this."""
    instructions: str = ""
    model: str | None = None
    effort: Effort | None = None
    tools: Sequence[str] | None = None
    """Only these, by name."""
    command: Sequence[str] | None = None
    """An outside program that does the work, with its arguments. `{goal}` stands for its brief."""
    tenants: Sequence[str] = ()
    """Those who may have the command, which is not sandboxed, run for them. `*` is any."""

    def __post_init__(self) -> None:
        if self.tools is not None and not _is_list(self.tools):
            raise UsageError("An agent's tools are a list of names: give each tool's .name.")
        if not _is_list(self.tenants) or (self.tenants and self.command is None):
            raise UsageError("An agent's tenants are a list of names, for one with a command.")
        if self.command is not None:
            self._check_command(self.command)

    def _check_command(self, command: Sequence[str]) -> None:
        if not (_is_list(command) and command and command[0]) or "\0" in "".join(command):
            raise UsageError('An agent\'s command is a list, such as ["claude", "-p", "{goal}"].')
        if self.model or self.effort or self.tools is not None:
            raise UsageError(
                "A command has its own model, effort and tools: set those by its flags."
            )
        # Inside a longer argument, such as a shell's script, a model's words could become code.
        if GOAL in command[0] or any(GOAL in w and not _ARGUMENT.fullmatch(w) for w in command):
            raise UsageError(f"{GOAL} must be a whole argument of the command, or follow --flag=.")


def _is_list(words: object) -> bool:
    if isinstance(words, str) or not isinstance(words, Collection):
        return False
    return all(isinstance(word, str) for word in words)
