"""A connection to NATS that mends itself, on which parts of this process can be called by name."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self, TypeVar

import anyio
import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext

from outlay.cluster.address import Nats
from outlay.cluster.security import client_options
from outlay.concurrency import task_group
from outlay_protocol.errors import OutlayError, UsageError

RETRY_SECONDS = 0.2
_REQUEST_SECONDS = 3.0
_PING_SECONDS = 3
_log = logging.getLogger("outlay.nats")

T = TypeVar("T")


class Unreachable(OutlayError):
    """No answer came. What was asked may or may not have been done."""


class Connection(anyio.AsyncContextManagerMixin):
    def __init__(self, settings: Nats) -> None:
        self.settings, self.address = settings, settings.address
        self._inbox = f"outlay.node.{secrets.token_hex(8)}"
        self._handlers: dict[str, tuple[Any, Callable[[Any], object]]] = {}
        self._subscriptions: dict[str, Callable[[Msg], Awaitable[None]]] = {
            f"{self._inbox}.*": self._dispatch
        }
        self._last_error: Exception | None = None
        self._requests: set[anyio.CancelScope] = set()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise UsageError("The NATS client needs asyncio: it can't run on trio.") from None
        self._options = client_options(self.settings)
        await self._connect()
        try:
            await self._require_jetstream()
            async with task_group() as group:
                group.start_soon(self._keep_open)
                yield self
                group.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(OSError):
                await self._client.close()

    @property
    def largest_payload(self) -> int:
        return self._client.max_payload

    @property
    def jetstream(self) -> JetStreamContext:
        return self._live.jetstream(timeout=_REQUEST_SECONDS)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Any failure to get an answer is `Unreachable`, at once if the connection is lost."""
        with anyio.CancelScope() as request:
            self._requests.add(request)
            try:
                yield
            except (nats.errors.Error, OSError) as error:
                raise Unreachable(_cause(error)) from error
            finally:
                self._requests.remove(request)
        if request.cancelled_caught:
            raise Unreachable(_cause(None))

    @contextmanager
    def answering(self, kind: Any, handler: Callable[[Any], object]) -> Iterator[str]:
        """Yields a subject whose messages go to `handler`. Afterwards, they are answered None."""
        subject = f"{self._inbox}.{secrets.token_hex(8)}"
        self._handlers[subject] = kind, handler
        try:
            yield subject
        finally:
            del self._handlers[subject]

    async def listen(self, subject: str, kind: type[T], handler: Callable[[T], object]) -> None:
        """Answer a well-known subject, for as long as the connection lasts."""
        self._handlers[subject], self._subscriptions[subject] = (kind, handler), self._dispatch
        with self.reaching():
            await self._client.subscribe(subject, cb=self._dispatch)

    async def ask(self, subject: str, message: object, kind: type[T], seconds: float) -> T | None:
        """The answer, or None if the peer says that nothing has that subject any more."""
        with self.reaching():
            reply = await self._live.request(subject, msgspec.msgpack.encode(message), seconds)
        try:
            answer: T | None = msgspec.msgpack.decode(reply.data, type=kind | None)
        except (ValueError, RecursionError) as error:
            raise Unreachable(f"a malformed answer: {error}") from error
        return answer

    async def broadcast(self, subject: str, message: object, answers: str) -> None:
        with self.reaching():
            await self._live.publish(subject, msgspec.msgpack.encode(message), answers)

    @property
    def _live(self) -> Client:
        # The client would keep a message for later, by when it is stale.
        if not self._client.is_connected:
            raise Unreachable(_cause(self._last_error))
        return self._client

    async def _dispatch(self, message: Msg) -> None:
        answer = None
        if message.subject in self._handlers:
            kind, handler = self._handlers[message.subject]
            try:
                request = msgspec.msgpack.decode(message.data, type=kind)
            except (ValueError, RecursionError):  # As is the server's word that nobody listens.
                return
            answer = handler(request)
        if message.reply:
            with contextlib.suppress(Unreachable):
                await self.broadcast(message.reply, answer, "")

    async def _connect(self) -> None:
        client, self._closed = Client(), anyio.Event()

        async def note_error(error: Exception) -> None:
            self._last_error = error

        async def note_closed(closed: anyio.Event = self._closed) -> None:
            closed.set()

        async def note_loss() -> None:
            for request in self._requests:
                request.cancel()

        async def note_return() -> None:
            _log.info("Connected to %s again.", self.address)

        try:
            await client.connect(
                self.address.split(","),
                error_cb=note_error,
                closed_cb=note_closed,
                disconnected_cb=note_loss,
                reconnected_cb=note_return,
                name="outlay",
                connect_timeout=5,
                reconnect_time_wait=RETRY_SECONDS,  # type: ignore[arg-type]
                max_reconnect_attempts=1,
                ping_interval=_PING_SECONDS,
                **self._options,
            )
            for subject, callback in self._subscriptions.items():
                await client.subscribe(subject, cb=callback)
        except (nats.errors.Error, OSError) as error:
            cause = _cause(self._last_error or error)
            hint = "check the address, and that the server is running"
            if re.search("SSL|certificate", cause):
                hint = "check --nats-ca, --nats-cert and --nats-key"
            # A server that refuses a client may hang up before its reason has been read.
            elif re.search("Authorization|reset|Broken pipe|lost", cause):
                hint = "give --nats with the right credentials in it, --nats-creds or --nats-cert"
            raise UsageError(f"Can't reach NATS at {self.address} ({cause}): {hint}.") from None
        # A wrong address fails at once, but a server that has answered is waited for.
        client.options["max_reconnect_attempts"] = -1
        self._client = client

    async def _keep_open(self) -> None:
        """The client rides out a lost socket, but closes for good when the server objects."""
        while True:
            await self._closed.wait()
            while not self._client.is_connected:
                await anyio.sleep(RETRY_SECONDS)
                with contextlib.suppress(UsageError):
                    await self._connect()

    async def _require_jetstream(self) -> None:
        try:
            with self.reaching():
                await self.jetstream.account_info()
        except Unreachable as error:
            raise UsageError(
                f"JetStream doesn't answer at {self.address} ({error}): start the server with -js."
            ) from error


def _cause(error: Exception | None) -> str:
    if error is None:
        return "the connection was lost"
    return str(error).removeprefix("nats: ").strip("'") or type(error).__name__
