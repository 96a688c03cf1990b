"""What every transport provides."""

from typing import Protocol

import anyio

from outlay_protocol.errors import Disconnected, OutlayError, ProtocolError
from outlay_protocol.mailbox import SupervisorEnd
from outlay_protocol.messages import Ready

GRACE_SECONDS = 0.1
"""How long a process that was cut off has before it is killed."""
_START_SECONDS = 120.0


class WorkerUnavailable(OutlayError):
    """No process could be started."""


class Link(Protocol):
    """One live process."""

    @property
    def mailbox(self) -> SupervisorEnd: ...

    @property
    def lapsed(self) -> bool:
        """Its host was lost or has left, through no fault of the work."""

    async def kill(self) -> str:
        """Cut it off, wait briefly, then end it and all that it started. It can't be cancelled.

        Returns how the process ended, if that is known.
        """


class Transport(Protocol):
    async def start(self) -> Link:
        """A process that is ready for `Assign`. Raises `WorkerUnavailable`."""


async def until_ready(link: Link) -> Link:
    """Wait for a new process's first message, and kill the process unless that says all is well."""
    problem = f"it did not start within {_START_SECONDS:g} s"
    try:
        with anyio.move_on_after(_START_SECONDS):
            first = await link.mailbox.receive()
            if first == Ready():
                return link
            problem = getattr(first, "error", None) or "it spoke out of turn"
    except (Disconnected, ProtocolError) as error:
        problem = str(error)
    except BaseException:
        await link.kill()
        raise
    ending = await link.kill()
    raise WorkerUnavailable(f"A worker can't start: {problem or ending}")
