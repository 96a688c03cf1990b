"""An agent: a kind of worker, as data."""

import re
from collections.abc import Sequence

import msgspec

from outlay.model.abilities import Effort
from outlay_protocol.errors import UsageError

GOAL = "{goal}"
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
        if isinstance(self.tools, str) or not all(isinstance(t, str) for t in self.tools or ()):
            raise UsageError("An agent's tools are a list of names: give each tool's .name.")
        if isinstance(self.tenants, str) or (self.tenants and self.command is None):
            raise UsageError("An agent's tenants are a list of names, for one with a command.")
        if self.command is not None:
            self._check_command(self.command)

    def _check_command(self, command: Sequence[str]) -> None:
        is_list = not isinstance(command, str) and all(isinstance(word, str) for word in command)
        if not (is_list and command and command[0]) or "\0" in "".join(command):
            raise UsageError('An agent\'s command is a list, such as ["claude", "-p", "{goal}"].')
        if self.model or self.effort or self.tools is not None:
            raise UsageError(
                "A command has its own model, effort and tools: set those by its flags."
            )
        # Inside a longer argument, such as a shell's script, a model's words could become code.
        if GOAL in command[0] or any(GOAL in w and not _ARGUMENT.fullmatch(w) for w in command):
            raise UsageError(f"{GOAL} must be a whole argument of the command, or follow --flag=.")
