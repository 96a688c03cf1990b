"""The JetStream work queue, with a subject for each kind of host.

A ticket only says where to ask for work. Its supervisor posts it again while it waits and accepts
one claim, so it does no harm if one is lost, repeated or stale.
"""

import contextlib

import msgspec
import nats.errors
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig, RetentionPolicy, StreamConfig
from nats.js.errors import NotFoundError

from outlay.cluster.connection import Connection
from outlay.cluster.messages import Ticket

STREAM = "OUTLAY_WORK"
TICKET_SECONDS = 10
_PULL_SECONDS = 2
_UNUSED_QUEUE_SECONDS = 3_600


async def post(connection: Connection, queue: str, ticket: Ticket) -> None:
    with connection.reaching():
        await connection.jetstream.publish(_subject(queue), msgspec.msgpack.encode(ticket))


class WorkQueue:
    """A host's end. Its methods raise `Unreachable`."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self.name = connection, name
        self._tickets: JetStreamContext.PullSubscription | None = None

    async def open(self) -> JetStreamContext.PullSubscription:
        """Make whatever is missing, as it all is on a new server."""
        with self._connection.reaching():
            jetstream, subject = self._connection.jetstream, _subject(self.name)
            try:
                await jetstream.stream_info(STREAM)
            except NotFoundError:
                await jetstream.add_stream(
                    StreamConfig(
                        STREAM,
                        subjects=[_subject("*")],
                        retention=RetentionPolicy.WORK_QUEUE,
                        max_age=TICKET_SECONDS,
                    )
                )
            config = ConsumerConfig(ack_wait=1, inactive_threshold=_UNUSED_QUEUE_SECONDS)
            self._tickets = await jetstream.pull_subscribe(subject, self.name, STREAM, config)
        return self._tickets

    async def take(self) -> Ticket | None:
        """None if there was none for a while."""
        tickets = self._tickets or await self.open()
        try:
            (message,) = await tickets.fetch(1, _PULL_SECONDS)
            await message.ack()
            return msgspec.msgpack.decode(message.data, type=Ticket)
        except (ValueError, RecursionError):
            return None
        except (nats.errors.Error, OSError):
            # Silence is also how a queue that has gone shows itself.
            self._tickets = None
            with contextlib.suppress(nats.errors.Error):
                await tickets.unsubscribe()
            return None


def _subject(queue: str) -> str:
    return f"outlay.work.{queue}"
