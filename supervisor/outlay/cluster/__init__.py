"""Many machines: workers on other hosts, and caps that supervisors share, over NATS.

Importing this loads nothing heavy. Its modules that talk to NATS need `require_nats` first.
"""

from importlib.util import find_spec

from outlay_protocol.errors import UsageError


def require_nats() -> None:
    if not find_spec("nats"):
        raise UsageError("nats-py is missing: install Outlay with its `nats` extra.")
