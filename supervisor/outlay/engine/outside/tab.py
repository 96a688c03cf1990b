"""One program's calls, from the first to the last.

Nothing is retried here. The program does that, and each of its attempts is held afresh.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import anyio

from outlay import events
from outlay.engine.books.meter import Hold, Meter
from outlay.engine.books.stops import Fatal, Stop
from outlay.engine.outside import refusals
from outlay.engine.outside.admission import Admission, Call
from outlay.engine.outside.allowance import Order
from outlay.engine.outside.conversations import Conversations
from outlay.engine.outside.passage import Client, Passage
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest
from outlay.errors import JournalError
from outlay.model.blocks import has_thinking
from outlay_protocol.pulse import Pulse

_LINGER_SECONDS = 5.0
_TENANT_WAIT = 0.05


class Tab:
    def __init__(
        self,
        admission: Admission,
        passage: Passage,
        conversations: Conversations,
        meter: Meter,
    ) -> None:
        self._admission, self._passage = admission, passage
        self._conversations, self._meter = conversations, meter
        self._terms, self._allowance = admission.terms, admission.allowance
        self._dialogues, self.stopping = admission.dialogues, admission.stopping
        self._controls, self._recorder = admission.controls, admission.recorder
        self.run_id = self._recorder.state.id
        self.last_failure: str | None = None
        """Why its latest request got no reply, if it didn't."""
        self._line = anyio.Lock(fast_acquire=True)
        self._requests: set[anyio.CancelScope] = set()
        self._one_ended = Pulse()
        self._closed = False

    @property
    def is_idle(self) -> bool:
        return not self._requests

    async def take(self, request: OutsideRequest, client: Client) -> None:
        """May raise `Refusal`, which is for a client that has had no response."""
        with self._under_way() as scope:
            client.on_hang_up(scope.cancel)
            request = await self._with_thinking_known(request)
            with self._dialogues.following(request) as (dialogue, results):
                for result in results:
                    result.counted = self._terms.purse().unspent.tool_calls > 0
                    self._recorder.emit(result)
                replied = None
                while not replied:
                    replied = await self._attempt(Call(request, dialogue), client)
            self.last_failure = None
            if has_thinking(replied.content):  # Its next request may go to another process.
                await self._recorder.commit(durable=False)
            if replied.error:
                raise Refusal(502, replied.error, may_pass=True)

    def hear_of(self, refusal: Refusal) -> None:
        self.last_failure = str(refusal)

    async def aclose(self) -> None:
        """Unless it is cancelled, calls get a moment to end, as a cut one costs its worst case."""
        self._closed = True
        try:
            with anyio.move_on_after(_LINGER_SECONDS):
                await self._one_ended.until(lambda: self.is_idle)
        finally:
            for scope in self._requests:
                scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._one_ended.until(lambda: self.is_idle)

    async def _attempt(self, call: Call, client: Client) -> events.ModelReplied | None:
        """Requests wait for room in order of arrival, and leave the line once they have it."""
        await self._meter.look_at_cap()
        order, output = await self._admission.order_for(call), call.request.max_tokens
        with ExitStack() as in_line:
            if waits := not self._admission.may_skip_the_line(call, order):
                await self._line.acquire()
                in_line.callback(self._line.release)
            for tries in itertools.count():
                if waits:
                    order, output = await self._admission.until_ready(call, order, self._at_once)
                with self._meter.open(order.quote.worst(output), self._say_waiting) as hold:
                    if (granted := await _within_cap(hold, order, output)) is not None:
                        in_line.close()
                        return await self._send(call, order, hold, granted, client)
                if not tries:
                    self._say_waiting()
                await anyio.sleep(_TENANT_WAIT)
                if not waits:
                    break
        return None

    async def _send(
        self, call: Call, order: Order, hold: Hold, max_tokens: int, client: Client
    ) -> events.ModelReplied | None:
        request, dialogue, stop = *call, order.last_because
        with self.stopping.during_call(request, stop):
            replied = await self._passage.send(hold, order, max_tokens, client)
        if not (replied and replied.kept):
            return replied
        dialogue.wrapped_up = bool(stop)
        self._dialogues.replied(dialogue, replied)
        self._allowance.replied(request, order, goes_on=replied.stop_reason == "tool_use")
        if stop and request.is_main:
            too_large = stop.reason in ("usd", "tokens", "tenant") and not dialogue.replies
            alone = not self._dialogues.beside(dialogue)
            self.stopping.wrapped_up(stop, alone=alone, too_large=too_large)
        elif replied.stop_reason == "max_tokens" and max_tokens < request.max_tokens:
            self.stopping.cut(stop := self._allowance.cut(order, max_tokens))
            if self._recorder.state.lacks_only_a_slice(stop.reason):
                self._controls.halt(stop)
        return replied

    async def _with_thinking_known(self, request: OutsideRequest) -> OutsideRequest:
        if not self._conversations.knows_its_thinking(request):
            await self._conversations.recall(self._recorder.state.tenant)
        return self._conversations.without_wrap_up_thinking(request)

    @contextmanager
    def _under_way(self) -> Iterator[anyio.CancelScope]:
        """A request comes on a task of the server's, so its failure must be carried to the run."""
        if not self._closed:
            self._requests.add(scope := anyio.CancelScope())
            try:
                with scope:
                    yield scope
                    return
            except (Fatal, JournalError) as error:
                self._controls.halt(Stop("error", str(error)))
            finally:
                self._requests.remove(scope)
                self._one_ended.send()
        if self._recorder.log.is_lost and self.stopping.is_shared:
            raise Refusal(503, "The server was held up: try again.", may_pass=True)
        stop = self._controls.halted or self.stopping.stop
        ended = self._terms.worker.outcome
        raise refusals.stopped(stop or Stop(ended.stop_reason if ended else "done"))

    def _at_once(self) -> int:
        return len(self._requests)

    def _say_waiting(self) -> None:
        self._recorder.emit(events.Waiting(self._terms.worker.id, "tenant"))


async def _within_cap(hold: Hold, order: Order, output: int) -> int | None:
    """If the cap has too little left, the meter now knows that, and so will the next look."""
    # All of it if that is free, since a program can't be told to write less.
    whole = order.quote.worst(output).nano_usd
    if (await hold.reserve(whole, whole)).nano_usd is not None:
        return output
    with suppress(Stop):
        return await hold.reserve_output(order.appetite, order.quote, output)
    return None
