"""One program's calls, from the first to the last.

Nothing is retried here. The program does that, and each of its attempts is held afresh.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import anyio

from outlay import events
from outlay.engine.books.controls import Controls
from outlay.engine.books.meter import Hold, Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal, Stop
from outlay.engine.outside import refusals
from outlay.engine.outside.admission import Admission
from outlay.engine.outside.allowance import Allowance, Order
from outlay.engine.outside.conversations import Conversations
from outlay.engine.outside.dialogues import Dialogue, Dialogues
from outlay.engine.outside.passage import Client, Passage
from outlay.engine.outside.refusals import Refusal
from outlay.engine.outside.request import OutsideRequest
from outlay.engine.outside.stopping import Stopping
from outlay.engine.outside.terms import Terms
from outlay.errors import JournalError
from outlay_protocol.pulse import Pulse

_LINGER_SECONDS = 5.0
_TENANT_WAIT = 0.05


class Tab:
    def __init__(
        self,
        terms: Terms,
        admission: Admission,
        allowance: Allowance,
        passage: Passage,
        stopping: Stopping,
        conversations: Conversations,
        meter: Meter,
        controls: Controls,
        recorder: Recorder,
    ) -> None:
        self._terms, self._admission, self._allowance = terms, admission, allowance
        self._passage, self.stopping, self._conversations = passage, stopping, conversations
        self._meter, self._controls, self._recorder = meter, controls, recorder
        self.run_id = recorder.state.id
        self._dialogues = Dialogues(terms.worker.id)
        self._line = anyio.Lock(fast_acquire=True)
        self._requests: set[anyio.CancelScope] = set()
        self._one_ended = Pulse()
        self._closed = self._has_recalled = False

    @property
    def is_idle(self) -> bool:
        return not self._requests

    async def take(self, request: OutsideRequest, client: Client) -> None:
        """May raise `Refusal`, which is for a client that has had no response."""
        with self._under_way() as scope:
            client.on_hang_up(scope.cancel)
            request = await self._with_thinking_known(request)
            dialogue, results = self._dialogues.continued_by(request)
            for result in results:
                result.counted = self._terms.purse().unspent.tool_calls > 0
                self._recorder.emit(result)
            replied = None
            while not replied:
                replied = await self._attempt(request, dialogue, client)
            if replied.error:
                raise Refusal(502, replied.error, may_pass=True)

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

    async def _attempt(
        self, request: OutsideRequest, dialogue: Dialogue, client: Client
    ) -> events.ModelReplied | None:
        """Requests wait for room in order of arrival, and leave the line once they have it."""
        await self._meter.look_at_cap()
        await self._line.acquire()
        with ExitStack() as in_line:
            in_line.callback(self._line.release)
            for tries in itertools.count():
                order, output = await self._admission.until_ready(request, dialogue, self._at_once)
                with self._meter.open(order.quote.worst(output), self._say_waiting) as hold:
                    if (granted := await _within_cap(hold, order, output)) is not None:
                        in_line.close()
                        with self.stopping.during_call():
                            replied = await self._passage.send(hold, order, granted, client)
                        if replied and replied.kept:
                            self._follow(request, dialogue, order, replied, granted)
                        return replied
                if not tries:
                    self._say_waiting()
                await anyio.sleep(_TENANT_WAIT)
        raise AssertionError

    def _follow(
        self,
        request: OutsideRequest,
        dialogue: Dialogue,
        order: Order,
        replied: events.ModelReplied,
        max_tokens: int,
    ) -> None:
        dialogue.wrapped_up = bool(order.last_because)
        self._dialogues.replied(dialogue, replied)
        self._allowance.replied(request, order, goes_on=replied.stop_reason == "tool_use")
        if order.last_because and request.is_main:
            self.stopping.wrapped_up()
        elif replied.stop_reason == "max_tokens" and max_tokens < request.max_tokens:
            detail = f"A reply was cut off at {max_tokens:,} tokens."
            self.stopping.cut(stop := Stop(self._allowance.scarcest(order), detail))
            if self._recorder.state.lacks_only_a_slice(stop.reason):
                self._controls.halt(stop)

    async def _with_thinking_known(self, request: OutsideRequest) -> OutsideRequest:
        if not (self._has_recalled or self._conversations.knows_its_thinking(request)):
            await self._conversations.recall(self._recorder.state.tenant)
            self._has_recalled = True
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
        stop = self._controls.halted or self.stopping.stop
        ended = self._terms.worker.outcome
        raise refusals.stopped(stop or Stop(ended.stop_reason if ended else "done"))

    def _at_once(self) -> int:
        return len(self._requests)

    def _say_waiting(self) -> None:
        self._recorder.emit(events.Waiting(self._terms.worker.id, "tenant"))


async def _within_cap(hold: Hold, order: Order, output: int) -> int | None:
    """If the cap has too little left, the meter now knows that, and so will the next look."""
    with suppress(Stop):
        return await hold.reserve_output(order.appetite, order.quote, output)
    return None
