"""An agent: a kind of worker, as data."""

from collections.abc import Sequence

import msgspec

from outlay.model.abilities import Effort


class Agent(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is left out is as for any other worker."""

    description: str
    """What it is good for. The planner, and a worker that delegates, choose by this."""
    instructions: str = ""
    model: str | None = None
    effort: Effort | None = None
    tools: Sequence[str] | None = None
    """Only these, by name."""
