"""The routes of the Messages API, as an ASGI application. Any other route would be unmetered."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from outlay.concurrency import task_group
from outlay.engine.outside.passage import Client
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest, check_countable, off_loop
from outlay.model.passing import Passing
from outlay.model.reply import Reply
from outlay.proxy.client import AsgiClient, Receive, Scope, Send
from outlay_protocol.errors import UsageError

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

_PAID = "POST /messages"
_FREE = re.compile(r"POST /messages/count_tokens|GET /models(/\w[\w.:@-]*)?", re.ASCII)
_QUERY = re.compile(rb"[\w=&%.-]*")
_FREE_SECONDS = 60.0


class Payer(NamedTuple):
    """Whom a token stands for."""

    gateway: "Gateway"
    pay: Callable[[OutsideRequest, Client], Awaitable[None]]
    hear_of: Callable[[Refusal], None] = lambda _: None


class MessagesApi:
    def __init__(
        self,
        sign_in: Callable[[str], Awaitable[Payer | None]],
        reword: Callable[[str], str] = str,
    ) -> None:
        """`reword` is for refusals to clients who are not the operator."""
        self._sign_in, self._reword = sign_in, reword

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = AsgiClient(scope, receive, send)
        try:
            await self._answer(scope, client, await self._signed_in(client.headers))
        except Refusal as refusal:
            refusal.args = (self._reword(str(refusal)),)
            await client.refuse(refusal)
        await client.finish()

    async def _answer(self, scope: Scope, client: AsgiClient, payer: Payer) -> None:
        # Some clients take the version to be part of the address that they are given.
        path = scope["path"].removeprefix(scope.get("root_path", "")).removeprefix("/v1")
        route, query = f"{scope['method']} {path}", scope["query_string"]
        if not ((route == _PAID or _FREE.fullmatch(route)) and _QUERY.fullmatch(query)):
            served = "/v1/messages, /v1/messages/count_tokens and /v1/models"
            raise Refusal(
                404, f"Outlay serves only {served}, not {scope['method']} {scope['path']}."
            )
        try:
            await payer.gateway.load_sdk()  # Before any money is held.
        except UsageError as error:
            payer.hear_of(refusal := Refusal(502, str(error)))
            raise refusal from error
        target = f"/v1{path}?{query.decode()}".removesuffix("?")
        if route == _PAID:
            return await _pay_for(target, client, payer)
        body = await client.body() if scope["method"] == "POST" else None
        passing = Passing(target, client.headers, body)
        if body is not None:
            await off_loop(passing, lambda: check_countable(passing))
        await payer.gateway.relay(passing, client, reply := Reply(), _FREE_SECONDS)
        raise Refusal(502, reply.error or "", may_pass=True)  # Unless it has had its response.

    async def _signed_in(self, headers: dict[str, str]) -> Payer:
        """A client may send a credential of its own beside the token."""
        bearer = headers.get("authorization", "").partition(" ")[2]
        for token in filter(None, map(str.strip, (headers.get("x-api-key", ""), bearer))):
            if found := await self._sign_in(token):
                return found
        raise Refusal(401, "This is Outlay, and the key is not one of its tokens, or has expired.")


async def _pay_for(target: str, client: AsgiClient, payer: Payer) -> None:
    try:
        passing = Passing(target, client.headers, await client.body())
        request = await off_loop(passing, lambda: OutsideRequest.read(passing))
        async with task_group() as watching:
            watching.start_soon(client.watch)
            await payer.pay(request, client)
            watching.cancel_scope.cancel()
    except Refusal as refusal:
        payer.hear_of(refusal)
        raise
