"""One of a program's calls, from its hold to its settlement."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import anyio

from outlay import events
from outlay.engine.books.meter import Hold, settlement
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside.allowance import Order
from outlay.engine.outside.conversations import Conversations
from outlay.engine.outside.request import OutsideRequest, blocks_in
from outlay.engine.outside.terms import Terms
from outlay.model.blocks import Block, text_blocks
from outlay.model.passing import Outlet
from outlay.model.reply import Reply

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

_LONGEST_UNSTREAMED = 3_600.0
"""Such a reply is silent until it is whole, and the server may work for an hour."""


class Client(Outlet, Protocol):
    """The program's end of one request."""

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        """In place of any earlier one. It is called at once if the program has gone already."""


class Passage:
    def __init__(
        self,
        terms: Terms,
        gateway: "Gateway",
        conversations: Conversations,
        treasury: Treasury,
        recorder: Recorder,
    ) -> None:
        self._terms, self._worker, self._gateway = terms, terms.worker, gateway
        self._conversations, self._treasury = conversations, treasury
        self._silence = recorder.state.settings.stream_timeout

    async def send(
        self, hold: Hold, order: Order, max_tokens: int, client: Client
    ) -> events.ModelReplied | None:
        """None if it never left, because the tenant has just been given a cap."""
        request, reply, began = order.request, Reply(max_tokens=max_tokens), anyio.current_time()
        call = events.ModelCalled(
            self._worker.id,
            turn=self._worker.turns + self._worker.is_program,  # A tool's is part of its turn.
            purpose="proxied_wrap_up" if order.last_because else "proxied",
            model=request.model,
            max_tokens=max_tokens,
            held=order.quote.worst(max_tokens),
            sub_agent=request.sub_agent,
        )
        silence = self._silence if request.fields.get("stream") else _LONGEST_UNSTREAMED
        try:
            if not await hold.place(call):
                return None
            # Cutting it short would cost its worst case, so it is read to its end regardless.
            client.on_hang_up(lambda: None)
            await self._gateway.relay(request.to_send(max_tokens), client, reply, silence)
        finally:
            hold.settle(replied := self._replied(call, order, reply))
            self._treasury.settle_up(self._worker.id)
            self._conversations.remember(order.prompt, replied.usage, reply.cleared, began)
            self._conversations.remember_thinking(call, replied)
        return replied

    def _replied(self, call: events.ModelCalled, order: Order, reply: Reply) -> events.ModelReplied:
        read = _surely_read(order.request, reply)
        size = sum(len(str(block.get("text"))) for block in read)
        paid = reply.charge(order.quote, self._terms.tariffs(call.model), size, lambda: read)
        replied = settlement(call, reply, paid)
        if reply.stop_reason:
            replied.kept, replied.error = True, None
        return replied


def _surely_read(request: OutsideRequest, reply: Reply) -> list[Block]:
    """What shows a count to be too low. The server may have left out anything earlier."""
    blocks = list(request.latest_blocks())
    if not reply.cleared:
        results = [block for block in blocks if block.get("type") == "tool_result"]
        blocks += [inner for result in results for inner in blocks_in(result.get("content"))]
    # There is always one, or a count that never came would pass for a prompt of no tokens.
    return [block for block in blocks if block.get("type") == "text"] or text_blocks([""])
