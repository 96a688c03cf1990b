"""What supervisors and hosts say to each other, around the worker's own messages.

supervisor                  host
Wanted        -> all
              <-            Offer        its queue, or why it can't do this work
Ticket        -> a queue
              <-            Claim        from a host with a free worker; the first is accepted
Packet       <->            Packet       the worker's frames, and heartbeats, each with an Ack
End          <->            End          the host's says that the worker has stopped
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated

import msgspec

from outlay_protocol.messages import ToolSpec

WANTED = "outlay.wanted"

Subject = Annotated[str, msgspec.Meta(pattern=r"\Aoutlay\.node\.[0-9a-f]{16}\.[0-9a-f]{16}\Z")]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class Wanted(msgspec.Struct, frozen=True):
    version: int
    workspace: str
    tools: dict[str, Digest]


class Offer(msgspec.Struct, frozen=True, tag=True):
    host: str
    queue: Digest
    refusal: str | None = None


class Ticket(msgspec.Struct, frozen=True):
    claim_at: Subject
    workspace: str
    lease: Annotated[float, msgspec.Meta(gt=0, le=86_400)]


class Claim(msgspec.Struct, frozen=True, tag=True):
    host: str
    channel: Subject


class Accepted(msgspec.Struct, frozen=True):
    channel: Subject


class Packet(msgspec.Struct, frozen=True, tag=True):
    offset: int
    """How many bytes came before these."""
    data: bytes


class End(msgspec.Struct, frozen=True, tag=True):
    reason: str = ""
    lapsed: bool = False
    """The host was lost or has left, through no fault of the work."""


class Ack(msgspec.Struct, frozen=True):
    received: int


def digest(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=8).hexdigest()


def faces(tools: Iterable[ToolSpec]) -> dict[str, str]:
    """What both sides must agree on, for each tool that runs on a host."""
    return {tool.name: digest((tool.input_schema, tool.effect)) for tool in tools if not tool.host}
