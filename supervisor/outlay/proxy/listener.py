"""Serves an ASGI application over HTTP/1.1, on any event loop and with no optional package."""

import contextlib
import logging
from urllib.parse import unquote

import anyio
import h11
from anyio.abc import SocketListener, SocketStream

from outlay.engine.outside.refusals import Refusal
from outlay.proxy.client import App, Message

_HUNG_UP = (anyio.BrokenResourceError, anyio.EndOfStream, h11.RemoteProtocolError)
_DRAIN_SECONDS, _RETRY_SECONDS = 5.0, 0.02
_log = logging.getLogger("outlay")


async def serve(app: App, listener: SocketListener) -> None:
    async with listener, anyio.create_task_group() as connections:
        while True:
            try:
                connections.start_soon(converse, app, await listener.accept())
            except OSError:  # Such as too many open files. The connection waits in the backlog.
                await anyio.sleep(_RETRY_SECONDS)


async def converse(app: App, stream: SocketStream) -> None:
    """One connection's requests. Nothing that goes wrong here reaches the other connections."""
    line = _Line(stream)
    try:
        async with stream:
            with contextlib.suppress(*_HUNG_UP):
                while isinstance(request := await line.next_event(), h11.Request):
                    line.wants_body = request.method != b"HEAD"
                    await app(_scope(request), line.receive, line.send)
                    if not await line.ready_for_more():
                        break
            await line.refuse_if_garbled()
    except Exception:
        _log.exception("A program's request failed")


class _Line:
    def __init__(self, stream: SocketStream) -> None:
        self._stream, self._http = stream, h11.Connection(h11.SERVER)
        self.wants_body = True

    async def next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._stream.receive())
        return event

    async def receive(self) -> Message:
        with contextlib.suppress(*_HUNG_UP):
            if self._http.they_are_waiting_for_100_continue:
                await self._put(h11.InformationalResponse(status_code=100, headers=[]))
            match await self.next_event():
                case h11.Data(data=data):
                    return {"type": "http.request", "body": data, "more_body": True}
                case h11.EndOfMessage():
                    return {"type": "http.request"}
                case h11.PAUSED:  # It has sent its next request already.
                    await anyio.sleep_forever()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._put(h11.Response(status_code=message["status"], headers=message["headers"]))
        else:
            ending = [] if message.get("more_body") else [h11.EndOfMessage()]
            await self._put(h11.Data(message["body"] if self.wants_body else b""), *ending)

    async def refuse_if_garbled(self) -> None:
        if self._http.states == {h11.CLIENT: h11.ERROR, h11.SERVER: h11.IDLE}:
            refusal = Refusal(
                400, "The request is not plain HTTP/1.1, or its headers are too long."
            )
            head = h11.Response(status_code=refusal.status, headers=[*refusal.headers.items()])
            await self._put(head, h11.Data(refusal.body), h11.EndOfMessage())

    async def ready_for_more(self) -> bool:
        if self._http.our_state not in (h11.DONE, h11.MUST_CLOSE):
            return False
        # A client that is still sending would see a broken connection, and not the response.
        with anyio.move_on_after(_DRAIN_SECONDS):
            while self._http.their_state is h11.SEND_BODY:
                await self.next_event()
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._http.start_next_cycle()
        return True

    async def _put(self, *events: h11.Event) -> None:
        with contextlib.suppress(anyio.BrokenResourceError, h11.LocalProtocolError):
            await self._stream.send(b"".join(self._http.send(event) or b"" for event in events))


def _scope(request: h11.Request) -> Message:
    path, _, query = request.target.partition(b"?")
    return {
        "method": request.method.decode(),
        "path": unquote(path),
        "query_string": query,
        "headers": request.headers,
    }
