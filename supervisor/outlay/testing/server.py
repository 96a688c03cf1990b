"""Plays responses over loopback HTTP/1.1, from a background thread."""

import contextlib
from collections.abc import Iterator
from urllib.parse import urlsplit

import anyio
import h11
from anyio.abc import SocketAttribute, SocketStream, TaskStatus
from anyio.from_thread import start_blocking_portal

from outlay.testing.transport import Responder
from outlay.testing.wire import FOREVER, Response, Unreachable, failure

_HUNG_UP = (anyio.BrokenResourceError, anyio.EndOfStream, h11.RemoteProtocolError)


@contextlib.contextmanager
def serving(respond: Responder, api_key: str | None) -> Iterator[str]:
    server = _Server(respond, api_key)
    with start_blocking_portal() as portal:
        listening, port = portal.start_task(server.listen)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            listening.cancel()


class _Server:
    def __init__(self, respond: Responder, api_key: str | None) -> None:
        self._respond = respond
        self._api_key = api_key

    async def listen(self, *, task_status: TaskStatus[int]) -> None:
        async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
            task_status.started(listener.extra(SocketAttribute.local_port))
            await listener.serve(self._converse)

    async def _converse(self, stream: SocketStream) -> None:
        connection = h11.Connection(h11.SERVER)
        with contextlib.suppress(*_HUNG_UP):
            async with stream:
                while received := await _receive(stream, connection):
                    await _play(stream, connection, await self._answer(*received))
                    if connection.our_state is not h11.DONE:
                        break
                    connection.start_next_cycle()

    async def _answer(self, request: h11.Request, body: bytes) -> Response:
        if not self._admits(dict(request.headers)):
            return failure(401, "invalid API key")
        try:
            return await self._respond(urlsplit(request.target.decode()).path, body)
        except Unreachable:
            return failure(400, 'The fault "unreachable" needs client(), not serve().')

    def _admits(self, headers: dict[bytes, bytes]) -> bool:
        bearer = headers.get(b"authorization", b"").removeprefix(b"Bearer ")
        offered = bearer, headers.get(b"x-api-key")
        return self._api_key is None or self._api_key.encode() in offered


async def _receive(
    stream: SocketStream, connection: h11.Connection
) -> tuple[h11.Request, bytes] | None:
    request, body = None, bytearray()
    while True:
        match event := connection.next_event():
            case h11.NEED_DATA:
                connection.receive_data(await stream.receive())
            case h11.Request():
                request = event
            case h11.Data():
                body += event.data
            case h11.EndOfMessage() if request:
                return request, bytes(body)
            case _:
                return None


async def _play(stream: SocketStream, connection: h11.Connection, response: Response) -> None:
    async def send(event: h11.Event) -> None:
        await stream.send(connection.send(event) or b"")

    await anyio.sleep(response.wait)
    if response.status is None:
        return
    await send(h11.Response(status_code=response.status, headers=list(response.headers.items())))
    for piece in response.body:
        if isinstance(piece, bytes):
            await send(h11.Data(piece))
        elif piece == FOREVER:
            await stream.receive()  # ends when the client gives up
            return
        else:
            await anyio.sleep(piece)
    if not response.breaks:
        await send(h11.EndOfMessage())
