"""An agent: a kind of worker, as data."""

from collections.abc import Sequence

import msgspec

from outlay.model.abilities import Effort
from outlay_protocol.errors import UsageError


class Agent(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is left out is as for any other worker."""

    description: str
    """What it is good for. The planner, and a worker that delegates, choose by this."""
    instructions: str = ""
    model: str | None = None
    effort: Effort | None = None
    tools: Sequence[str] | None = None
    """Only these, by name."""

    def __post_init__(self) -> None:
        if isinstance(self.tools, str) or not all(isinstance(t, str) for t in self.tools or ()):
            raise UsageError("An agent's tools are a list of names: give each tool's .name.")
