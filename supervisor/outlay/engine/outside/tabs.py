"""Opens a tab for a worker's program, or for its tools, and gives it a way in."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from outlay.engine.books.controls import Controls
from outlay.engine.books.meter import Meter
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.treasury import Treasury
from outlay.engine.outside.admission import Admission, WaitForTurn
from outlay.engine.outside.allowance import Allowance
from outlay.engine.outside.conversations import Conversations
from outlay.engine.outside.dialogues import Dialogues
from outlay.engine.outside.passage import Passage
from outlay.engine.outside.stopping import Stopping
from outlay.engine.outside.tab import Tab
from outlay.engine.outside.terms import Terms
from outlay_protocol.messages import Endpoint

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway


class Proxy(Protocol):
    def endpoint_for(self, tab: Tab) -> AbstractContextManager[Endpoint]:
        """Its token is good until the end of the block."""

    def environment(self, endpoint: Endpoint) -> dict[str, str]:
        """This process's, with the endpoint in place of the model's credentials."""


@dataclass(frozen=True)
class Tabs:
    gateway: "Gateway"
    proxy: Proxy
    conversations: Conversations
    meter: Meter
    treasury: Treasury
    controls: Controls
    recorder: Recorder

    def open(self, terms: Terms, wait_for_turn: WaitForTurn | None = None) -> aclosing[Tab]:
        memory, treasury, recorder = self.conversations, self.treasury, self.recorder
        admission = Admission(
            terms,
            Allowance(terms, memory, self.meter, recorder.state),
            Dialogues(terms.worker.id, recorder.clock),
            Stopping(),
            wait_for_turn,
            treasury,
            self.controls,
            recorder,
        )
        passage = Passage(terms, self.gateway, memory, treasury, recorder)
        return aclosing(Tab(admission, passage, memory, self.meter))

    @asynccontextmanager
    async def for_tools(self, terms: Terms) -> AsyncIterator[Endpoint]:
        """They keep their worker's process meanwhile, so they can't wait for other workers."""
        async with self.open(terms) as tab:
            with self.proxy.endpoint_for(tab) as endpoint:
                yield endpoint
